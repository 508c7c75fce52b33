mod adapters;
mod case;
mod decoding;
mod distillation;
mod families;
mod faults;
mod flops;
mod gpu_fusions;
mod image_sizes;
mod meshes;
mod objectives;
mod optimizers;
mod policy_steps;
mod programs;
mod sampling;
mod shared_prompts;
mod techniques;
mod traffic;
mod transfers;
mod vision;
mod vision_tower;
#[cfg(feature = "pjrt")]
mod xla;

use std::{collections::HashMap, fs, path::PathBuf};

use candle_core::Tensor;
use serde_json::Value;
use tempfile::TempDir;

use super::learner::Learner;
use crate::{
    config::{Settings, Sources},
    engine::Engine,
    load::{Loader, MemoryBudget, Model, Purpose, TeacherFiles},
    plan::Plan,
    test_support::{elements, fixture},
};
use ft_data::{Example, source::Origin};
use ft_hub::{ModelFiles, read_json};
use ft_models::optim::gradient_name;
use ft_runtime::{backend::Backend, comm::World};

const BACKENDS: [&str; 2] = ["backend=cpu", "backend=reference"];

/// A copy of a fixture's folder, with one of its JSON files edited.
fn edited(folder: &str, file: &str, edit: impl FnOnce(&mut Value)) -> TempDir {
    let copy = TempDir::new().unwrap();
    for entry in fs::read_dir(fixture(folder)).unwrap().map(Result::unwrap) {
        fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
    }
    let mut json = read_json(&copy.path().join(file)).unwrap();
    edit(&mut json);
    fs::write(copy.path().join(file), json.to_string()).unwrap();
    copy
}

/// A case's starting adapter, with its base named by an absolute path.
fn adapter(case: &str, dropout: f64) -> TempDir {
    edited(
        &format!("cases/{case}/adapter"),
        "adapter_config.json",
        |json| {
            let base = &mut json["base_model_name_or_path"];
            *base = fixture(base.as_str().unwrap()).to_str().into();
            json["lora_dropout"] = dropout.into();
        },
    )
}

/// The model in this folder, ready to train in f32 unless the settings say otherwise.
fn learner(folder: impl AsRef<std::path::Path>, settings: &[&str]) -> Learner {
    learner_on(folder, settings, |settings| {
        settings.open_backend(&mut World::alone()).unwrap()
    })
}

fn learner_on(
    folder: impl AsRef<std::path::Path>,
    settings: &[&str],
    backend: impl FnOnce(&Settings) -> Box<dyn Backend>,
) -> Learner {
    let model = format!("model_name_or_path={}", folder.as_ref().display());
    let sources = Sources::new()
        .overrides([&model, "dtype=float32", "bf16=false"])
        .unwrap();
    let settings = sources
        .overrides(settings.iter().copied())
        .unwrap()
        .resolve_without_data()
        .unwrap();
    let (backend, files) = (
        backend(&settings),
        ModelFiles::open(&settings.model_name_or_path, None).unwrap(),
    );
    let teachers = TeacherFiles::open_all(&settings, &World::alone()).unwrap();
    let (model, stored) = Loader::new(&settings, &files, Purpose::Training, &*backend)
        .and_then(|loader| loader.with_teachers(&teachers, &*backend))
        .unwrap()
        .open()
        .unwrap();
    let plan = plan(&settings, &model, &*backend);
    let parameters = stored.load(&model, settings.seed).unwrap();
    let objective = crate::objectives::from_settings(&settings, &model);
    Learner::new(
        Engine::new(model, backend, parameters).unwrap(),
        objective,
        &settings,
        plan,
    )
    .unwrap()
}

/// The plan for examples of up to 128 tokens.
fn plan(settings: &Settings, model: &Model, backend: &dyn Backend) -> Plan {
    let memory = MemoryBudget::new(settings).unwrap();
    let lengths = crate::plan::Lengths {
        example: 128,
        group: 128,
        step: usize::MAX,
        ..Default::default()
    };
    memory.plan(settings, model, backend, lengths).unwrap()
}

/// An example with a loss on every token, from this line of `rows.jsonl`.
fn example(line: u64, input_ids: impl IntoIterator<Item = u32>) -> Example {
    let input_ids: Vec<u32> = input_ids.into_iter().collect();
    let origin = Origin::new("rows.jsonl".into(), line);
    Example {
        loss_mask: vec![true; input_ids.len()],
        input_ids,
        images: Vec::new(),
        bidirectional: Vec::new(),
        answers: Vec::new(),
        label: ft_data::Label::None,
        batch_row: 0,
        id: line,
        origin,
    }
}

/// Each trainable parameter's summed gradient.
fn gradients(learner: &Learner) -> HashMap<String, Vec<f32>> {
    let Engine { model, backend, .. } = &learner.engine;
    model
        .trainable()
        .map(|p| {
            (
                p.name.clone(),
                elements(&backend.get(&gradient_name(p)).unwrap()),
            )
        })
        .collect()
}

/// Asserts that both have the same names, and that each tensor is within `tolerance`, relative to its
/// largest element.
fn assert_alike(
    found: &HashMap<String, Vec<f32>>,
    expected: &HashMap<String, Vec<f32>>,
    tolerance: f32,
) {
    assert_eq!(found.len(), expected.len());
    for (name, expected) in expected {
        let size = expected.iter().fold(0.0, |size: f32, x| size.max(x.abs()));
        let close = found[name]
            .iter()
            .zip(expected)
            .all(|(a, b)| (a - b).abs() <= tolerance * size);
        assert!(
            close && size > 0.0 && found[name].len() == expected.len(),
            "{name} differs"
        );
    }
}
