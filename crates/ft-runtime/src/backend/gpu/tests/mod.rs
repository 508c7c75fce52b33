//! Tests the GPU backend and its kernels' source on an emulated GPU.

mod cudnn;

use std::collections::{BTreeSet, HashSet};

use candle_core::{DType, Device, Tensor};

use super::{executable::GpuExecutable, *};
use crate::{
    backend::{Backend, NonFinite, Probe, Reference, generation_tests, harness},
    kernels::cuda::{Driver, KernelModule, Step, emulator::Emulator},
};
use ft_graph::{Builder, Dot, Feeds, Graph, Shape, Unary, ops::AdamW, passes::fuse};

const ADAMW: AdamW = AdamW {
    beta1: 0.9,
    beta2: 0.9,
    epsilon: 1e-8,
    weight_decay: 0.1,
};

fn gpu(capability: u32) -> Gpu<Emulator> {
    Gpu::new(Emulator::new(capability), 0)
}

/// In how many forms a program is bound.
fn forms_of(gpu: &Gpu<Emulator>, program: usize) -> usize {
    gpu.bound.keys().filter(|it| it.program == program).count()
}

/// `FT_TEST_TRIALS` raises the number of seeds.
fn check(capability: u32, dtype: DType, is_wanted: fn(&str) -> bool) {
    let trials =
        std::env::var("FT_TEST_TRIALS").map_or(4, |count| count.parse::<u64>().unwrap() / 10);
    let mut gpu = gpu(capability);
    for case in harness::accelerator_cases(&gpu).filter(|case| is_wanted(case.name)) {
        for seed in 0..trials {
            case.check(&mut gpu, dtype, seed)
                .unwrap_or_else(|error| panic!("{error:#}"));
        }
    }
    assert_eq!(gpu.reported, BTreeSet::new(), "these ops had no kernel");
}

#[test]
#[ignore = "needs g++"]
fn f32_kernels_match_the_reference() {
    check(90, DType::F32, |_| true);
}

#[test]
#[ignore = "needs g++"]
fn bf16_kernels_match_the_reference() {
    check(90, DType::BF16, |_| true);
}

#[test]
#[ignore = "needs g++"]
fn generation_matches_the_reference() {
    generation_tests::check_generation(&mut gpu(90)).unwrap();
}

/// These generations use mma instead of wgmma, and keep one tile in flight where two do not fit.
#[test]
#[ignore = "needs g++"]
fn attention_matches_the_reference_on_other_generations() {
    [80, 100]
        .into_iter()
        .for_each(|capability| check(capability, DType::BF16, |name| name == "tiled attention"));
    check(100, DType::BF16, |name| name.starts_with("context"));
    check(80, DType::BF16, |name| name == "paged prefill");
    // With the least shared memory, heads of 256 are wide too.
    check(89, DType::BF16, |name| name == "wide attention");
}

#[test]
fn the_self_test_launches_every_kernel_in_every_form() {
    let (gpu, mut launched) = (gpu(90), HashSet::new());
    for (case, dtype) in
        harness::accelerator_cases(&gpu).flat_map(|case| [(case, DType::F32), (case, DType::BF16)])
    {
        for seed in 0..self_test::TRIALS {
            let executable = GpuExecutable::new(case.trial(dtype, seed).unwrap().0).unwrap();
            for step in gpu
                .dry_run(&executable)
                .groups
                .into_iter()
                .flat_map(|group| group.steps)
            {
                if let Step::Launch(launch) = step {
                    launched.insert((launch.module, launch.kernel));
                }
            }
        }
    }
    let definition = regex::Regex::new(r"(?m)^KERNEL\((\w+)").unwrap();
    for module in KernelModule::all(gpu.driver.chip()) {
        let (_, source) = KernelModule::files()
            .find(|(name, _)| module.text().contains(&format!("\"{name}\"")))
            .unwrap();
        for kernel in definition.captures_iter(source) {
            // This one is launched only for a run's masks, and the tests of cuDNN need it.
            if module == KernelModule::Ragged {
                continue;
            }
            // On this chip, the tiled kernels run the backward pass of these heads.
            let is_unused = matches!(
                module,
                KernelModule::AttentionRows {
                    aligned_bf16: true,
                    ..
                }
            ) && kernel[1].starts_with("attn_bwd");
            assert!(
                is_unused || launched.contains(&(module, &kernel[1])),
                "{} of {module:?}",
                &kernel[1]
            );
        }
    }
}

