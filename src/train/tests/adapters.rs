//! Several adapters on one base, on each mesh and backend, answer as each does alone on one device.

use std::iter::once;

use super::{adapter, fixture};
use crate::{
    Settings, Sources,
    generate::{Completion, Generator, Request, SamplingParams},
};
use ft_runtime::comm::World;

/// Adapters that between them have every kind of tensor of their own, by their base.
const ADAPTERS: [(&str, &[&str]); 4] = [
    ("llama", &["untied_token_rows", "llama_lora", "rslora"]),
    ("qwen2", &["dora", "resized_tied"]),
    ("qwen3", &["lora_on_head", "resized_saved_head"]),
    ("gemma2", &["saved_norms", "tied_token_rows"]),
];

fn settings(model: &str, more: &[&str]) -> Settings {
    let model = format!("model_name_or_path={model}");
    let keys = [&model, "bf16=false", "max_num_seqs=4"];
    let sources = Sources::new().overrides(keys.iter().chain(more).copied());
    sources.unwrap().resolve_without_data().unwrap()
}

/// Every model gets the same prompts, so a prefix that they shared would show.
fn request(model: usize, index: u32) -> Request {
    let params = SamplingParams {
        temperature: (index % 2).into(),
        ignore_eos: true,
        ..SamplingParams::greedy(4)
    };
    let prompt = Vec::from_iter((10..20 + 3 * index).chain([50 + index]));
    Request {
        model,
        ..Request::new(prompt, params)
    }
}

fn check(base: &str, cases: &[&str], ranks: usize, keys: &[&str]) {
    let folders = Vec::from_iter(cases.iter().map(|case| adapter(case, 0.0)));
    let paths = (folders.iter().map(|it| it.path().to_owned())).chain(once(fixture(base)));
    let names = Vec::from_iter(paths.map(|path| path.display().to_string()));
    let count = names.len();
    let requests = || (0..3).flat_map(|index| (0..count).map(move |model| request(model, index)));
    let together = World::on_threads(ranks, |world| {
        let is_leader = world.is_leader();
        let mut generator = Generator::on(&settings(&names[0], keys), &names[1..], world)?;
        match is_leader {
            true => generator.generate_all(requests()),
            false => generator.follow().map(|()| Vec::new()),
        }
    });
    let together = together.unwrap().concat();

    let precision = Vec::from_iter(keys.iter().copied().filter(|key| key.starts_with("int8")));
    let outputs =
        |answer: &Completion| Vec::from_iter(answer.tokens.iter().map(|it| (it.token, it.logprob)));
    for (model, name) in names.iter().enumerate() {
        let mut alone = Generator::new(&settings(name, &precision)).unwrap();
        let expected = alone
            .generate_all((0..3).map(|index| request(0, index)))
            .unwrap();
        for (index, expected) in expected.iter().enumerate() {
            let (found, expected) = (outputs(&together[index * count + model]), outputs(expected));
            let is_close =
                |(a, b): (&(u32, f32), &(u32, f32))| a.0 == b.0 && (a.1 - b.1).abs() < 1e-4;
            assert!(
                found.len() == 4 && found.iter().zip(&expected).all(is_close),
                "{base}'s model {model} with {keys:?}: {found:?}, and alone {expected:?}"
            );
        }
    }
    assert_ne!(together[0].tokens, together[count - 1].tokens);
}

#[test]
fn adapters_share_a_base_on_one_device() {
    for (base, cases) in ADAPTERS {
        check(base, cases, 1, &[]);
    }
    check("llama", ADAPTERS[0].1, 1, &["int8=true"]);
}

#[test]
fn adapters_share_a_base_on_a_mesh() {
    let meshes: [&[&str]; 4] = [
        &["tensor_parallelism=2"],
        &["fsdp_parallelism=2"],
        &["context_parallelism=2"],
        &[],
    ];
    for ((base, cases), mesh) in ADAPTERS.into_iter().zip(meshes) {
        check(base, cases, 4, mesh);
    }
}

#[test]
#[cfg(feature = "pjrt")]
#[ignore = "needs XLA's CPU plugin"]
fn adapters_share_a_base_under_xla() {
    let cache = tempfile::TempDir::new().unwrap();
    let cache = format!("compile_cache_dir={}", cache.path().display());
    check(
        "llama",
        &["llama_lora", "rslora"],
        2,
        &["backend=pjrt", &cache],
    );
}

#[test]
fn a_damaged_adapter_fails_its_own_requests_alone() {
    let (damaged, base) = (adapter("llama_lora", 0.0), fixture("llama"));
    let file = damaged.path().join("adapter_model.safetensors");
    let mut tensors = candle_core::safetensors::load(&file, &candle_core::Device::Cpu).unwrap();
    (tensors.values_mut()).for_each(|tensor| *tensor = (&*tensor * 1e30).unwrap());
    candle_core::safetensors::save(&tensors, &file).unwrap();
    let others = [damaged.path().display().to_string()];
    let settings = settings(base.to_str().unwrap(), &[]);
    let mut generator = Generator::with_adapters(&settings, &others).unwrap();
    let expected = generator.generate_all([request(0, 0)]).unwrap().remove(0);

    let [good, _] = [0, 1].map(|model| generator.submit(request(model, 0)).unwrap());
    let (mut text, mut errors) = (String::new(), Vec::new());
    while generator.pending() > 0 {
        for (id, part) in generator.step().unwrap() {
            match id == good {
                true => text += &part.unwrap().text,
                false => errors.push(part.unwrap_err().to_string()),
            }
        }
    }
    assert_eq!(text, expected.text);
    assert!(matches!(&errors[..], [error] if error.contains("not finite")));
}

#[test]
fn adapters_of_two_bases_are_refused() {
    let folders = ["llama_lora", "qwen2_lora"].map(|case| adapter(case, 0.0));
    let [first, other] = folders.each_ref().map(|it| it.path().display().to_string());
    let refused = Generator::with_adapters(&settings(&first, &[]), &[other]);
    let error = refused.err().unwrap().to_string();
    assert!(error.contains("do not have the same base"), "{error}");
}
