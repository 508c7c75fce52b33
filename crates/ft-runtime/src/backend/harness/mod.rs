//! Checks a backend's kernels against the reference backend, forward and backward, on random and
//! awkward shapes. The tests, `ft doctor` and the GPU's self-test all use it.

mod attention;
mod case;
mod cases;
mod divergence;
mod generation;
mod layers;
mod quantized;
mod ragged;
mod recurrent;
mod trial;

pub use case::{Case, Disagreement};
pub use ragged::{RAGGED_ATTENTION, RAGGED_TRIALS};

use super::Backend;
use ft_graph::ops::QuantizedType;

/// A case for each kernel that every backend has.
pub fn cases() -> &'static [Case] {
    cases::ALL
}

/// All of [`cases`], followed by the cases for the kernels that only the CPU has.
pub fn cpu_cases() -> impl Iterator<Item = Case> {
    cases::ALL.iter().chain(cases::CPU_ONLY).copied()
}

/// All of [`cases`], followed by the cases for the kernels and fusions that only a GPU has.
pub fn accelerator_cases(gpu: &dyn Backend) -> impl Iterator<Item = Case> + use<> {
    let build = |t: &mut _| quantized::quantized_matmul(t, QuantizedType::Fp8);
    let has_fp8 = gpu.accelerator().is_some_and(|it| it.has_fp8);
    let fp8 = has_fp8.then(|| Case::new("fp8 matmul", build).quantizing());
    let listed = cases::ALL.iter().chain(layers::ALL).copied();
    listed.chain([RAGGED_ATTENTION]).chain(fp8)
}

#[cfg(test)]
mod tests {
    use candle_core::DType;

    use super::*;
    use crate::{
        backend::Native,
        kernels::cpu::{Float, int8::Int8Engine, matmul::MatmulEngine},
    };

    /// `FT_TEST_TRIALS` raises the number of seeds.
    fn check_all(engine: MatmulEngine, dtype: DType) {
        let trials = std::env::var("FT_TEST_TRIALS").map_or(24, |count| count.parse().unwrap());
        let mut backends = [1, 2, 5].map(|threads| Native::with(engine, threads).unwrap());
        for case in cpu_cases() {
            for seed in 0..trials {
                if let Err(error) = case.check(&mut backends[seed as usize % 3], dtype, seed) {
                    panic!("on {}: {error:#}", engine.name());
                }
            }
        }
    }

    #[test]
    fn f32_kernels_match_the_reference() {
        check_all(MatmulEngine::best(Float::Bf16), DType::F32);
    }

    #[test]
    fn bf16_kernels_match_the_reference_on_every_engine() {
        for engine in MatmulEngine::tuned(Float::Bf16).chain([MatmulEngine::Gemm(Float::Bf16)]) {
            check_all(engine, DType::BF16);
        }
    }

    #[test]
    fn int8_kernels_match_the_reference_on_every_engine() {
        for &engine in Int8Engine::available() {
            let mut backend = Native::new().unwrap().with_int8(engine);
            for case in cpu_cases().filter(|case| case.name.starts_with("int8")) {
                for seed in 0..6 {
                    if let Err(error) = case.check(&mut backend, DType::F32, seed) {
                        panic!("on {}: {error:#}", engine.name());
                    }
                }
            }
        }
    }

    #[test]
    fn recurrent_kernels_give_the_same_bits_on_any_number_of_threads() {
        let engine = MatmulEngine::best(Float::Bf16);
        let mut backends = [1, 3].map(|threads| Native::with(engine, threads).unwrap());
        for case in cpu_cases().filter(|it| it.name.contains("delta") || it.name.contains("conv")) {
            for seed in 0..8 {
                let (graph, state) = case.trial(DType::F32, seed).unwrap();
                let [one, three] = backends.each_mut().map(|backend| {
                    let results = case::run(backend, &graph, &state).unwrap();
                    Vec::from_iter(
                        results
                            .iter()
                            .map(|it| it.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>())
                            .map(Result::unwrap),
                    )
                });
                assert!(one == three, "{} with seed {seed}", case.name);
            }
        }
    }

    #[test]
    fn no_trial_compares_the_reference_with_itself() {
        let backend = Native::new().unwrap();
        for (case, seed) in cpu_cases().flat_map(|case| (0..8).map(move |seed| (case, seed))) {
            let (graph, _) = case.trial(DType::BF16, seed).unwrap();
            assert_eq!(backend.untuned(&graph), [""; 0], "{}", case.name);
        }
    }
}
