//! Tests of single ops and of state on XLA's CPU plugin, which `PJRT_LIBRARY_PATH` names.

use std::fs;

use super::*;
use crate::backend::{Reference, generation_tests, harness};
use ft_graph::{
    Builder, CollectiveKind, Primitive, Reduce, Shape, Unary,
    ops::{AdamW, Attention, GatedDeltaRule, LinearCrossEntropy, PagedAttention},
    passes::{Variable, differentiate, recompute},
};

fn alone(options: &PjrtOptions) -> Pjrt {
    Pjrt::new(options, Mesh::ALONE, 8 << 30, &mut World::alone()).unwrap()
}

/// `FT_TEST_TRIALS` raises the number of seeds.
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn every_op_matches_the_reference() {
    let trials = std::env::var("FT_TEST_TRIALS").map_or(2, |count| count.parse().unwrap());
    let mut backend = alone(&PjrtOptions::default());
    // These limits are small enough that a trial takes several attention blocks and several chunks of
    // logits.
    (backend.target.attention_block, backend.target.most_logits) = (16, 2000);
    for case in harness::cases() {
        for seed in 0..trials {
            let dtype = [DType::F32, DType::BF16][seed as usize % 2];
            if let Err(error) = case.check(&mut backend, dtype, seed) {
                panic!("{error:#}");
            }
        }
    }
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn generation_matches_the_reference() {
    generation_tests::check_generation(&mut alone(&PjrtOptions::default())).unwrap();
}

/// The temporary memory that XLA needs for an op and its backward pass.
fn temporary_bytes(op: impl Into<ft_graph::Op>, shapes: &[Shape]) -> usize {
    figures(gradients_of(op, shapes)).temporary_bytes
}

fn gradients_of(op: impl Into<ft_graph::Op>, shapes: &[Shape]) -> Builder {
    let mut g = Builder::default();
    let feed = |(at, shape): (usize, &Shape)| g.feed(&at.to_string(), shape.clone());
    let inputs = Vec::from_iter(shapes.iter().enumerate().map(feed));
    let output = g.apply(op, &inputs);
    let real = inputs.iter().filter(|&&input| g.dtype(input).is_float());
    let variables = Vec::from_iter(real.map(|&value| Variable { value, total: None }));
    let seed = g.feed("seed", g.shape(output).clone());
    g.graph.outputs = differentiate(&mut g, output, seed, &variables).unwrap();
    g
}

fn figures(g: Builder) -> CompilerStats {
    let prepared = alone(&PjrtOptions::default()).prepare(g.finish().unwrap());
    prepared.unwrap().executable.executable.stats().unwrap()
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn attention_takes_memory_linear_in_the_length() {
    let op = Attention {
        head_dim: 64,
        scale: 0.125,
        soft_cap: Some(50.0),
        window: None,
    };
    let [half, whole] = [4096, 8192].map(|tokens| {
        let [q, kv] = [8, 2].map(|heads| Shape::new(DType::F32, [tokens, heads * 64]));
        temporary_bytes(
            op,
            &[q, kv.clone(), kv, Shape::new(DType::U32, [tokens, 3])],
        )
    });
    // The full f32 score matrix of just one of the eight heads would be twice this limit.
    assert!(whole < 8192 * 8192 * 2, "{whole}");
    assert!(whole < half * 21 / 10, "{half}, then {whole}");
}

/// One layer has no stack, and several share a loop.
#[test]
#[ignore = "needs XLA's CPU plugin"]
fn a_step_of_generation_copies_neither_a_cache_nor_its_listed_rows() {
    let op = PagedAttention(Attention {
        head_dim: 64,
        scale: 0.125,
        soft_cap: None,
        window: Some(512),
    });
    let (tokens, keys) = (256, 1 << 16);
    let cache = Shape::new(DType::F32, [keys + 1, 128]);
    for layers in [1, 3] {
        let mut g = Builder::default();
        let mut x = g.feed("x", Shape::new(DType::F32, [tokens, 128]));
        let slots = g.feed("slots", Shape::new(DType::U32, [tokens]));
        let spans = g.feed("spans", Shape::new(DType::U32, [tokens, 3]));
        let key_rows = g.feed("key_rows", Shape::new(DType::U32, [keys]));
        for layer in 0..layers {
            x = g.block(layer, |g| {
                let [k, v] = ["keys", "values"].map(|kind| {
                    let old = g.state(&format!("layers.{layer}.{kind}"), cache.clone());
                    let new = g.primitive(Primitive::Scatter, &[old, slots, x]);
                    g.update(old, new);
                    new
                });
                g.apply(op, &[x, k, v, spans, key_rows])
            });
        }
        g.graph.outputs = vec![x];
        let bytes = figures(g).temporary_bytes;
        assert!(bytes < cache.bytes() / 8, "{bytes} with {layers} layers");
    }
}

/// How many ops of this name a graph's StableHLO has.
fn count_ops(graph: &Graph, name: &str) -> usize {
    let module = hlo::HloModule::new(graph, hlo::XlaTarget::of("cpu")).unwrap();
    module
        .text
        .matches(&format!("\"stablehlo.{name}\""))
        .count()
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn the_delta_rule_is_one_program_in_linear_memory_at_any_length() {
    let op = GatedDeltaRule {
        key_dim: 128,
        value_dim: 128,
    };
    let [half, whole] = [4096, 8192].map(|tokens| {
        let [qkv, gate] = [4 * 128, 2].map(|width| Shape::new(DType::F32, [tokens, width]));
        let (parameter, spans) = (
            Shape::new(DType::F32, [2]),
            Shape::new(DType::U32, [tokens, 3]),
        );
        let g = gradients_of(
            op,
            &[qkv, gate.clone(), gate, parameter.clone(), parameter, spans],
        );
        (
            count_ops(&g.graph, "dot_general"),
            figures(g).temporary_bytes,
        )
    });
    assert_eq!(half.0, whole.0);
    // A state for each token would take 32 times this limit.
    assert!(
        whole.1 < 8192 * 2 * 128 * 128 * 4 / 32 && whole.1 < half.1 * 21 / 10,
        "{half:?}, then {whole:?}"
    );
}

/// A training step of layers in a period of three. Each has a weight, every third has another op, and all
/// read a value of the first layer's. Returns the graph and its state.
fn periodic_layers(layers: usize) -> (Graph, Vec<(String, Tensor)>) {
    let (mut g, mut state, shape) = (Builder::default(), Vec::new(), Shape::new(DType::F32, [4]));
    let mut declare = |g: &mut Builder, name: String| {
        let elements = [0.3, -0.7, 1.1, 0.9].map(|x: f32| x + (state.len() as f32).sin() / 4.0);
        state.push((
            name.clone(),
            Tensor::new(&elements, &candle_core::Device::Cpu).unwrap(),
        ));
        g.state(&name, shape.clone())
    };
    let (mut x, mut shared, mut variables) = (declare(&mut g, "input".into()), None, Vec::new());
    for layer in 0..layers {
        let [value, sum] =
            ["weight", "gradient"].map(|name| declare(&mut g, format!("layers.{layer}.{name}")));
        variables.push(Variable {
            value,
            total: Some(sum),
        });
        x = g.block(layer, |g| {
            let y = g.mul(x, value);
            let y = g.unary(
                if layer % 3 == 2 {
                    Unary::Erf
                } else {
                    Unary::Tanh
                },
                y,
            );
            let y = g.mul(y, *shared.get_or_insert(y));
            g.add(x, y)
        });
    }
    let seed = g.fill(shape, 1.0);
    let gradients = differentiate(&mut g, x, seed, &variables).unwrap();
    (variables.iter().zip(gradients))
        .for_each(|(variable, new)| g.update(variable.total.unwrap(), new));
    g.graph.outputs = vec![x];
    (g.finish().unwrap(), state)
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn a_pattern_of_unlike_layers_is_one_loop_body() {
    let [few, many] = [13, 31].map(|layers| count_ops(&periodic_layers(layers).0, "multiply"));
    assert_eq!(few, many);
    for (layers, is_recomputed) in [(13, false), (15, true), (17, false)] {
        let (graph, state) = periodic_layers(layers);
        let graph = recompute(graph, |_| !is_recomputed).unwrap();
        let results = |backend: &mut dyn Backend| {
            (state.iter()).for_each(|(name, tensor)| backend.put(name, tensor.clone()).unwrap());
            let program = backend.compile(graph.clone()).unwrap();
            let mut all = backend.run(program, &Feeds::new(), Probe::None).unwrap();
            all.extend(state.iter().map(|(name, _)| backend.get(name).unwrap()));
            Tensor::cat(&all, 0).unwrap().to_vec1::<f32>().unwrap()
        };
        let expected = results(&mut Reference::new(candle_core::Device::Cpu));
        for (found, expected) in results(&mut alone(&PjrtOptions::default()))
            .into_iter()
            .zip(expected)
        {
            assert!(
                (found - expected).abs() < 1e-4 * expected.abs().max(1.0),
                "{found} and {expected}"
            );
        }
    }
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn the_logits_never_exist_whole() {
    let (op, rows, vocabulary) = (
        LinearCrossEntropy {
            soft_cap: None,
            smoothing: 0.0,
        },
        8192,
        1 << 18,
    );
    let [hidden, weight] = [rows, vocabulary].map(|rows| Shape::new(DType::F32, [rows, 64]));
    let bytes = temporary_bytes(op, &[hidden, weight, Shape::new(DType::U32, [rows])]);
    assert!(bytes < rows * vocabulary * 4 / 10, "{bytes}");
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn a_head_matches_the_reference_by_rows_and_by_vocabulary() {
    let mut backend = alone(&PjrtOptions::default());
    backend.target.most_logits = 2000;
    let names = [
        "linear cross-entropy",
        "vocab-parallel head",
        "linear divergence",
    ];
    let heads = Vec::from_iter(
        harness::cases()
            .iter()
            .filter(|case| names.contains(&case.name)),
    );
    assert_eq!(heads.len(), names.len());
    for case in heads {
        for (seed, rows_per_gradient) in (2..8).zip([1, 1, 64, 64, 64, 64]) {
            backend.target.rows_per_gradient = rows_per_gradient;
            let dtype = [DType::F32, DType::BF16][seed as usize % 2];
            case.check(&mut backend, dtype, seed).unwrap();
        }
    }
}

/// Gemma 2's head, whose vocabulary is no multiple of a chunk.
#[test]
fn a_large_heads_gradient_is_never_added_to_whole() {
    let op = LinearCrossEntropy {
        soft_cap: None,
        smoothing: 0.0,
    };
    let [hidden, weight] = [4480, 257_216].map(|rows| Shape::new(DType::F32, [rows, 2304]));
    let g = gradients_of(op, &[hidden, weight, Shape::new(DType::U32, [4480])]);
    let text = stablehlo(&g.graph, "tpu").unwrap();
    let whole = |op: &str| {
        let lines = text.lines().filter(|line| line.contains(op));
        (lines.filter(|line| line.ends_with("(tensor<257216x2304xf32>)"))).count()
    };
    assert_eq!((whole(".add\""), whole(".dynamic_update_slice\"")), (0, 2));
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn each_rank_is_a_partition_with_its_own_arguments() {
    use CollectiveKind::*;
    let mesh = Mesh {
        data: 2,
        tensor: 2,
        ..Mesh::ALONE
    };
    let found = World::on_threads(4, |mut world| {
        let mut backend = open(&PjrtOptions::default(), mesh, 8 << 30, &mut world)?;
        let mut g = Builder::default();
        g.graph.mesh = mesh;
        let tens = g.feed("tens", Shape::scalar());
        let [units, rank] = [Primitive::Iota(2), Primitive::Rank].map(|op| g.primitive(op, &[]));
        let [units, rank] = [units, rank].map(|x| g.to_f32(x));
        let x = g.add(units, tens);
        let kinds = [AllGather, AllReduce(Reduce::Sum), ReduceScatter, AllToAll];
        let mut all = kinds
            .map(|kind| g.collective(kind, mesh.data_group(), x))
            .to_vec();
        all.push(g.reshape(rank, &[1]));
        g.graph.outputs = vec![g.concat(&all, 0)];
        let program = backend.compile(g.finish()?)?;
        let tens = Tensor::new(10.0 * world.rank() as f32, &candle_core::Device::Cpu)?;
        let outputs = backend.run(program, &Feeds::from([("tens", tens)]), Probe::None)?;
        Ok(outputs[0].to_vec1::<f32>()?)
    });
    let [first, _, _, last] = &found.unwrap()[..] else {
        panic!("there are four ranks")
    };
    assert_eq!(first, &[0., 1., 20., 21., 20., 22., 20., 0., 20., 0.]);
    assert_eq!(last, &[10., 11., 30., 31., 40., 42., 42., 11., 31., 3.]);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn an_update_copies_no_state() {
    let (mut g, shape) = (Builder::default(), Shape::new(DType::F32, [512, 512]));
    let [clip, schedule] = [("clip", &[][..]), ("schedule", &[3])]
        .map(|(name, dims)| g.feed(name, Shape::new(DType::F32, dims)));
    let op = AdamW {
        beta1: 0.9,
        beta2: 0.99,
        epsilon: 1e-8,
        weight_decay: 0.1,
    };
    for layer in 0..3 {
        let state = ["weight", "gradient", "mean", "variance"]
            .map(|name| g.state(&format!("layers.{layer}.{name}"), shape.clone()));
        let updated = g.apply_all(op, &[&state[..], &[clip, schedule]].concat());
        state
            .into_iter()
            .zip(updated)
            .for_each(|(old, new)| g.update(old, new));
    }
    let figures = figures(g);
    assert!(
        figures.temporary_bytes + figures.result_bytes < shape.bytes(),
        "{figures:?}"
    );
}

/// A program that adds the first listed layer's scalar to that of every listed layer.
fn adding(layers: &[usize]) -> Graph {
    let mut g = Builder::default();
    let states = Vec::from_iter(
        layers
            .iter()
            .map(|layer| g.state(&format!("layers.{layer}.x"), Shape::scalar())),
    );
    for &state in &states {
        let sum = g.add(state, states[0]);
        g.update(state, sum);
    }
    g.finish().unwrap()
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn state_is_right_however_programs_stack_it() {
    let mut backend = alone(&PjrtOptions::default());
    let put = |backend: &mut Pjrt, layer: usize, number: f32| {
        let tensor = Tensor::new(number, &candle_core::Device::Cpu).unwrap();
        backend.put(&format!("layers.{layer}.x"), tensor).unwrap();
    };
    let after = |backend: &mut Pjrt, layers: &[usize]| {
        let program = backend.compile(adding(layers)).unwrap();
        backend.run(program, &Feeds::new(), Probe::None).unwrap();
        [0, 1, 2].map(|layer| {
            backend
                .get(&format!("layers.{layer}.x"))
                .unwrap()
                .to_scalar::<f32>()
                .unwrap()
        })
    };
    (0..3).for_each(|layer| put(&mut backend, layer, 10_f32.powi(layer as i32)));
    assert_eq!(after(&mut backend, &[0, 1, 2]), [2.0, 11.0, 101.0]);
    assert_eq!(after(&mut backend, &[0, 1, 2]), [4.0, 13.0, 103.0]);
    assert_eq!(after(&mut backend, &[2, 1]), [4.0, 116.0, 206.0]);
    put(&mut backend, 2, 0.0);
    assert_eq!(after(&mut backend, &[0, 1, 2]), [8.0, 120.0, 4.0]);
    assert_eq!(after(&mut backend, &[0]), [16.0, 120.0, 4.0]);

    let program = backend.compile(adding(&[0, 7])).unwrap();
    let error = backend
        .run(program, &Feeds::new(), Probe::None)
        .unwrap_err();
    assert_eq!(error.to_string(), "the program needs layers.7.x");
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn a_cached_program_is_loaded_and_a_damaged_one_is_compiled_again() {
    let cache = tempfile::tempdir().unwrap();
    let options = PjrtOptions {
        cache: Some(cache.path().into()),
        ..PjrtOptions::default()
    };
    let compile = || {
        alone(&options).compile(adding(&[0, 1])).unwrap();
        let files = Vec::from_iter(fs::read_dir(&cache).unwrap().map(Result::unwrap));
        assert_eq!(files.len(), 1);
        (
            files[0].path(),
            files[0].metadata().unwrap().modified().unwrap(),
        )
    };
    let (file, written) = compile();
    assert_eq!(compile().1, written);
    let mut damaged = fs::read(&file).unwrap();
    *damaged.last_mut().unwrap() ^= 1;
    fs::write(&file, &damaged).unwrap();
    compile();
    assert_ne!(fs::read(&file).unwrap(), damaged);
}

#[test]
#[ignore = "needs XLA's CPU plugin"]
fn a_rank_that_fails_ends_the_others_wait_for_a_collective() {
    let mesh = Mesh {
        data: 2,
        ..Mesh::ALONE
    };
    let ended = World::on_threads(2, |mut world| {
        let mut backend = open(&PjrtOptions::default(), mesh, 8 << 30, &mut world)?;
        anyhow::ensure!(world.rank() == 0, "out of luck");
        let mut g = Builder::default();
        let one = g.fill(Shape::scalar(), 1.0);
        (g.graph.mesh, g.graph.outputs) = (mesh, vec![g.all_reduce(mesh.data_group(), one)]);
        let program = backend.compile(g.finish()?)?;
        backend.run(program, &Feeds::new(), Probe::None)
    });
    assert!(ended.unwrap_err().to_string().contains("out of luck"));
}
