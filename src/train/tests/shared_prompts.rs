//! Computing a group's common prefix once gives the loss and gradients of its examples taken one by one.

use std::{iter::repeat_n, sync::Arc};

use anyhow::Result;
use candle_core::Device;

use super::{
    case::{Case, Runner, mesh},
    families::{aligned_cases, families},
    vision::noise_of,
    *,
};
use crate::{
    config::RematPolicy,
    engine::{
        micro_batch::BatchShape,
        packing::Packing,
        programs::{Task, graph},
        sharded_state::FsdpWeights,
    },
    generate,
    objectives::{ForwardPass, Objective, Sft, TargetToken},
};
use ft_graph::{Builder, Feeds, Mesh, Shape, Value, passes::StepPosition};
use ft_models::{DecoderConfig, vision::Bidirectional};

/// The examples in each of the groups that [`groups`] makes.
const GROUP: usize = 3;
const METRICS: [&str; 3] = ["entropy", "mean_logit", "log_sum_sq_probs"];

/// A log-likelihood in which each example has another weight, over groups of `size` examples.
#[derive(PartialEq)]
struct Weighted {
    size: usize,
    pools: bool,
}

impl Weighted {
    fn over(size: usize) -> Self {
        Self { size, pools: false }
    }
}

impl Objective for Weighted {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        examples.chunks(self.size).collect()
    }

    fn pools(&self) -> bool {
        self.pools
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let weight = |row: TargetToken| [-1_f32, 0.6, -0.3, 0.9][row.example.id as usize % 4];
        let weights = rows.iter().map(|row| row.map_or(0.0, weight));
        let mut feeds = Sft::default().inputs(rows)?;
        feeds.insert("weights", Tensor::from_iter(weights, &Device::Cpu)?);
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &METRICS
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (tokens, moments) = model.log_probs_and_moments(g, Sft::LABELS);
        let weights = g.feed(
            "weights",
            Shape::new(candle_core::DType::F32, [model.rows()]),
        );
        let loss = g.mul(weights, tokens.log_prob);
        let sums = [
            loss,
            moments.entropy,
            moments.mean_logit,
            moments.log_sum_sq_probs,
        ];
        Ok(sums.map(|x| g.sum_all(x)).into())
    }
}

fn words(seed: u32, count: usize) -> impl Iterator<Item = u32> {
    (0..count as u32).map(move |at| 10 + (seed * 37 + at * at * 7) % 200)
}

/// A prompt of `text` tokens around an image, if one has a seed and the model reads images, and then
/// an answer of `length` tokens.
fn answer(
    config: &DecoderConfig,
    id: u64,
    (text, image): (usize, Option<u64>),
    length: usize,
) -> Example {
    let (mut ids, mut images, mut bidirectional) = (Vec::from_iter(words(1, 2)), vec![], vec![]);
    if let Some((vision, seed)) = config.vision.as_ref().zip(image) {
        let side = vision.smallest_side();
        let size = [side, side * if vision.fixed_size.is_some() { 1 } else { 3 }];
        let tokens = ids.len()..ids.len() + vision.tokens(size);
        bidirectional.push(match vision.bidirectional {
            Bidirectional::Prefix => 0..tokens.len() + text,
            _ => tokens.clone(),
        });
        ids.extend(repeat_n(vision.image_token, tokens.len()));
        images.push(noise_of(seed, size, tokens));
    }
    ids.extend(words(text as u32, text - 2));
    Example {
        loss_mask: (0..ids.len() + length).map(|at| at >= ids.len()).collect(),
        images,
        bidirectional,
        // All answers start with the same two tokens, which are still each one's own targets.
        ..example(
            id,
            ids.iter()
                .copied()
                .chain(words(5, 2).chain(words(id as u32, length)).take(length)),
        )
    }
}

/// Two groups. The first has one prompt, longer than the fixtures' windows. In the second, the last
/// two examples have an image that the first has not.
fn groups(config: &DecoderConfig) -> Vec<Example> {
    let prompts = [(17, 1), (17, 1), (17, 1), (5, 2), (5, 3), (5, 3)];
    let rows = (0..).zip(prompts).zip([9, 15, 1, 4, 7, 3]);
    Vec::from_iter(
        rows.map(|((id, (text, image)), length)| answer(config, id, (text, Some(image)), length)),
    )
}

/// The sums and each rank's gradients, with the tokens that rank 0 computed.
struct Outcome {
    sums: Vec<f64>,
    gradients: Vec<Vec<f32>>,
    tokens: usize,
}

