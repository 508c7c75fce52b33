//! What a step on sampled completions computes. `tests/e2e/on_policy_parity.rs` compares it with TRL.

use std::sync::Arc;

use serde_json::json;

use super::{
    case::{Case, Runner, mesh},
    *,
};
use crate::{
    config::{Settings, Sources},
    engine::{ReferenceKind, packing::Packing},
    objectives::{
        self, BatchSizes, Experience, GenerationBatch, PolicyState, Rollout, RolloutStep, Sft,
    },
    train::learner::StepResult,
};
use ft_graph::Mesh;
use ft_models::nn::{LoraConfig, Method};

const PROMPT: usize = 21;
const GROUP: usize = 4;
/// The second group's rewards are equal.
const REWARDS: [f64; 12] = [0., 1., 1., 3., 0.1, 0.1, 0.1, 0.1, 2., 0., 0., 1.];

/// Three groups, with completions of 3 to 14 tokens.
fn rollouts() -> Vec<Rollout> {
    let rollout = |index: usize| {
        let (row, length) = (index / GROUP, PROMPT + 3 + index * 5 % 12);
        let token = |at: usize| 5 + (at * 7 + 13 * if at < PROMPT { row } else { index }) % 200;
        let example = Example {
            loss_mask: (0..length).map(|at| at >= PROMPT).collect(),
            batch_row: row,
            id: index as u64,
            ..example(row as u64, (0..length).map(|at| token(at) as u32))
        };
        let experience = Experience::default();
        Rollout {
            example,
            experience,
        }
    };
    (0..REWARDS.len()).map(rollout).collect()
}

fn settings(mut config: serde_json::Value) -> Settings {
    config["num_generations"] = json!(GROUP);
    config["per_device_train_batch_size"] = json!(REWARDS.len());
    let sources = Sources::new().yaml("base", "{model_name_or_path: model, dataset_name: data}");
    let sources = sources.and_then(|it| it.yaml("case", &config.to_string()));
    sources.and_then(|it| it.resolve()).unwrap()
}

/// A learner on this rank, with its share of the rollouts assessed.
fn assessed(
    settings: &Settings,
    (runner, mesh): (Runner, Mesh),
    world: World,
) -> anyhow::Result<(Learner, Vec<Rollout>)> {
    let mut case = Case {
        runner,
        ..Case::of("llama").adapted()
    };
    if let (Method::Lora(lora), true) = (&case.method, settings.disable_dropout) {
        let mut lora = LoraConfig::clone(lora);
        lora.dropout = 0.0;
        case.method = Method::Lora(lora.into());
    }
    let engine = case.engine(mesh, world.clone())?.in_world(&world);
    let plan = plan(&Settings::default(), &engine.model, &*engine.backend);
    let mut learner = Learner::new(engine, Arc::new(Sft::default()), settings, plan)?;
    learner.objective = objectives::from_settings(settings, &learner.engine.model);
    learner.engine.reference.kind = ReferenceKind::AdapterOff;

    let (group, mut rollouts) = (mesh.batch_group(), rollouts());
    rollouts.retain(|it| it.example.batch_row % group.size == group.index(world.rank()));
    let batch = GenerationBatch {
        rollouts: &mut rollouts,
        rewards: &REWARDS.map(|reward| vec![Some(reward)]),
        reward_names: &["reward".into()],
        num_generations: GROUP,
        is_training: true,
    };
    learner.engine.assess(&*learner.objective, batch, 64)?;
    Ok((learner, rollouts))
}

fn alone(settings: &Settings) -> (Learner, Vec<Rollout>) {
    assessed(settings, (Runner::Native, Mesh::ALONE), World::alone()).unwrap()
}

#[track_caller]
fn assert_same_step(found: &StepResult, expected: &StepResult) {
    let figures = |step: &StepResult| {
        let own = [
            ("loss".into(), step.sums.mean_loss()),
            ("norm".into(), step.grad_norm),
        ];
        Vec::from_iter(step.sums.means().into_iter().chain(own))
    };
    assert_eq!(figures(found).len(), figures(expected).len());
    for (found, expected) in figures(found).into_iter().zip(figures(expected)) {
        let is_close = (found.1 - expected.1).abs() < 1e-4 * expected.1.abs().max(1.0);
        assert!(is_close, "{found:?} is not {expected:?}");
    }
}

