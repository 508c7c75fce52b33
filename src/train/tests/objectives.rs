//! The `Objective` interface, tried on DPO. `tests/e2e/preference.rs` compares that with TRL.

use std::{fs, sync::Arc};

use serde_json::json;

use super::{
    case::{Case, Runner, mesh},
    *,
};
use crate::{
    checkpoint::Progress,
    config::{RematPolicy, Settings, Sources, TrainerKind},
    engine::{
        ReferenceKind,
        micro_batch::BatchShape,
        programs::{Task, graph},
        sharded_state::FsdpWeights,
    },
    objectives::{self, Objective, Sft},
    train::rows,
};
use ft_data::{Label, LabelMap, ProblemType};
use ft_graph::{Mesh, passes::StepPosition};
use ft_runtime::{backend::gpu, kernels::cuda::emulator};

const BETA: f64 = 0.1;

/// Makes the learner's objective DPO's default, with the base model as its reference.
fn with_dpo(mut learner: Learner) -> Learner {
    learner.objective = objectives::from_settings(
        &Settings::for_trainer(TrainerKind::Dpo),
        &learner.engine.model,
    );
    learner.engine.reference.kind = ReferenceKind::AdapterOff;
    learner
}

/// Four preference pairs. The first exceeds the smallest micro-batch, so only `Objective::groups`
/// keeps its two examples together.
fn pairs() -> Vec<Example> {
    let answer = |(line, length): (u64, u32)| Example {
        loss_mask: (0..length)
            .map(|at| at + 4 + line as u32 % 3 >= length)
            .collect(),
        label: [Label::Chosen, Label::Rejected { margin: 0.0 }][line as usize % 2].clone(),
        batch_row: line as usize / 2,
        ..example(
            line,
            (0..length).map(|at| 5 + (at * 7 + line as u32 * 13) % 200),
        )
    };
    (0..)
        .zip([70, 80, 12, 30, 41, 9, 20, 20])
        .map(answer)
        .collect()
}

fn assert_close(found: f64, expected: f64) {
    assert!(
        (found - expected).abs() < 1e-4 * expected.abs().max(1.0),
        "{found} is not {expected}"
    );
}

/// The expected values follow by the chain rule from SFT's losses and gradients, which other tests
/// compare with torch's. The reference's come from the base model, loaded with no adapter.
#[test]
fn dpo_gets_its_loss_metrics_and_gradient_by_the_chain_rule() {
    let (folder, examples) = (adapter("llama_lora", 0.0), pairs());
    let mut base = learner(fixture("llama"), &[]);
    let (mut loss, mut margins, mut expected) = (0.0, 0.0, HashMap::new());
    for pair in examples.chunks(2) {
        let (mut margin, mut terms) = (0.0, Vec::new());
        for (answer, sign) in pair.chunks(1).zip([1.0, -1.0]) {
            let mut sft = learner(&folder, &[]);
            let sums = sft.accumulate(1, answer).unwrap();
            margin += sign * (base.evaluate(answer).unwrap().loss - sums.loss);
            terms.push((sign * sums.normalizer as f64, gradients(&sft)));
        }
        loss += (-BETA * margin).exp().ln_1p() / 4.0;
        margins += margin / 4.0;
        let slope = BETA / (1.0 + (BETA * margin).exp()) / 4.0;
        for (factor, gradients) in terms {
            for (name, gradient) in gradients {
                let sums = expected.entry(name).or_insert(vec![0.0; gradient.len()]);
                for (sum, x) in sums.iter_mut().zip(gradient) {
                    *sum += (slope * factor) as f32 * x;
                }
            }
        }
    }
    assert!(margins.abs() > 1e-2, "the adapter changes nothing");

    for option in BACKENDS
        .into_iter()
        .chain(["micro_batch_tokens=1", "remat_policy=full"])
    {
        let mut learner = with_dpo(learner(&folder, &[option]));
        let trained = learner.accumulate(1, &examples).unwrap();
        for sums in [trained, learner.evaluate(&examples).unwrap()] {
            assert_close(sums.mean_loss(), loss);
            assert_close(sums.means()["rewards/margins"], BETA * margins);
        }
        assert_alike(&gradients(&learner), &expected, 2e-4);
    }
}

/// Asserts that a step of DPO by `runner` on each mesh gives what it gives on one CPU rank.
fn assert_dpo_steps_alike(runner: Runner, meshes: &[[usize; 3]]) {
    let step = |runner: Runner, mesh: Mesh, world: World| {
        let (settings, group) = (Settings::default(), mesh.batch_group());
        let case = Case {
            runner,
            ..Case::of("llama").adapted()
        };
        let engine = case.engine(mesh, world.clone())?.in_world(&world);
        let plan = plan(&settings, &engine.model, &*engine.backend);
        let learner = Learner::new(engine, Arc::new(Sft::default()), &settings, plan)?;
        let examples = pairs();
        let own = examples.chunks(2).skip(group.index(world.rank()));
        let own = Vec::from_iter(own.step_by(group.size).flatten().cloned());
        with_dpo(learner).step(1, &own, 0.1)
    };
    let alone = step(Runner::Native, Mesh::ALONE, World::alone()).unwrap();
    for mesh in meshes.iter().copied().map(mesh) {
        for found in World::on_threads(mesh.ranks(), |world| step(runner, mesh, world)).unwrap() {
            assert_close(found.sums.mean_loss(), alone.sums.mean_loss());
            assert_close(found.grad_norm, alone.grad_norm);
            for (name, mean) in alone.sums.means() {
                assert_close(found.sums.means()[&name], mean);
            }
        }
    }
}

