//! Tests when attention goes to cuDNN, whose graphs the emulator evaluates.

use candle_core::{DType, Device, Tensor};

use super::gpu;
use crate::backend::{
    Backend, Probe, Reference,
    gpu::{SelfTestReport, self_test},
    harness::{RAGGED_ATTENTION, RAGGED_TRIALS},
};
use ft_graph::Feeds;

#[test]
#[ignore = "needs g++"]
fn cudnns_graphs_are_attention_and_its_backward_pass() {
    for capability in [90, 100] {
        let calls = (0..RAGGED_TRIALS).map(|seed| {
            let mut gpu = gpu(capability);
            RAGGED_ATTENTION.check(&mut gpu, DType::BF16, seed).unwrap();
            gpu.driver.cudnn_calls
        });
        // Heads of 72 have only the forward pass.
        assert_eq!(Vec::from_iter(calls), [2, 2, 2, 2, 2, 1]);
    }
}

#[test]
#[ignore = "needs g++"]
fn fts_kernels_run_what_cudnn_refuses_or_lacks() {
    let mut hopper = gpu(90);
    hopper.driver.cudnn_accepts = |call| call.graph.engine.is_some();
    RAGGED_ATTENTION.check(&mut hopper, DType::BF16, 2).unwrap();
    RAGGED_ATTENTION.check(&mut hopper, DType::F32, 2).unwrap();
    let mut ampere = gpu(80);
    RAGGED_ATTENTION.check(&mut ampere, DType::BF16, 2).unwrap();
    assert_eq!([hopper, ampere].map(|it| it.driver.cudnn_calls), [1, 0]);
}

#[test]
#[ignore = "needs g++"]
fn a_wrong_cudnn_fails_the_self_test_and_is_not_used() {
    let mut gpu = gpu(90);
    gpu.driver.sabotaged = Some("cuDNN");
    let expected = SelfTestReport {
        cudnn_failed: true,
        ..SelfTestReport::default()
    };
    assert_eq!(self_test(&mut gpu, [].into_iter()).unwrap(), expected);
    RAGGED_ATTENTION.check(&mut gpu, DType::BF16, 2).unwrap();
}

#[test]
#[ignore = "needs g++"]
fn one_program_follows_each_runs_mask() {
    let (graph, state) = RAGGED_ATTENTION.trial(DType::BF16, 4).unwrap();
    let rows = graph.shape(graph.feeds[0].value).dims[0] as u32;
    // Two causal sequences, of which the first may start with a bidirectional prefix.
    let spans = |cut: u32, prefix: u32| {
        let span = |own| [if own < cut { 0 } else { cut }, own, prefix.max(own + 1)];
        let spans = Vec::from_iter((0..rows).flat_map(span));
        let spans = Tensor::from_vec(spans, (rows as usize, 3), &Device::Cpu).unwrap();
        Feeds::from([("spans", spans)])
    };
    let (mut gpu, mut reference) = (gpu(90), Reference::new(Device::Cpu));
    let [on_gpu, on_reference] = [&mut gpu as &mut dyn Backend, &mut reference].map(|backend| {
        for (name, tensor) in &state {
            backend.put(name, tensor.copy().unwrap()).unwrap();
        }
        backend.compile(graph.clone()).unwrap()
    });
    // Each form runs twice or more, since its second run is the first from CUDA graphs.
    for (cut, prefix, calls) in [
        (200, 0, 2),
        (200, 2, 0),
        (100, 0, 2),
        (100, 50, 0),
        (7, 0, 2),
    ] {
        gpu.driver.cudnn_calls = 0;
        let found = gpu.run(on_gpu, &spans(cut, prefix), Probe::None).unwrap();
        let expected = reference
            .run(on_reference, &spans(cut, prefix), Probe::None)
            .unwrap();
        assert_eq!(gpu.driver.cudnn_calls, calls);
        for (found, expected) in found.iter().zip(&expected) {
            let [found, expected] = [found, expected].map(|it| it.to_dtype(DType::F32).unwrap());
            let largest = |x: Tensor| {
                x.abs()
                    .unwrap()
                    .max_all()
                    .unwrap()
                    .to_scalar::<f32>()
                    .unwrap()
            };
            assert!(largest((found - &expected).unwrap()) < 0.02 * largest(expected));
        }
    }
}
