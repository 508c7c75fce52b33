//! The programs of distillation. `tests/e2e/distillation` compares its results with TRL.

use super::{
    case::{Case, mesh},
    *,
};
use crate::{
    config::{RematPolicy, TrainerKind},
    engine::{
        micro_batch::BatchShape,
        programs::{Task, graph},
        sharded_state::FsdpWeights,
    },
    load::Teacher,
    objectives::{self, PolicyState, Rollout},
};
use ft_graph::passes::StepPosition;
use ft_runtime::{
    backend::gpu::{self, Gpu},
    kernels::cuda::emulator::{self, Emulator},
};

/// A forward op beside the backward op would compute both models' logits twice.
#[test]
fn each_teacher_takes_one_sweep_and_no_op_falls_back_on_a_gpu() {
    let settings = Settings {
        trainer: TrainerKind::Distillation,
        beta: 0.5,
        ..Settings::default()
    };
    let [llama, qwen] = ["llama", "qwen3"].map(Case::of);
    for (student, mesh) in [
        (llama.clone(), mesh([1, 2, 2])),
        (llama.clone().adapted(), mesh([1, 1, 1])),
        (llama.with_token_rows(), mesh([2, 1, 2])),
    ] {
        let mut model = student.model(mesh);
        for (index, case) in [Case::of("gemma2"), qwen.clone().adapted()]
            .iter()
            .enumerate()
        {
            let mut own = case.model(mesh);
            (own.decoder.parameters.iter_mut()).for_each(|it| it.trainable = false);
            model.teachers.push(Teacher {
                name: index.to_string(),
                ids: vec![index.to_string()],
                index,
                model: own,
            });
        }
        let train = Task::Train {
            objective: objectives::from_settings(&settings, &model),
            remat: RematPolicy::Full,
            position: StepPosition::ONLY,
        };
        for (task, sweeps) in [(train, 2), (Task::Teacher(1), 0)] {
            let pass = task.pass(&model, BatchShape::new(16, 0), 16, None);
            let graph = graph(&model, &task, &pass, FsdpWeights::Resharded).unwrap();
            let untuned = gpu::untuned(&graph, &emulator::chip(90)).unwrap();
            assert_eq!(untuned, [].into(), "{mesh}");
            let names = graph.nodes.iter().map(|node| node.op.name());
            let names = Vec::from_iter(names.filter(|name| name.contains("Divergence")));
            assert_eq!(names, vec!["LinearDivergence backward"; sweeps], "{mesh}");
        }
    }
}

#[test]
fn an_emulated_gpu_takes_the_step_that_the_cpu_takes() {
    let teacher = format!("teacher_model_name_or_path={}", fixture("gemma2").display());
    let rollout = |index: u32| {
        let mut example = example(
            index.into(),
            (0..9 + 4 * index).map(|at| 5 + 7 * at + index),
        );
        example.loss_mask[..6].fill(false);
        Rollout {
            example,
            experience: Default::default(),
        }
    };
    let rollouts = [0, 1, 2].map(rollout);
    for (precision, tolerance) in [("bf16=false", 1e-4), ("bf16=true", 3e-2)] {
        let settings = ["trainer=distillation", "beta=0.5", &teacher, precision];
        let on_gpu = |_: &Settings| Box::new(Gpu::new(Emulator::new(90), 0)) as _;
        let learners = [
            learner_on(fixture("llama"), &settings, on_gpu),
            learner(fixture("llama"), &settings),
        ];
        let [found, expected] = learners.map(|mut learner| {
            let state = &mut PolicyState::default();
            let step = learner.step_on_rollouts(1, &rollouts, state, 0.0).unwrap();
            [
                step.sums.mean_loss(),
                step.sums.means()["entropy"],
                step.grad_norm,
            ]
        });
        let is_close = |(a, b): (&f64, f64)| (a - b).abs() < tolerance * b;
        assert!(
            found.iter().zip(expected).all(is_close),
            "{found:?} {expected:?}"
        );
    }
}