/// Of five ranks, one has no pair.
#[test]
fn dpo_steps_alike_on_any_mesh() {
    assert_dpo_steps_alike(Runner::Native, &[[5, 1, 1], [1, 2, 2]]);
}

#[test]
#[ignore = "needs g++"]
fn dpo_steps_alike_on_an_emulated_gpu() {
    assert_dpo_steps_alike(Runner::EmulatedGpu, &[[1, 1, 1], [1, 1, 2]]);
}

#[test]
fn no_op_of_any_loss_falls_back_on_a_gpu() {
    let llama = |num_labels: Option<usize>| {
        let mut case = Case::of("llama");
        if let Some(count) = num_labels {
            case.config["architectures"] = json!(["LlamaForSequenceClassification"]);
            case = case.with("num_labels", count);
        }
        case
    };
    let mut runs = vec![(
        json!({"trainer": "reward", "center_rewards_coefficient": 0.1}),
        llama(Some(1)),
        None,
    )];
    for problem_type in [
        ProblemType::SingleLabel,
        ProblemType::MultiLabel,
        ProblemType::Regression,
    ] {
        runs.push((
            json!({"trainer": "classify"}),
            llama(Some(3)),
            Some(problem_type),
        ));
    }
    let recorded =
        ["preference.jsonl", "on_policy.jsonl"].map(|it| fs::read_to_string(fixture(it)));
    for line in recorded.map(Result::unwrap).concat().lines() {
        let case: serde_json::Value = serde_json::from_str(line).unwrap();
        runs.push((case["config"].clone(), llama(None), None));
    }

    let chip = emulator::chip(90);
    for (config, case, problem_type) in runs {
        let sources =
            Sources::new().yaml("base", "{model_name_or_path: model, dataset_name: data}");
        let sources = sources.and_then(|it| it.yaml("case", &config.to_string()));
        let settings = sources.and_then(|it| it.resolve()).unwrap();
        let mut model = case.model(Mesh::ALONE);
        model.labels = problem_type.map(|problem_type| LabelMap {
            names: Vec::new(),
            problem_type,
        });
        let task = Task::Train {
            objective: objectives::from_settings(&settings, &model),
            remat: RematPolicy::None,
            position: StepPosition::ONLY,
        };
        let pass = task.pass(&model, BatchShape::new(16, 0).for_groups_of(2), 16, None);
        let graph = graph(&model, &task, &pass, FsdpWeights::Resharded).unwrap();
        assert_eq!(gpu::untuned(&graph, &chip).unwrap(), [].into(), "{config}");
    }
}

#[test]
fn only_a_summed_log_likelihood_is_fused_into_cross_entropy() {
    let model = Case::of("llama").adapted().model(Mesh::ALONE);
    let head_ops = |objective: Arc<dyn Objective>| {
        let task = Task::Train {
            objective,
            remat: RematPolicy::None,
            position: StepPosition::ONLY,
        };
        let pass = task.pass(&model, BatchShape::new(16, 0), 16, None);
        let nodes = graph(&model, &task, &pass, FsdpWeights::Resharded)
            .unwrap()
            .nodes;
        let names = nodes.iter().map(|node| node.op.name());
        Vec::from_iter(names.filter(|it| it.contains("CrossEntropy") || it.contains("LogProbs")))
    };
    assert_eq!(
        head_ops(Arc::new(Sft::default())),
        ["LinearCrossEntropy backward"]
    );
    let dpo = head_ops(objectives::from_settings(
        &Settings::for_trainer(TrainerKind::Dpo),
        &model,
    ));
    assert!(!dpo.is_empty() && dpo.iter().all(|op| op.starts_with("VocabParallelLogProbs")));
}

#[test]
fn named_metrics_survive_a_checkpoint_and_reach_the_rows() {
    let mut learner = with_dpo(learner(adapter("llama_lora", 0.0), &[]));
    let mut progress = Progress::default();
    let cost = rows::StepCost {
        tokens: 1,
        seconds: 1.0,
        collective_wait: None,
    };
    let step = learner.step(1, &pairs(), 0.0).unwrap();
    rows::add_step(&mut progress.window, &step, cost);
    let mut progress: Progress = serde_json::from_value(json!(progress)).unwrap();
    rows::add_step(&mut progress.window, &step, cost);

    let margin = step.sums.means()["rewards/margins"];
    let train = json!(rows::take_train_row(&mut progress, &[], 0.0, 0));
    assert_eq!(train["rewards/margins"], margin);
    assert_eq!(
        json!(rows::eval_row(TrainerKind::Dpo, 1, 0.0, &step.sums))["eval_rewards/margins"],
        margin
    );
    serde_json::from_value::<crate::TrainRow>(train).unwrap();
}
