//! Training on every device mesh matches training in one process.

use ft::{Sources, Trainer};
use ft_runtime::comm::World;
use serde_json::json;

use super::{F32, assert_alike, assert_two_ranks_alike};
use crate::export::draw_weights;
use crate::resuming::{assert_same, resumes, rewind, rows, sandbox, train};
use crate::support::{Metrics, Sandbox, column, fixture, read_json, read_text};
use crate::vision::tensors;

/// The global batch size and the number of attention heads: divisible by 1, 2, 3, 4 and 8 ranks.
const ROUND: usize = 24;
const TEXT: &str = "test_split_size=3 sample_prompts=the";

/// Each mix of data, FSDP, context and tensor axes on 2, 3, 4 and 8 ranks.
fn meshes() -> Vec<[usize; 4]> {
    let divisors = |whole: usize| (1..=whole).filter(move |&part| whole.is_multiple_of(part));
    let mut meshes = Vec::new();
    for ranks in [2, 3, 4, 8] {
        for data in divisors(ranks) {
            for fsdp in divisors(ranks / data) {
                let left = ranks / data / fsdp;
                meshes.extend(divisors(left).map(|context| [data, fsdp, context, left / context]));
            }
        }
    }
    meshes
}

/// A sandbox whose `model` is a fixture with enough heads for every mesh. Its other sizes are odd,
/// so that shards are uneven.
fn sandbox_with(family: &str, kv_heads: usize) -> Sandbox {
    let sandbox = sandbox();
    sandbox.write("rows.jsonl", rows(32));
    sandbox.copy(fixture("models/data"), "data");
    let folder = sandbox.copy(fixture("models").join(family), "model");
    let mut config = read_json(folder.join("config.json"));
    let text = if family == "paligemma2" {
        config["vision_config"]["hidden_size"] = json!(3 * ROUND);
        config["vision_config"]["num_attention_heads"] = json!(ROUND);
        config["projection_dim"] = json!(29);
        &mut config["text_config"]
    } else {
        &mut config
    };
    (text["num_attention_heads"], text["num_key_value_heads"]) = (json!(ROUND), json!(kv_heads));
    (text["hidden_size"], text["head_dim"]) = (json!(29), json!(6));
    draw_weights(&folder, &config);
    sandbox
}

/// Checks meshes against the one-process run. To save time, `turn` (0 to 2) picks this model's
/// third of the meshes, split between full training and LoRA; `FT_TEST_MESHES=all` runs them all.
fn every_mesh_follows_one_process(sandbox: &Sandbox, turn: usize, data: &str) {
    let is_whole = std::env::var("FT_TEST_MESHES").is_ok_and(|which| which == "all");
    let methods = ["use_peft=false", "lora_target_modules=all-linear"];
    for (method_turn, method) in methods.into_iter().enumerate() {
        let run = |[replicas, fsdp, context, tensor]: [usize; 4]| {
            let output = format!("{replicas}x{fsdp}x{context}x{tensor}-{method_turn}");
            let settings = format!(
                "{F32} {method} {data} model_name_or_path=model num_train_epochs=2 micro_batch_tokens=96 \
                 weight_decay=0.1 max_grad_norm=0.5 eval_strategy=epoch \
                 sample_max_new_tokens=3 per_device_train_batch_size={} --devices {} \
                 fsdp_parallelism={fsdp} context_parallelism={context} tensor_parallelism={tensor}",
                ROUND / (replicas * fsdp),
                replicas * fsdp * context * tensor
            );
            let printed = train(sandbox, &output, &settings).succeeds().stdout;
            let sample = printed.split_once("Sample prompt").unwrap().1;
            (sample.split_once("Report").unwrap().0.to_owned(), output)
        };
        let (expected, alone) = run([1; 4]);
        for (index, mesh) in meshes().into_iter().enumerate() {
            if is_whole || index % 6 == 2 * turn + method_turn {
                let (sample, output) = run(mesh);
                assert_alike(sandbox, &output, &alone);
                assert_eq!(sample, expected, "{output}");
            }
        }
    }
}

