//! The vision tower: the real SigLIP's features, and training on a task that needs the images.

use std::process::Command;

use candle_core::{DType, Device, safetensors};
use rand::{SeedableRng, seq::SliceRandom};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::load::open_model;
use ft_data::{Data, Dataset, ModelLimits, Tokenizer};
use ft_graph::{Builder, Feeds, passes::fuse};
use ft_models::{
    nn::{Method, Parameters, Pass, RowKind, Scope, feed},
    vision::{Patches, Siglip, TowerImage, VisionConfig, VisionEncoder},
};
use ft_runtime::backend::{Backend, Native, Probe};

#[test]
#[ignore = "needs Python and the Hub"]
fn the_real_siglip_gives_transformers_features_on_photographs() {
    const TOWER: &str = "model.vision_tower";
    const SIGLIP: &str = "google/siglip-base-patch16-224";
    let folder = TempDir::new().unwrap();
    let recorded = folder.path().join("features.safetensors");
    let python = std::env::var_os("FT_TEST_PYTHON").expect("set FT_TEST_PYTHON");
    let status = (Command::new(python).args(["scripts/fixtures/siglip.py", SIGLIP]))
        .arg(&recorded)
        .status();
    assert!(status.unwrap().success());
    let recorded = safetensors::load(recorded, &Device::Cpu).unwrap();
    let images = recorded["pixels"].flatten_from(1).unwrap();
    let images: Vec<Vec<f32>> = images.to_vec2().unwrap();
    let images = Vec::from_iter(images.iter().map(|pixels| TowerImage {
        pixels,
        height: 224,
        width: 224,
        tokens: 196,
    }));
    let expected = elements(&recorded["features"]);
    let relative_error = |features: &Tensor| {
        let (found, square) = (elements(features), |x: f32| f64::from(x).powi(2));
        assert_eq!(found.len(), expected.len());
        let errors = found.iter().zip(&expected).map(|(a, b)| square(a - b));
        (errors.sum::<f64>() / expected.iter().copied().map(square).sum::<f64>()).sqrt()
    };
    // SigLIP magnifies rounding errors, so the bf16 tolerance follows transformers' own bf16 error.
    let theirs = relative_error(&recorded["bf16 features"]);
    println!("transformers in bf16: relative error {theirs:.1e}");

    let files = ModelFiles::open(SIGLIP, None).unwrap();
    let mut config = Siglip::config(&files.config().unwrap()["vision_config"]).unwrap();
    config.pooling_head = false;
    let weights = files.weights().unwrap();
    let weights = weights.var_builder(DType::F32, &Device::Cpu);
    let mut parameters = Parameters {
        method: &Method::Frozen,
        frozen: DType::F32,
        frozen_parts: &[],
        all: Vec::new(),
    };
    let tower = Siglip::new(Scope::new(&mut parameters, TOWER), &config).unwrap();
    let mut backend = Native::new().unwrap();
    for parameter in parameters.all {
        let stored = parameter.name.replace(TOWER, "vision_model");
        let tensor = weights.get(parameter.shape.dims, &stored).unwrap();
        backend.put(&parameter.name, tensor).unwrap();
    }
    let patches = Patches::new(&VisionConfig::new(config, 1, 0), &images).unwrap();
    let mut feeds = Feeds::from_iter(tower.feeds(&patches).unwrap());
    feeds.insert(feed::PIXEL_VALUES, patches.pixels(|it| it, false).unwrap());
    feeds.insert(RowKind::Patches.spans(), patches.spans(|_| ()).unwrap());
    for (dtype, tolerance) in [(DType::F32, 1e-4), (DType::BF16, 1.25 * theirs)] {
        let pass = Pass {
            chunks_ffn: false,
            chunk: None,
            rows: RowKind::Tokens,
            tokens: 0,
            targets: None,
            image_tokens: images.len() * 196,
            mrope: false,
            dtype,
            positions: 0,
            training: false,
            adapter: true,
            kv_cache: None,
            keys: 0,
        }
        .over_patches(1);
        let mut g = Builder::default();
        g.graph.outputs = tower.forward(&mut g, &pass, 0);
        let program = backend.compile(fuse(g.finish().unwrap()).unwrap()).unwrap();
        let error = relative_error(&backend.run(program, &feeds, Probe::None).unwrap()[0]);
        println!("{dtype:?}: relative error {error:.1e}");
        assert!(error < tolerance);
    }
}

/// The same questions and answers, each with another example's image.
fn shuffled(examples: &[Example]) -> Vec<Example> {
    let mut images: Vec<_> = examples.iter().map(|row| row.images.clone()).collect();
    images.shuffle(&mut ChaCha8Rng::seed_from_u64(0));
    let replace = |(example, images): (&Example, _)| Example {
        images,
        ..example.clone()
    };
    examples.iter().zip(images).map(replace).collect()
}

/// The share of questions to which the model generates the answer.
fn accuracy(learner: &mut Learner, tokenizer: &Tokenizer, examples: &[Example]) -> f64 {
    let prompt = |example: &Example| example.prompt(example.bidirectional[0].end);
    let prompts: Vec<_> = examples.iter().map(prompt).collect();
    let answers = crate::generate::answer(&mut learner.engine, tokenizer, &prompts, 8).unwrap();
    let right = (examples.iter().zip(&answers)).filter(|(row, answer)| row.answers[0] == **answer);
    right.count() as f64 / examples.len() as f64
}

#[test]
fn it_learns_from_the_images_and_not_without_them() {
    const STEPS: usize = 320;
    let overrides = [
        "model_name_or_path=debug:paligemma",
        "dataset_name=builtin:shapes",
        "eval_strategy=epoch",
    ];
    let settings = Sources::new().overrides(overrides).unwrap();
    let (settings, folder) = (settings.resolve().unwrap(), TempDir::new().unwrap());
    let files = open_model(&settings, folder.path()).unwrap();
    let tokenizer = Tokenizer::load(&files, None, None).unwrap();
    let limits = ModelLimits {
        context: 128,
        vocabulary: tokenizer.vocabulary(),
    };
    let data = Data::prepare(&settings.data_config(), &tokenizer, limits).unwrap();
    let read = |split: &Dataset| Vec::from_iter(split.examples().map(Result::unwrap));
    let (mut train, held_out) = (read(&data.train), read(data.eval.as_ref().unwrap()));
    train.shuffle(&mut ChaCha8Rng::seed_from_u64(1));

    let mut learner = learner(files.name(), &[]);
    let before = accuracy(&mut learner, &tokenizer, &held_out);
    for (step, batch) in (1..=STEPS).zip(train.chunks(8).cycle()) {
        let rate = 3e-3 * (1.0 - step as f64 / STEPS as f64);
        learner.step(step, batch, rate).unwrap();
    }
    let after = accuracy(&mut learner, &tokenizer, &held_out);
    let blind = accuracy(&mut learner, &tokenizer, &shuffled(&held_out));
    // Chance is a quarter, give or take 0.04 on this many rows.
    println!("{before} before, {after} after, {blind} with the images shuffled");
    assert!(before < 0.37 && after > 0.9 && (0.13..0.37).contains(&blind));
}
