//! Tests of the generation ops' definitions and sharding rules. The harness ties each kernel to them.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;

use super::{
    Backend, Native, Probe, Reference,
    harness::{self, Case},
};
use crate::comm::World;
use ft_graph::{
    Builder, Feeds, Graph, Mesh, Op, Partition, Shape, Sharding,
    ops::{Attention, PagedAttention, Sample},
    passes::shard,
    random,
};

const CPU: &Device = &Device::Cpu;

/// A graph of one op, whose inputs are the state `0`, `1` and so on.
fn graph_of(op: impl Into<Op>, inputs: &[Tensor]) -> Graph {
    let mut g = Builder::default();
    let state = |(at, input): (usize, &Tensor)| g.state(&at.to_string(), Shape::of(input));
    let inputs = Vec::from_iter(inputs.iter().enumerate().map(state));
    g.graph.outputs = g.apply_all(op, &inputs);
    g.graph
}

fn run(backend: &mut dyn Backend, graph: Graph, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    for (at, input) in inputs.iter().enumerate() {
        backend.put(&at.to_string(), input.clone())?;
    }
    let program = backend.compile(graph)?;
    backend.run(program, &Feeds::new(), Probe::None)
}

/// The inputs for `rows` draws from the same logits, in which the tokens `seen` have a penalty.
fn draws(
    rows: usize,
    logits: &[f32],
    settings: [f32; 4],
    (seen, penalty): (&[usize], f32),
) -> Result<Vec<Tensor>> {
    let entries = (0..rows).flat_map(|row| seen.iter().map(move |it| row * logits.len() + it));
    let entries = entries.map(|entry| entry as u32).chain([Sample::NONE]);
    let repeated = |row: &[f32], rows| Tensor::from_vec(row.repeat(rows), (rows, row.len()), CPU);
    Ok(vec![
        repeated(logits, rows)?,
        repeated(&settings, rows)?,
        Tensor::from_iter((0..rows as u64).map(|row| random::key(&[7, row])), CPU)?,
        Tensor::from_vec(vec![Sample::NONE; rows], rows, CPU)?,
        Tensor::from_iter(entries, CPU)?,
        repeated(&[penalty, 0.0], rows * seen.len() + 1)?,
    ])
}

fn sample(backend: &mut dyn Backend, vocabulary: usize, inputs: &[Tensor]) -> Result<Vec<Tensor>> {
    run(backend, graph_of(Sample { vocabulary }, inputs), inputs)
}

/// The backend that runs the op's definition, and the one with the CPU's kernel.
fn backends() -> Result<[Box<dyn Backend>; 2]> {
    Ok([
        Box::new(Reference::new(Device::Cpu)),
        Box::new(Native::new()?),
    ])
}

#[derive(Deserialize)]
struct Fixture {
    logits: Vec<f32>,
    seen: Vec<usize>,
    log_probs: Vec<f32>,
    cases: Vec<Distribution>,
}

#[derive(Debug, Deserialize)]
struct Distribution {
    settings: [f32; 4],
    penalty: f32,
    probabilities: Vec<f64>,
    entropy: f32,
}

#[test]
fn tokens_are_drawn_from_the_distributions_of_transformers() -> Result<()> {
    const ROWS: usize = 3000;
    let fixture = include_str!("../../../../tests/fixtures/sampling.json");
    let fixture: Fixture = serde_json::from_str(fixture)?;
    let (vocabulary, mut backends) = (fixture.logits.len(), backends()?);
    for case in &fixture.cases {
        let penalties = (&fixture.seen[..], case.penalty);
        let inputs = draws(ROWS, &fixture.logits, case.settings, penalties)?;
        for backend in &mut backends {
            let outputs = sample(&mut **backend, vocabulary, &inputs)?;
            assert!((outputs[3].to_vec1::<f32>()?[0] - case.entropy).abs() < 1e-5);
            let mut counts = vec![0.0; vocabulary];
            let logprobs = outputs[1].to_vec1::<f32>()?;
            for (token, logprob) in outputs[0].to_vec1::<u32>()?.into_iter().zip(logprobs) {
                counts[token as usize] += 1.0;
                assert!((logprob - fixture.log_probs[token as usize]).abs() < 1e-5);
            }
            for (&count, p) in counts.iter().zip(&case.probabilities) {
                let mean = ROWS as f64 * p;
                // The bound is four standard deviations, and so is zero for a token that was dropped.
                let is_likely = (count - mean).abs() <= 4.0 * (mean * (1.0 - p)).sqrt();
                let is_drawn = count > 0.0 || mean < 10.0;
                assert!(is_likely && is_drawn, "{counts:?} for {case:?}");
            }
        }
    }
    Ok(())
}

#[test]
fn sampling_handles_ties_and_nan() -> Result<()> {
    (backends()?.iter_mut()).try_for_each(|backend| check_sampling(&mut **backend))
}

/// Checks what random logits seldom reach.
fn check_sampling(backend: &mut dyn Backend) -> Result<()> {
    ties_stay_together_and_neighbouring_numbers_do_not(backend)?;
    a_nan_gives_a_valid_token_and_no_finite_log_probability(backend)
}

