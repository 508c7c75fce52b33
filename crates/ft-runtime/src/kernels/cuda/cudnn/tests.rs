//! Checks the bindings against cuDNN's header, and the graphs against cuDNN itself. Both come with
//! PyTorch, and cuDNN can compile for a GPU that is only described.
#![allow(unsafe_code)]

use std::{env, fmt::Write, fs, path::PathBuf, process::Command};

use candle_core::DType;
use serde_json::json;

use super::{
    FusedAttention, Sequences,
    ffi::{self, Api, Attribute, Descriptors},
    graph::Call,
    plan::{Target, compile, variant_pack},
};
use crate::kernels::cuda::{Step, View, attention::Attention, emulator::chip};
use ft_graph::ops;

/// The folder of the cuDNN that is installed with the tests' Python.
fn cudnn_folder() -> PathBuf {
    let python = env::var_os("FT_TEST_PYTHON").expect("FT_TEST_PYTHON is not set");
    let script = "import nvidia.cudnn; print(*nvidia.cudnn.__path__, end='')";
    let output = Command::new(python).args(["-c", script]).output().unwrap();
    assert!(output.status.success(), "PyTorch's cuDNN is not installed");
    String::from_utf8(output.stdout).unwrap().into()
}

/// The C spelling of a Rust type in a signature.
fn c_type(rust: &str) -> String {
    match rust.split_once(' ') {
        Some(("*mut", pointee)) => format!("{}*", c_type(pointee)),
        Some(("*const", pointee)) => format!("const {}*", c_type(pointee)),
        _ => match rust {
            "usize" => "size_t",
            "i64" => "int64_t",
            "()" => "void",
            name => name.trim_start_matches("c_"),
        }
        .into(),
    }
}

