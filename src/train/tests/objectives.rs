//! The `Objective` interface, tried on a second loss: a preference loss with a reference model.

use std::sync::Arc;

use anyhow::Result;
use candle_core::{DType, Device};
use serde_json::json;

use super::{
    case::{Case, mesh},
    *,
};
use crate::{
    checkpoint::Progress,
    config::{RematPolicy, Settings},
    engine::{
        micro_batch::BatchShape,
        programs::{Task, graph},
        sharded_state::FsdpWeights,
    },
    objectives::{ForwardPass, Objective, Sft, TargetToken},
    train::rows,
};
use ft_graph::{Builder, Feeds, Mesh, Reduce, Shape, Unary, Value, passes::StepPosition};

const BETA: f64 = 0.1;

/// DPO's sigmoid loss, `log(1 + exp(-BETA * margin))`. Examples `2i` and `2i + 1` are the chosen
/// and the rejected answer of pair `i`. The margin is the chosen answer's log-ratio of policy to
/// reference, less the rejected answer's.
#[derive(PartialEq)]
struct Pairwise;

impl Objective for Pairwise {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        examples.chunks(2).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len() / 2
    }

    /// Row `i` of `signs` has 1 at the chosen tokens of the micro-batch's pair `i`, and -1 at its
    /// rejected tokens. `is_pair` marks the rows in use.
    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let mut pairs = Vec::from_iter(rows.iter().flatten().map(|it| it.example.id / 2));
        pairs.dedup();
        let sign = |pair: usize, row: &Option<TargetToken>| match row.map(|it| it.example.id) {
            Some(id) if pairs.get(pair) == Some(&(id / 2)) => [1_f32, -1.0][id as usize % 2],
            _ => 0.0,
        };
        let count = rows.len();
        let signs =
            Vec::from_iter((0..count * count).map(|at| sign(at / count, &rows[at % count])));
        let is_pair = Vec::from_iter((0..count).map(|pair| f32::from(pair < pairs.len())));
        let mut feeds = Sft::default().inputs(rows)?;
        feeds.insert(
            "signs",
            Tensor::from_vec(signs, (count, count), &Device::Cpu)?,
        );
        feeds.insert(
            "is_pair",
            Tensor::from_vec(is_pair, (count, 1), &Device::Cpu)?,
        );
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &["margin", "reference_log_prob"]
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let reference = model.without_adapter()?.log_probs(g, Sft::LABELS, 0.0);
        let policy = model.log_probs(g, Sft::LABELS, 0.0);
        let signs = g.feed("signs", Shape::new(DType::F32, [model.rows(); 2]));
        let is_pair = g.feed("is_pair", Shape::new(DType::F32, [model.rows(), 1]));
        let log_ratio = g.sub(policy.log_prob, reference.log_prob);
        let signed = g.mul(signs, log_ratio);
        let margin = g.reduce(Reduce::Sum, signed, 1);
        let exponent = g.scale(margin, -BETA);
        let odds = g.unary(Unary::Exp, exponent);
        let odds = g.shift(odds, 1.0);
        let loss = g.unary(Unary::Log, odds);
        let loss = g.mul(loss, is_pair);
        Ok([loss, margin, reference.log_prob]
            .map(|x| g.sum_all(x))
            .into())
    }
}

/// Four preference pairs. The first exceeds the smallest micro-batch, so only `Objective::groups`
/// keeps its two examples together.
fn pairs() -> Vec<Example> {
    let answer = |(line, length): (u64, u32)| Example {
        loss_mask: (0..length)
            .map(|at| at + 4 + line as u32 % 3 >= length)
            .collect(),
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
fn a_second_objective_gets_its_loss_metrics_and_gradient() {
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
    let reference = -base.evaluate(&examples).unwrap().loss / 4.0;

    for option in BACKENDS
        .into_iter()
        .chain(["micro_batch_tokens=1", "remat_policy=full"])
    {
        let mut learner = learner(&folder, &[option]);
        learner.objective = Arc::new(Pairwise);
        let trained = learner.accumulate(1, &examples).unwrap();
        for sums in [trained, learner.evaluate(&examples).unwrap()] {
            assert_close(sums.mean_loss(), loss);
            assert_close(sums.means()["margin"], margins);
            assert_close(sums.means()["reference_log_prob"], reference);
        }
        assert_alike(&gradients(&learner), &expected, 2e-4);
    }
}

#[test]
fn a_second_objective_steps_alike_on_any_mesh() {
    let step = |mesh: Mesh, world: World| {
        let (settings, group) = (Settings::default(), mesh.batch_group());
        let engine = Case::of("llama").adapted().engine(mesh, world.clone())?;
        let plan = plan(&settings, &engine.model, &*engine.backend);
        let mut learner =
            Learner::new(engine.in_world(&world), Arc::new(Pairwise), &settings, plan)?;
        let examples = pairs();
        let own = examples.chunks(2).skip(group.index(world.rank()));
        let own = Vec::from_iter(own.step_by(group.size).flatten().cloned());
        learner.step(1, &own, 0.1)
    };
    let alone = step(Mesh::ALONE, World::alone()).unwrap();
    // Of five ranks, one has no pair.
    for mesh in [[5, 1, 1], [1, 2, 2]].map(mesh) {
        for found in World::on_threads(mesh.ranks(), |world| step(mesh, world)).unwrap() {
            assert_close(found.sums.mean_loss(), alone.sums.mean_loss());
            assert_close(found.grad_norm, alone.grad_norm);
        }
    }
}

#[test]
fn the_adapter_cannot_be_turned_off_if_base_weights_train() {
    let llama = || Case::of("llama");
    for case in [llama(), llama().with_token_rows()] {
        let mut engine = case.engine(Mesh::ALONE, World::alone()).unwrap();
        let error = engine.program(Task::Evaluate(Arc::new(Pairwise)), BatchShape::new(16, 0));
        assert!(error.err().unwrap().to_string().contains("reference"));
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
    let op = "VocabParallelLogProbs";
    assert_eq!(
        head_ops(Arc::new(Pairwise)),
        [op, op, &format!("{op} backward")]
    );
}

#[test]
fn named_metrics_survive_a_checkpoint_and_reach_the_rows() {
    let mut learner = learner(adapter("llama_lora", 0.0), &[]);
    learner.objective = Arc::new(Pairwise);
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

    let margin = step.sums.means()["margin"];
    let train = json!(rows::take_train_row(
        &mut progress,
        Pairwise.metrics(),
        0.0,
        0
    ));
    assert_eq!(train["margin"], margin);
    assert_eq!(
        json!(rows::eval_row(1, 0.0, &step.sums))["eval_margin"],
        margin
    );
    serde_json::from_value::<crate::TrainRow>(train).unwrap();
}
