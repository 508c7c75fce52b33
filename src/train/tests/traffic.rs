//! What ranks send each other in a step: how many bytes, and how much bf16 rounds a gradient.

use std::collections::BTreeMap;

use candle_core::{DType, Device};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;
use crate::{
    plan::{Forecast, Request},
    train::Trainer,
};
use ft_graph::{
    Builder, Feeds, Mesh, Shape, Sharding,
    passes::{StepPosition, local_sum, reduce_gradients},
};
use ft_runtime::backend::{Native, Probe};

#[test]
fn the_bytes_that_ranks_send_in_a_step_are_those_of_the_plan() {
    for (nodes, devices, given) in [
        (2, 2, "bf16=true"),
        (1, 4, "bf16=false fsdp_parallelism=2 optim=muon"),
        (
            2,
            2,
            "bf16=true fsdp_parallelism=4 reshard_after_forward=false",
        ),
        (
            2,
            4,
            "bf16=true fsdp_parallelism=2 context_parallelism=2 tensor_parallelism=2 remat_policy=full",
        ),
    ] {
        let folder = TempDir::new().unwrap();
        let settings = |steps: usize| {
            let all = format!(
                "model_name_or_path={} output_dir={}/{steps} max_steps={steps} {given} backend=cpu \
                 dataset_name=builtin:synthetic max_length=32 per_device_train_batch_size=3 \
                 micro_batch_tokens=32 save_strategy=no save_result=false",
                fixture("llama").display(),
                folder.path().display()
            );
            Sources::new().overrides(all.split_whitespace())?.resolve()
        };
        let sent = |steps| {
            let rank = |world: World| {
                Trainer::on(settings(steps)?, world.clone())?.run()?;
                Ok(world.collective_bytes())
            };
            World::on_threads_of_nodes(nodes, devices, rank)
                .unwrap()
                .into_iter()
                .sum::<usize>()
        };
        let request = Request {
            nodes: Some(nodes),
            devices: Some(devices),
            read_data: true,
        };
        let plan = Forecast::new(&settings(1).unwrap(), request).unwrap();
        assert_eq!(plan.micro_batches_per_step, 3);
        let planned = plan.collective_bytes_per_step.total * nodes * devices;
        assert_eq!(sent(2) - sent(1), planned, "{given}");
    }
}

/// The root-mean-square error of a gradient that is summed in bf16 over this many nodes of one rank,
/// relative to the exact sum. The ranks' terms mostly agree, so a running sum would outgrow them.
fn rounding_error(nodes: usize) -> f64 {
    const ELEMENTS: usize = 4096;
    let mesh = Mesh {
        data: nodes,
        nodes,
        ..Mesh::ALONE
    };
    let whole = Shape::new(DType::F32, [ELEMENTS]);
    let sharding = Sharding {
        whole: whole.clone(),
        partition: None,
        mesh,
        over_data: true,
    };
    let term = |rank: usize| {
        let mut random = ChaCha8Rng::seed_from_u64(rank as u64);
        Vec::from_iter((0..ELEMENTS).map(|_| random.random_range(0.0..2_f32)))
    };

    let mut g = Builder::default();
    g.graph.mesh = mesh;
    let (sum, own) = (g.state("gradient", whole.clone()), g.feed("term", whole));
    let own = g.detach(own);
    g.update(sum, own);
    let gradients = BTreeMap::from([("gradient".to_owned(), sharding.clone())]);
    let graph = reduce_gradients(g.graph, &gradients, StepPosition::ONLY, DType::BF16).unwrap();
    let shards = World::on_threads(nodes, |world| {
        let feeds = Feeds::from([("term", Tensor::new(term(world.rank()), &Device::Cpu)?)]);
        let mut backend = Native::for_rank(&world)?;
        let (name, shape) = local_sum("gradient", &sharding).unwrap();
        backend.put_zeros(&name, &shape)?;
        backend.put_zeros("gradient", &sharding.local())?;
        let program = backend.compile(graph.clone())?;
        backend.run(program, &feeds, Probe::None)?;
        Ok(elements(&backend.get("gradient")?))
    });

    let terms = Vec::from_iter((0..nodes).map(term));
    let (mut error, mut size) = (0.0, 0.0);
    for (at, &found) in shards.unwrap().concat().iter().enumerate() {
        let exact: f64 = terms.iter().map(|term| f64::from(term[at])).sum();
        error += (f64::from(found) - exact).powi(2);
        size += exact.powi(2);
    }
    (error / size).sqrt()
}

#[test]
fn a_gradient_is_rounded_once_however_many_nodes_it_crosses() {
    let errors = [2, 8, 32].map(rounding_error);
    println!("{errors:?}");
    // Rounding to bf16's 8 bits of precision changes a number by at most this share of it.
    assert!((1e-4..2_f64.powi(-8)).contains(&errors[0]), "{errors:?}");
    assert!(errors.is_sorted_by(|a, b| a > b), "{errors:?}");
}