#[test]
#[ignore = "needs g++, and the cuDNN that comes with PyTorch"]
fn every_constant_type_and_signature_is_the_headers() {
    let mut source = String::from("#include <type_traits>\n#include <cudnn_graph.h>\n");
    let mut require = |condition: String| writeln!(source, "static_assert({condition});").unwrap();
    for (name, value) in ffi::CONSTANTS {
        require(format!(
            "CUDNN_{name} == {value} && sizeof(CUDNN_{name}) == sizeof(int)"
        ));
    }
    for (name, bytes) in ffi::TYPES {
        require(format!("sizeof({name}) == {bytes}"));
    }
    for (name, result, arguments) in Api::SIGNATURES {
        let arguments = Vec::from_iter(arguments.iter().map(|it| c_type(it))).join(", ");
        require(format!(
            "std::is_same_v<decltype({name}), {}({arguments})>",
            c_type(result)
        ));
    }
    // The header takes only these three types from the CUDA toolkit.
    let toolkit = "#include <stddef.h>\ntypedef struct CUstream_st* cudaStream_t;\ntypedef struct CUgraph_st* cudaGraph_t;\n";
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in [
        ("check.cpp", &*source),
        ("cuda_runtime_api.h", toolkit),
        ("library_types.h", "typedef int libraryPropertyType;\n"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let compiled = Command::new("g++")
        .args([
            "-std=c++17",
            "-fsyntax-only",
            "-w",
            "check.cpp",
            "-I.",
            "-I",
        ])
        .arg(cudnn_folder().join("include"))
        .current_dir(&folder)
        .output()
        .unwrap();
    assert!(
        compiled.status.success(),
        "{}",
        String::from_utf8_lossy(&compiled.stderr)
    );
}

/// A GPU's properties, in the form in which cuDNN serialises them.
fn properties(capability: u32) -> String {
    json!({
        "deviceName": "described", "deviceVer": capability * 10, "driverVer": 13_000, "cudaDeviceId": 0,
        "maxGridSize": [i32::MAX, 65_535, 65_535], "maxBlockSize": [1024, 1024, 64], "warpSize": 32,
        "multiProcessorCount": 132, "smCountOrigin": 0, "regsPerBlock": 65_536, "maxRegistersPerSM": 65_536,
        "maxSharedMemoryPerBlock": 49_152, "maxSharedMemoryPerBlockOptin": chip(capability).shared_bytes,
        "reservedSharedMemoryPerBlock": 1024, "oversizedSharedMemoryPerBlock": 0, "maxCtasPerSM": 32,
        "maxThreadsPerBlock": 1024, "maxThreadsPerSM": 2048, "pciDeviceId": 0, "isTccDriver": 0,
        "supportCoopLaunch": 1, "totalGlobalMem": 80_u64 << 30, "smClockRateKHz": 1_980_000,
        "memClockRateKHz": 2_619_000, "memoryBusWidth": 5120, "l2CacheSize": 50 << 20,
    })
    .to_string()
}

/// A layer's query heads, KV heads and head size, its window, and whether it is causal.
type Layer = ([usize; 3], Option<usize>, bool);

/// The forward and the backward call of a layer whose projections are merged, on `count` sequences
/// that fill 16,384 rows. A call is missing if cuDNN's limits rule it out.
fn calls(capability: u32, (shape, window, is_causal): Layer, count: usize) -> [Option<Call>; 2] {
    let ([heads, kv_heads, head_dim], rows, chip) = (shape, 16_384, chip(capability));
    let matrix = |dtype, columns| View::dense(1 << 20, dtype, rows, columns);
    let ends = [0, heads, heads + kv_heads, heads + 2 * kv_heads].map(|heads| heads * head_dim);
    let [q, k, v] =
        [0, 1, 2].map(|it| matrix(DType::BF16, ends[3]).slice_columns(ends[it]..ends[it + 1]));
    let (out, lse) = (matrix(DType::BF16, ends[1]), matrix(DType::F32, heads));
    let op = ops::Attention {
        head_dim,
        scale: 0.1,
        soft_cap: None,
        window,
    };
    let spans = matrix(DType::U32, 3);
    let attention = Attention {
        op,
        q,
        k,
        v,
        spans,
        out,
        lse,
    };
    let starts = (0..=count).map(|index| index * rows / count).collect();
    let sequences = Sequences { starts, is_causal };
    [None, Some([out, q, k, v])].map(|gradients| {
        let fused = FusedAttention::new(&chip, 1 << 40, attention, gradients)?;
        (fused.steps(&chip, &sequences)?.list.into_iter()).find_map(|step| match step {
            Step::Cudnn(call) => Some(call),
            _ => None,
        })
    })
}

/// Llama's and Gemma 3's layers are always taken. `FT_TEST_SLOW` adds SmolLM2's, Phi-3's, SigLIP's and the
/// B300.
#[test]
#[ignore = "needs the cuDNN that comes with PyTorch, and the driver's stub from the toolkit that CUDA_HOME names"]
fn cudnn_compiles_every_graph_for_hopper_and_blackwell() {
    let home = PathBuf::from(env::var_os("CUDA_HOME").expect("CUDA_HOME is not set"));
    let stubs = ["lib64", "lib"].map(|folder| home.join(folder).join("stubs/libcuda.so"));
    let stub = stubs.iter().find(|path| path.exists());
    // SAFETY: the stub runs no initialisers. cuDNN links to the driver, and is given this in its place.
    std::mem::forget(
        unsafe { libloading::Library::new(stub.expect("CUDA_HOME has no stubs")) }.unwrap(),
    );
    let api = &*Box::leak(Box::new(
        Api::load(&cudnn_folder().join("lib/libcudnn.so.9")).unwrap(),
    ));
    println!("cuDNN {}", api.version());

    let layers = [
        (([32, 8, 128], None, true), 9),
        (([4, 1, 256], Some(512), true), 1),
        (([9, 3, 64], None, true), 128),
        (([32, 32, 96], Some(2047), true), 3),
        (([16, 16, 64], None, false), 16),
        (([16, 16, 72], None, false), 64),
    ];
    let is_whole = env::var_os("FT_TEST_SLOW").is_some();
    for capability in [90, 100].into_iter().chain(is_whole.then_some(103)) {
        for &(layer, count) in &layers[..if is_whole { layers.len() } else { 2 }] {
            let calls = calls(capability, layer, count);
            assert_eq!(
                calls.each_ref().map(Option::is_some),
                [true, layer.0[2] != 72]
            );
            for call in calls.iter().flatten() {
                let mut descriptors = Descriptors::new(api);
                let text = Attribute::Text(properties(capability));
                let text = vec![(ffi::ATTR_DEVICEPROP_JSON_REPRESENTATION, text)];
                let device = descriptors
                    .build(ffi::BACKEND_DEVICEPROP_DESCRIPTOR, text)
                    .unwrap();
                // cuDNN picks the engine and compiles its kernels. Only loading them needs a GPU.
                let error = compile(&mut descriptors, call, Target::Described(device)).unwrap_err();
                let error = format!("{error:#}");
                assert!(
                    error.contains("cuLibraryLoadData"),
                    "{layer:?} on sm_{capability}: {error}"
                );
                variant_pack(&mut descriptors, call).unwrap();
            }
        }
    }
}