#[test]
#[ignore = "needs g++"]
fn a_kernel_that_disagrees_is_replaced_by_the_reference() {
    let mut gpu = gpu(90);
    gpu.driver.sabotaged = Some("dropout");
    let dropout = harness::cases()
        .iter()
        .find(|case| case.name == "dropout")
        .unwrap();
    assert!(dropout.check(&mut gpu, DType::F32, 0).is_err());
    let simple = || {
        harness::cases()
            .iter()
            .copied()
            .filter(|case| !case.name.contains("attention"))
    };
    let report = self_test(&mut gpu, simple()).unwrap();
    assert_eq!(
        report,
        SelfTestReport {
            failed_ops: ["Dropout".into()].into(),
            ..SelfTestReport::default()
        }
    );
    dropout.check(&mut gpu, DType::F32, 9).unwrap();
    assert_eq!(gpu.reported, report.failed_ops);

    // Every op's weights are cast by the copy kernel, so disabling single ops cannot help.
    gpu.driver.sabotaged = Some("copy");
    assert!(self_test(&mut gpu, simple()).unwrap().is_unusable);
}

/// A program that updates this weight from the state `gradient`, `mean` and `variance`.
fn adamw(weight: &str, shape: &Shape) -> Builder {
    let mut g = Builder::default();
    let names = [weight, "gradient", "mean", "variance"];
    let mut inputs = Vec::from(names.map(|name| g.state(name, shape.clone())));
    inputs.extend([
        g.fill(Shape::scalar(), 1.0),
        g.fill(Shape::new(DType::F32, [3]), 0.5),
    ]);
    let updated = g.apply_all(ADAMW, &inputs);
    (inputs.into_iter().zip(updated)).for_each(|(old, new)| g.update(old, new));
    g
}

/// A program that reads two f32 weights as one stack in `dtype`, and a program that updates the
/// first.
fn stacked_weights_and_their_update(dtype: DType) -> [Graph; 2] {
    let matrix = |g: &mut Builder, name: &str| g.state(name, Shape::new(DType::F32, [8, 8]));
    let mut g = Builder::default();
    let x = g.feed("x", Shape::new(dtype, [3, 8]));
    for name in ["first", "second"] {
        let weight = matrix(&mut g, name);
        let y = g.dot(
            Dot {
                transposed: [false, true],
                precision: dtype,
                dtype,
            },
            x,
            weight,
        );
        g.graph.outputs.push(y);
    }
    let update = adamw("first", &Shape::new(DType::F32, [8, 8]));
    [fuse(g.graph).unwrap(), update.graph]
}

#[test]
#[ignore = "needs g++"]
fn matmuls_see_every_change_to_a_weight() {
    let ramp = |from: f32| {
        Tensor::arange(from, from + 64.0, &Device::Cpu)
            .unwrap()
            .cos()
            .unwrap()
            .reshape((8, 8))
            .unwrap()
    };
    let feeds = Feeds::from([(
        "x",
        ramp(0.0)
            .narrow(0, 0, 3)
            .unwrap()
            .to_dtype(DType::BF16)
            .unwrap(),
    )]);
    let history = |backend: &mut dyn Backend| {
        for (name, from) in [
            ("first", 1.0),
            ("second", 2.0),
            ("gradient", 3.0),
            ("mean", 4.0),
        ] {
            backend.put(name, ramp(from)).unwrap();
        }
        backend.put("variance", ramp(5.0).abs().unwrap()).unwrap();
        let [project, update] = stacked_weights_and_their_update(DType::BF16)
            .map(|graph| backend.compile(graph).unwrap());
        let mut seen = Vec::new();
        for round in 0..6 {
            seen.extend(backend.run(project, &feeds, Probe::None).unwrap());
            match round {
                3 => backend.put("second", ramp(9.0)).unwrap(),
                4 => [
                    Tensor::zeros(1, DType::F32, &Device::Cpu).unwrap(),
                    ramp(7.0),
                ]
                .into_iter()
                .for_each(|tensor| backend.put("first", tensor).unwrap()),
                _ => drop(backend.run(update, &Feeds::new(), Probe::None).unwrap()),
            }
        }
        Tensor::cat(&seen, 0).unwrap().to_dtype(DType::F32).unwrap()
    };
    let difference = (history(&mut gpu(90)) - history(&mut Reference::new(Device::Cpu))).unwrap();
    assert!(
        difference
            .abs()
            .unwrap()
            .max_all()
            .unwrap()
            .to_scalar::<f32>()
            .unwrap()
            < 0.04
    );
}