/// How many completions get a backward pass, only a forward pass, and no pass.
fn passes(config: serde_json::Value, sampled_entropy: Option<f32>) -> [usize; 3] {
    let settings = settings(config);
    let (mut learner, mut rollouts) = alone(&settings);
    (rollouts.iter_mut()).for_each(|it| it.experience.sampled_entropy = sampled_entropy);
    let step = RolloutStep {
        rollouts: &rollouts,
        sizes: BatchSizes::training(&settings),
        state: PolicyState::default(),
        is_training: true,
    };
    let (work, _) = (learner.engine.begin_step(&*learner.objective, step, 64)).unwrap();
    let [trained, measured] = [work.trained.len(), work.measured.len()];
    [trained, measured, rollouts.len() - trained - measured]
}

#[test]
fn a_completion_without_a_gradient_gets_no_backward_pass() {
    let known = Some(9.0);
    assert_eq!(passes(json!({"trainer": "grpo"}), None), [8, 4, 0]);
    assert_eq!(passes(json!({"trainer": "grpo"}), known), [8, 0, 4]);
    let rloo = json!({"trainer": "rloo", "beta": 0});
    assert_eq!(passes(rloo, known), [8, 0, 4]);
    let reused = json!({"trainer": "grpo", "num_iterations": 2});
    assert_eq!(passes(reused, known), [8, 4, 0]);
    for key in ["beta", "entropy_coef"] {
        assert_eq!(
            passes(json!({"trainer": "grpo", key: 0.1}), known),
            [12, 0, 0]
        );
    }
}

/// An advantage that is too small to matter gives the flat group its backward pass.
#[test]
fn leaving_out_a_backward_pass_changes_nothing() {
    let settings = settings(json!({
        "trainer": "grpo", "loss_type": "vespo", "temperature": 0.7, "disable_dropout": true,
    }));
    let [skipped, whole] = [0.0, 1e-20].map(|least| {
        let (mut learner, mut rollouts) = alone(&settings);
        (rollouts.iter_mut()).for_each(|it| it.experience.advantage += least);
        let state = &mut PolicyState::default();
        learner.step_on_rollouts(1, &rollouts, state, 0.1).unwrap()
    });
    assert!(whole.grad_norm > 0.1);
    assert_same_step(&skipped, &whole);
}

#[test]
fn a_group_is_divided_evenly_and_only_if_it_exceeds_the_budget() {
    let model = Case::of("llama").model(Mesh::ALONE);
    let packing = Packing::of(&model.decoder.config, &Sft::default());
    let group = Vec::from_iter(rollouts().into_iter().take(GROUP).map(|it| it.example));
    let sizes = |budget| {
        let parts = packing.divide(&group, budget);
        assert!(parts.iter().copied().flatten().map(|it| it.id).eq(0..4));
        Vec::from_iter(parts.into_iter().map(|part| packing.shape(part).tokens))
    };
    // Each part has 20 shared tokens, and the completions have 3, 8, 13 and 6 rows.
    assert_eq!(sizes(50), [50]);
    assert_eq!(sizes(49), [31, 39]);
    assert_eq!(sizes(38), [31, 33, 26]);
    assert_eq!(sizes(1), [23, 28, 33, 26]);
}

/// Asserts that two steps by `runner` on each mesh give what they give on one CPU rank. The second
/// is off-policy.
fn assert_steps_alike(runner: Runner, meshes: &[[usize; 3]]) {
    let settings = settings(json!({
        "trainer": "grpo", "num_iterations": 2, "beta": 0.1, "temperature": 0.8,
        "entropy_coef": 0.1, "importance_sampling_level": "sequence", "adam_epsilon": 1e-4,
    }));
    let steps = |on: (Runner, Mesh), world: World| {
        let (mut learner, rollouts) = assessed(&settings, on, world)?;
        let state = &mut PolicyState::default();
        learner.step_on_rollouts(1, &rollouts, state, 0.002)?;
        learner.step_on_rollouts(2, &rollouts, state, 0.002)
    };
    let alone = steps((Runner::Native, Mesh::ALONE), World::alone()).unwrap();
    for mesh in meshes.iter().copied().map(mesh) {
        let ranks = World::on_threads(mesh.ranks(), |world| steps((runner, mesh), world));
        (ranks.unwrap().iter()).for_each(|found| assert_same_step(found, &alone));
    }
}

/// Of four ranks, one has no completion.
#[test]
fn grpo_steps_alike_on_any_mesh() {
    assert_steps_alike(Runner::Native, &[[4, 1, 1], [1, 2, 2]]);
}

#[test]
#[ignore = "needs g++"]
fn grpo_steps_alike_on_an_emulated_gpu() {
    assert_steps_alike(Runner::EmulatedGpu, &[[1, 1, 1]]);
}