fn outcome(
    case: &Case,
    mesh: Mesh,
    objective: impl Fn() -> Weighted + Sync,
    examples: &[Example],
) -> Outcome {
    let on_rank = |world: World| {
        let settings = Settings {
            remat_policy: Some(case.remat),
            ..Settings::default()
        };
        let engine = case.engine(mesh, world.clone())?.in_world(&world);
        let plan = plan(&settings, &engine.model, &*engine.backend);
        let mut learner = Learner::new(engine, Arc::new(objective()), &settings, plan)?;
        learner.engine.admit_length(256)?;
        let (sums, model) = (learner.accumulate(1, examples)?, &learner.engine.model);
        let (means, mut gradients) = (sums.means(), gradients(&learner));
        let objective = objective();
        Ok(Outcome {
            sums: [sums.mean_loss()]
                .into_iter()
                .chain(METRICS.map(|name| means[name]))
                .collect(),
            gradients: model
                .trainable()
                .flat_map(|it| gradients.remove(&it.name))
                .collect(),
            tokens: Packing::of(&model.decoder.config, &objective)
                .total(&objective.groups(examples))
                .tokens,
        })
    };
    let ranks = World::on_threads(mesh.ranks(), on_rank)
        .unwrap()
        .into_iter();
    let all = ranks.reduce(|mut all, rank| {
        all.gradients.extend(rank.gradients);
        all
    });
    all.unwrap()
}

fn assert_same(found: &Outcome, expected: &Outcome, what: &str) {
    for (found, expected) in found.sums.iter().zip(&expected.sums) {
        assert!(
            (found - expected).abs() < 2e-5 * expected.abs().max(1.0),
            "{what}: {found} is not {expected}"
        );
    }
    let largest = |values: &[f32]| values.iter().fold(0.0, |most: f32, x| most.max(x.abs()));
    // A key bias's gradient is only rounding noise, so the scale has a floor.
    let floor = 1e-2 * largest(&expected.gradients.concat());
    assert!(floor > 0.0 && found.gradients.len() == expected.gradients.len());
    for (at, (found, expected)) in found.gradients.iter().zip(&expected.gradients).enumerate() {
        let bound = 1e-4 * largest(expected).max(floor);
        assert!(
            found
                .iter()
                .zip(expected)
                .all(|(a, b)| (a - b).abs() <= bound),
            "{what}: gradient {at}"
        );
    }
}

fn config_of(case: &Case) -> DecoderConfig {
    DecoderConfig::from_json(&case.config).unwrap()
}

/// Compares the case in groups with the CPU backend on single examples, and returns the former.
fn check(case: &Case, mesh: Mesh) -> Outcome {
    let (examples, what) = (
        groups(&config_of(case)),
        format!("{} on {mesh}", case.config["model_type"]),
    );
    let native = Case {
        runner: Runner::Native,
        remat: RematPolicy::None,
        ..case.clone()
    };
    let apart = outcome(&native, mesh, || Weighted::over(1), &examples);
    let shared = outcome(case, mesh, || Weighted::over(GROUP), &examples);
    assert_same(&shared, &apart, &what);
    assert!(
        shared.tokens + 2 * 16 + 4 <= apart.tokens,
        "{what} shares too little"
    );
    shared
}

fn on(runner: Runner, case: Case) -> Case {
    Case { runner, ..case }
}

#[test]
fn every_family_learns_a_group_as_it_learns_its_examples() {
    for family in families("all") {
        check(
            &Case {
                deviation: 0.15,
                ..Case::of(&family)
            },
            Mesh::ALONE,
        );
    }
}

#[test]
fn a_prompt_is_shared_under_every_policy_and_on_the_reference_backend() {
    use RematPolicy::*;
    for case in aligned_cases() {
        for remat in [
            Minimal,
            SaveQkvProj,
            QkvProjOffloaded,
            Full,
            Chunked,
            Nested,
            Offloaded,
        ] {
            check(&case.clone().under(remat), Mesh::ALONE);
        }
        check(&on(Runner::Reference, case), Mesh::ALONE);
    }
}

#[test]
fn a_prompt_is_shared_on_any_mesh() {
    let context = Mesh {
        context: 2,
        ..Mesh::ALONE
    };
    let vision = ["paligemma2", "qwen3_vl"].map(Case::of);
    for case in aligned_cases()
        .into_iter()
        .chain(vision)
        .chain([Case::of("llama").with_token_rows()])
    {
        let alone = check(&case, Mesh::ALONE);
        for mesh in [
            mesh([2, 1, 1]),
            mesh([1, 2, 2]),
            context,
            Mesh {
                tensor: 2,
                ..context
            },
        ] {
            let mut sums = check(&case, mesh).sums.into_iter().zip(&alone.sums);
            assert!(
                sums.all(|(a, b)| (a - b).abs() < 1e-4 * b.abs().max(1.0)),
                "on {mesh}"
            );
        }
    }
}

#[test]
fn dropout_draws_a_shared_prompts_masks_alike_on_any_mesh() {
    let case = Case::of("llama").adapted();
    let examples = groups(&config_of(&case));
    let loss = |mesh| outcome(&case, mesh, || Weighted::over(GROUP), &examples).sums[0];
    let (alone, both) = (
        loss(Mesh::ALONE),
        loss(Mesh {
            context: 2,
            ..mesh([1, 1, 2])
        }),
    );
    assert!((alone - both).abs() < 1e-4 * alone.abs(), "{alone} {both}");
}