#[test]
fn a_tied_model_with_one_kv_head_trains_alike_on_every_mesh() {
    every_mesh_follows_one_process(&sandbox_with("gemma2", 1), 0, TEXT);
}

#[test]
fn an_untied_model_trains_alike_on_every_mesh() {
    every_mesh_follows_one_process(&sandbox_with("llama", ROUND), 1, TEXT);
}

#[test]
fn paligemma_2_trains_alike_on_every_mesh() {
    every_mesh_follows_one_process(
        &sandbox_with("paligemma2", 1),
        2,
        "dataset_name=data/captions eval_exact_match=true",
    );
}

#[test]
fn bf16_follows_one_process_within_two_percent_across_nodes() {
    let sandbox = sandbox_with("gemma2", 2);
    let losses = |output: &str, mesh: &str| {
        let settings = format!(
            "bf16=true use_peft=false model_name_or_path=model learning_rate=1e-2 max_steps=12 \
             global_batch_size=8 micro_batch_tokens=48 save_strategy=no {mesh}"
        );
        train(&sandbox, output, &settings).succeeds();
        column(&Metrics::read(sandbox.path(output)).train, "loss")
    };
    let expected = losses("alone", "");
    assert!(expected[11] < 0.8 * expected[0], "{expected:?}");
    for (output, mesh) in [
        ("replicas", ""),
        ("fsdp", "fsdp_parallelism=-1"),
        ("kept", "fsdp_parallelism=2 reshard_after_forward=false"),
        ("rows", "context_parallelism=2 tensor_parallelism=2"),
    ] {
        let found = losses(output, &format!("--nodes 2 --local --devices 2 {mesh}"));
        let is_close = |(found, expected): (&f64, &f64)| (found / expected - 1.0).abs() < 0.02;
        assert!(
            found.len() == 12 && found.iter().zip(&expected).all(is_close),
            "{output}: {found:?} against {expected:?}"
        );
    }
}

#[test]
fn ranks_with_and_without_images_train_alike() {
    let sandbox = sandbox();
    sandbox.copy(fixture("models/gemma3"), "gemma3");
    sandbox.copy(fixture("models/data"), "data");
    let turn = |role, text| json!([{"role": role, "content": [{"type": "text", "text": text}]}]);
    let chat = json!({
        "images": [],
        "prompt": turn("user", "Who swims? ".repeat(9)),
        "completion": turn("assistant", "The otter.".into()),
    });
    let file = "data/picture_chats/train.jsonl";
    sandbox.write(
        file,
        read_text(sandbox.path(file)) + &format!("{chat}\n").repeat(6),
    );
    let settings = format!(
        "{F32} model_name_or_path=gemma3 dataset_name=data/picture_chats use_peft=false \
         num_train_epochs=1 micro_batch_tokens=1 gradient_accumulation_steps=2"
    );
    assert_two_ranks_alike(&sandbox, &settings);
}

#[test]
fn a_checkpoint_from_fsdp_4_resumes_under_tensor_2_and_under_one_process() {
    for method in ["use_peft=false", "use_peft=true"] {
        let (sandbox, settings) = (
            sandbox(),
            format!("{F32} {method} max_steps=5 save_steps=2"),
        );
        train(
            &sandbox,
            "whole",
            &format!("{settings} --devices 4 fsdp_parallelism=-1"),
        )
        .succeeds();
        for (output, mesh) in [
            ("tensor", "--devices 2 tensor_parallelism=2"),
            ("alone", ""),
        ] {
            rewind(&sandbox, "whole", output, 2);
            resumes(&sandbox, output, &format!("{settings} {mesh}"), 2);
            assert_alike(&sandbox, output, "whole");
        }
    }
}