/// The same, and the harness's cases on more seeds than a slow backend's other kernels get.
pub fn check_generation(backend: &mut dyn Backend) -> Result<()> {
    let is_wanted = |case: &&Case| ["sampling", "paged attention"].contains(&case.name);
    for case in harness::cases().iter().filter(is_wanted) {
        for seed in 2..10 {
            case.check(backend, [DType::F32, DType::BF16][seed as usize / 6], seed)?;
        }
    }
    check_sampling(backend)
}

fn ties_stay_together_and_neighbouring_numbers_do_not(backend: &mut dyn Backend) -> Result<()> {
    let logits = [
        -3.0,
        0.0,
        (-3_f32).next_down(),
        -3.0,
        0.0,
        f32::NEG_INFINITY,
        9.0,
    ];
    let kept = [
        ([0.0, 0.0, 1.0, 0.0], &[1][..]),
        ([9.0, 1.0, 1.0, 0.0], &[1, 4]),
        ([9.0, 0.0, 0.0, 0.0], &[1, 4]),
        ([9.0, 0.0, 1.0, 1.0], &[1, 4]),
        ([9.0, 3.0, 1.0, 0.0], &[0, 1, 3, 4]),
        ([9.0, 0.0, 0.5, 0.0], &[0, 1, 3, 4]),
        ([9.0, 6.0, 1.0, 0.0], &[0, 1, 2, 3, 4]),
    ];
    for (settings, expected) in kept {
        let outputs = sample(backend, 6, &draws(200, &logits, settings, (&[], 1.0))?)?;
        let mut tokens = outputs[0].to_vec1::<u32>()?;
        tokens.sort_unstable();
        tokens.dedup();
        assert_eq!(tokens, expected, "{settings:?}");
    }
    Ok(())
}

fn a_nan_gives_a_valid_token_and_no_finite_log_probability(
    backend: &mut dyn Backend,
) -> Result<()> {
    for logits in [[f32::NAN, 1.0, 2.0], [1.0, 2.0, f32::NAN], [f32::NAN; 3]] {
        for settings in [[0.0, 0.0, 1.0, 0.0], [1.0, 1.0, 0.9, 0.1]] {
            let outputs = sample(backend, 2, &draws(1, &logits, settings, (&[], 1.0))?)?;
            assert!(outputs[0].to_vec1::<u32>()?[0] < 2);
            assert!(!outputs[1].to_vec1::<f32>()?[0].is_finite());
            assert!(!outputs[2].to_vec1::<f32>()?[0].is_finite());
            assert!(!outputs[3].to_vec1::<f32>()?[0].is_finite());
        }
    }
    Ok(())
}

#[test]
fn tensor_parallel_ranks_attend_to_their_caches_without_a_copy() -> Result<()> {
    const ROWS: usize = 500;
    let op = PagedAttention(Attention {
        head_dim: 4,
        scale: 0.5,
        soft_cap: None,
        window: None,
    });
    let mut random = ChaCha8Rng::seed_from_u64(0);
    // A rank has whole groups, shares a KV head, picks one from a replicated cache, or straddles groups.
    let layouts = [[8, 4, 2, 2], [8, 2, 4, 2], [9, 3, 3, 1]];
    let straddling = [[6, 3, 2, 1], [6, 2, 3, 1], [12, 6, 4, 2]];
    for [heads, kv_heads, tensor, kv_parts] in layouts.into_iter().chain(straddling) {
        let mut matrix = |rows: usize, heads: usize| {
            let numbers = (0..rows * heads * 4).map(|_| random.random_range(-1.0..1.0_f32));
            Tensor::from_iter(numbers, CPU)?.reshape((rows, heads * 4))
        };
        let inputs = [
            matrix(3, heads)?,
            matrix(ROWS, kv_heads)?,
            matrix(ROWS, kv_heads)?,
            Tensor::new(&[[0_u32, 2, 3], [3, 5, 6], [3, 6, 7]], CPU)?,
            Tensor::new(&[40_u32, 41, 7, 499, 8, 9, 300, 0], CPU)?,
        ];
        let whole = graph_of(op, &inputs);
        let expected = run(&mut Reference::new(Device::Cpu), whole.clone(), &inputs)?;

        let mesh = Mesh {
            tensor,
            ..Mesh::ALONE
        };
        let partition = |at: usize| {
            let count = [tensor, kv_parts, kv_parts, 1, 1][at];
            (count > 1).then(|| Partition::new(1, inputs[at].dims()[1], count))
        };
        let graph = shard(whole, mesh, false, |name| partition(name.parse().unwrap()))?;
        let mut outputs = graph.nodes.iter().flat_map(|node| &node.outputs);
        assert!(outputs.all(|&it| graph.shape(it).elements() < ROWS));
        World::on_threads(tensor, |world| {
            let shards = Vec::from_iter(inputs.iter().enumerate().map(|(at, input)| {
                let sharding = Sharding {
                    whole: Shape::of(input),
                    partition: partition(at),
                    mesh,
                    over_data: false,
                };
                sharding.cut(world.rank(), input).unwrap()
            }));
            let mut backend = Reference::new(Device::Cpu).in_world(world);
            let found = run(&mut backend, graph.clone(), &shards).unwrap();
            let error = (&found[0] - &expected[0]).and_then(|it| it.abs()?.max_all());
            let error: f32 = error.and_then(|it| it.to_scalar()).unwrap();
            assert!(error < 1e-6, "{error} with {heads} heads on {tensor} ranks");
            Ok(())
        })?;
    }
    Ok(())
}