#[test]
fn long_rope_shares_nothing_between_a_short_and_a_long_example() {
    let case = Case::of("phi3");
    let config = config_of(&case);
    // The fixture changes its factors after 192 tokens.
    let examples = Vec::from_iter(
        (0..)
            .zip([5, 20, 30])
            .map(|(id, length)| answer(&config, id, (180, None), length)),
    );
    let [apart, shared] =
        [1, GROUP].map(|size| outcome(&case, Mesh::ALONE, || Weighted::over(size), &examples));
    assert_same(&shared, &apart, "phi3");
    assert_eq!(apart.tokens - shared.tokens, 179);
}

#[test]
fn a_pooled_row_is_the_marked_token_itself() {
    let case = Case::of("llama");
    let mut examples = groups(&config_of(&case));
    for (example, from_end) in examples.iter_mut().zip([1, 1, 2, 9, 1, 1]) {
        let pooled = example.input_ids.len() - from_end;
        example.loss_mask = (0..example.input_ids.len())
            .map(|at| at == pooled)
            .collect();
    }
    let pooled = outcome(
        &case,
        Mesh::ALONE,
        || Weighted {
            size: GROUP,
            pools: true,
        },
        &examples,
    );
    // Repeating the marked token makes it the target of its own row.
    for example in &mut examples {
        let pooled = example.loss_mask.iter().position(|&it| it).unwrap();
        example.input_ids.insert(pooled, example.input_ids[pooled]);
        example.loss_mask.insert(0, false);
    }
    let predicted = outcome(&case, Mesh::ALONE, || Weighted::over(1), &examples);
    assert_same(&pooled, &predicted, "llama");
    assert_eq!(predicted.tokens - pooled.tokens, 19 + 16 + 1 + 7);
}

#[test]
fn the_moments_are_those_of_the_full_logits() {
    // Gemma 2 caps its logits, and trainable rows make the head two partitions.
    for case in [Case::of("gemma2"), Case::of("llama").with_token_rows()] {
        let (examples, mut expected) = (groups(&config_of(&case)), [0.0; 3]);
        let mut engine = case.engine(Mesh::ALONE, World::alone()).unwrap();
        for example in &examples {
            let logits = generate::logits(&mut engine, example.prompt(example.input_ids.len()));
            let rows = logits.unwrap().to_vec2::<f32>().unwrap();
            for (row, _) in rows.iter().zip(&example.loss_mask[1..]).filter(|it| *it.1) {
                let logits = || row.iter().map(|&logit| f64::from(logit));
                let total: f64 = logits().map(f64::exp).sum();
                let softmax = || logits().map(|logit| logit.exp() / total);
                expected[0] -= softmax().map(|p| p * p.ln()).sum::<f64>();
                expected[1] += logits().sum::<f64>() / row.len() as f64;
                expected[2] += softmax().map(|p| p * p).sum::<f64>().ln();
            }
        }
        let found = outcome(&case, Mesh::ALONE, || Weighted::over(GROUP), &examples).sums;
        for (found, sum) in found[1..].iter().zip(expected) {
            assert!(
                (found - sum / examples.len() as f64).abs() < 1e-4,
                "{found} {sum}"
            );
        }
    }
}

#[test]
fn no_op_of_a_shared_prompt_falls_back_on_a_gpu() {
    use ft_runtime::{
        backend::gpu,
        kernels::cuda::{Driver, emulator::Emulator},
    };
    for case in aligned_cases() {
        let case = Case {
            dtype: candle_core::DType::BF16,
            ..case
        };
        for mesh in [
            Mesh::ALONE,
            Mesh {
                context: 2,
                ..mesh([1, 2, 2])
            },
        ] {
            let (model, objective) = (case.model(mesh), Arc::new(Weighted::over(GROUP)));
            let task = Task::Train {
                objective,
                remat: RematPolicy::Full,
                position: StepPosition::ONLY,
            };
            let pass = task.pass(
                &model,
                BatchShape::new(64, 0).for_groups_of(GROUP),
                64,
                None,
            );
            let graph = graph(&model, &task, &pass, FsdpWeights::Resharded).unwrap();
            assert_eq!(
                gpu::untuned(&graph, Emulator::new(90).chip()).unwrap(),
                [].into()
            );
        }
    }
}

#[test]
#[ignore = "needs g++"]
fn an_emulated_gpu_shares_a_prompt_and_repeats_itself() {
    for case in aligned_cases() {
        let case = on(Runner::EmulatedGpu, case);
        let (first, examples) = (check(&case, Mesh::ALONE), groups(&config_of(&case)));
        let again = outcome(&case, Mesh::ALONE, || Weighted::over(GROUP), &examples);
        assert!(first.sums == again.sums && first.gradients == again.gradients);
    }
}

#[cfg(feature = "pjrt")]
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn xla_shares_a_prompt() {
    // DeltaNet takes XLA half a minute to compile, so it runs only if it is asked for.
    let chosen = families("mistral");
    for family in ["mistral", "qwen3_5_text"] {
        if chosen.contains(family) {
            check(&on(Runner::Xla, Case::of(family)), Mesh::ALONE);
        }
    }
}