#[test]
#[ignore = "needs g++"]
fn the_first_op_to_give_a_nan_is_named() {
    let mut g = Builder::default();
    let x = g.fill(Shape::scalar(), -1.0);
    let root = g.module("culprit", |g| g.unary(Unary::Sqrt, x));
    g.graph.outputs = vec![g.module("victim", |g| g.scale(root, 2.0))];
    let mut gpu = gpu(90);
    let program = gpu.compile(g.graph).unwrap();
    let error = gpu
        .run(program, &Feeds::new(), Probe::NonFinite)
        .unwrap_err();
    assert!(error.downcast::<NonFinite>().unwrap().0.contains("culprit"));
}

#[test]
#[ignore = "needs g++"]
fn a_lazily_zeroed_gradient_starts_again_from_zero() {
    let shape = Shape::new(DType::F32, [256, 128]);
    let names = ["weight", "gradient", "mean", "variance"];
    let (mut add, mut double) = <(Builder, Builder)>::default();
    let (x, sum) = (
        add.fill(Shape::new(DType::F32, [256, 1]), 0.5),
        add.state("gradient", shape.clone()),
    );
    let (y, dtype) = (add.fill(Shape::new(DType::F32, [1, 128]), 3.0), DType::F32);
    let term = add.dot(
        Dot {
            transposed: [false; 2],
            precision: dtype,
            dtype,
        },
        x,
        y,
    );
    let new = add.add(sum, term);
    add.update(sum, new);
    let sum = double.state("gradient", shape.clone());
    double.graph.outputs = vec![double.scale(sum, 2.0)];
    let update = adamw("weight", &shape);

    let mut gpu = gpu(90);
    names
        .into_iter()
        .for_each(|name| gpu.put_zeros(name, &shape).unwrap());
    let [add, double, update] =
        [add, double, update].map(|g| gpu.compile(fuse(g.graph).unwrap()).unwrap());
    let largest = |tensor: &Tensor| tensor.max_all().unwrap().to_scalar::<f32>().unwrap();
    let steps = [
        (add, 1.5),
        (add, 3.0),
        (update, 0.0),
        (add, 1.5),
        (add, 3.0),
        (update, 0.0),
        (double, 0.0),
        (add, 1.5),
    ];
    for (program, expected) in steps {
        let outputs = gpu.run(program, &Feeds::new(), Probe::None).unwrap();
        assert!(outputs.iter().all(|doubled| largest(doubled) == 0.0));
        assert_eq!(largest(&gpu.get("gradient").unwrap()), expected);
    }
    assert_eq!(forms_of(&gpu, add.0), 2);
}

#[test]
#[ignore = "needs g++"]
fn a_stacked_weight_is_downloaded_without_the_rest_of_its_stack() {
    let mut gpu = gpu(90);
    let ramp = |from: f32| Vec::from_iter((0..64).map(|index| from + index as f32));
    for (name, from) in [("first", 0.0), ("second", 64.0)] {
        let tensor = Tensor::from_vec(ramp(from), (8, 8), &Device::Cpu).unwrap();
        gpu.put(name, tensor).unwrap();
    }
    let [project, _] = stacked_weights_and_their_update(DType::F32);
    gpu.compile(project).unwrap();
    let place = gpu.store.get("first").unwrap().view.address + 256;
    let second = gpu.get("second").unwrap().flatten_all().unwrap();
    assert_eq!(second.to_vec1::<f32>().unwrap(), ramp(64.0));
    assert_eq!(gpu.driver.downloads.take(), [(place, 256)]);
}

#[test]
#[ignore = "needs g++"]
fn only_the_most_recently_used_programs_keep_their_graphs() {
    let mut gpu = gpu(90);
    let programs = Vec::from_iter((0..backend::MAX_BOUND_PROGRAMS + 5).map(|number| {
        let mut g = Builder::default();
        g.graph.outputs = vec![g.fill(Shape::scalar(), number as f64)];
        gpu.compile(g.graph).unwrap()
    }));
    for &program in programs.iter().chain(&programs) {
        for program in [program, program, programs[0]] {
            let outputs = gpu.run(program, &Feeds::new(), Probe::None).unwrap();
            assert_eq!(outputs[0].to_scalar::<f32>().unwrap(), program.0 as f32);
        }
    }
    let is_evicted = |&index: &usize| forms_of(&gpu, index) == 0;
    assert_eq!(
        Vec::from_iter((0..programs.len()).filter(is_evicted)),
        [1, 2, 3, 4, 5]
    );
}