#[test]
fn a_tensor_that_is_gathered_in_several_parts_is_saved_whole() {
    let sandbox = sandbox();
    let mut config = read_json(sandbox.path("llama/config.json"));
    // The MLP's row- and column-parallel matrices have just over 2²² elements each, so saving
    // gathers each in several chunks.
    (config["intermediate_size"], config["num_hidden_layers"]) = (json!(140_001), json!(1));
    draw_weights(&sandbox.path("llama"), &config);
    sandbox.write("rows.jsonl", "{\"input_ids\": [20, 21]}\n");
    let settings = "use_peft=false learning_rate=0 max_steps=1 save_strategy=no --devices 4 \
        fsdp_parallelism=2 tensor_parallelism=2";
    train(&sandbox, "run", settings).succeeds();
    let [saved, base] =
        ["run", "llama"].map(|it| tensors(sandbox.path(it).join("model.safetensors")));
    assert!(saved == base);
}

#[test]
fn the_best_checkpoint_and_its_answers_are_the_same_on_a_mesh() {
    let sandbox = sandbox();
    sandbox.copy(fixture("models/data/completion"), "pairs");
    // The held-out loss falls, so asking for the highest makes the first evaluation the best.
    let settings = format!(
        "{F32} dataset_name=pairs max_steps=3 eval_strategy=steps eval_steps=1 greater_is_better=true \
         load_best_model_at_end=true eval_exact_match=true sample_max_new_tokens=2"
    );
    let printed = [
        ("alone", "per_device_train_batch_size=2"),
        (
            "mesh",
            "--devices 4 fsdp_parallelism=2 tensor_parallelism=2",
        ),
    ]
    .map(|(output, mesh)| {
        let printed = train(&sandbox, output, &format!("{settings} {mesh}")).succeeds();
        assert!(printed.stderr.contains("The result is the best checkpoint"));
        let answers = printed.stdout.split_once("Exact match").unwrap().1;
        answers.split_once("Report").unwrap().0.to_owned()
    });
    assert_eq!(printed[0], printed[1]);
    assert_alike(&sandbox, "mesh", "alone");
}

/// On a TPU slice, ranks are numbered by their chips' coordinates, so the leader may have any
/// position in the mesh.
#[test]
fn the_leader_saves_and_resumes_alike_from_any_place_in_the_mesh() {
    let sandbox = sandbox();
    let config = read_text(sandbox.path("config.yaml"));
    let train = |output: &str, order: [usize; 4], settings: &str| {
        let paths = [
            ("model_name_or_path", "llama"),
            ("dataset_name", "rows.jsonl"),
            ("output_dir", output),
        ];
        let paths = paths.map(|(key, path)| format!("{key}={}", sandbox.path(path).display()));
        let common = "backend=cpu lr_scheduler_type=constant save_steps=1 sample_max_new_tokens=2";
        let words = [common, TEXT, settings]
            .into_iter()
            .flat_map(|it| it.split(' '));
        let sources = Sources::new().yaml("config.yaml", &config).unwrap();
        let sources = sources.overrides(words.map(String::from).chain(paths));
        let settings = sources.unwrap().resolve().unwrap();
        let ran = World::on_threads(4, |mut world| {
            world.renumber(&order)?;
            Trainer::on(settings.clone(), world)?.run().map(drop)
        });
        ran.unwrap();
    };
    let meshes = [
        "fsdp_parallelism=1",
        "fsdp_parallelism=2",
        "fsdp_parallelism=2 tensor_parallelism=2",
    ];
    for (index, mesh) in meshes.into_iter().enumerate() {
        let [first, last] = ["first", "last"].map(|place| format!("{place}-{index}"));
        for steps in [1, 2] {
            train(&first, [0, 1, 2, 3], &format!("{mesh} max_steps={steps}"));
            train(&last, [2, 3, 1, 0], &format!("{mesh} max_steps={steps}"));
        }
        assert_same(&sandbox, &last, &first);
    }
}
