//! Covers each boundary between the kernels for decoding's sizes, which random shapes seldom reach.

use half::bf16;

use super::*;
use crate::kernels::cpu::int8::{self, Int8Engine, Int8Weight};
use ft_graph::random;

const ROWS: [usize; 13] = [1, 2, 3, 4, 5, 7, 12, 13, 26, 32, 33, 96, 97];

/// Integers from -8 to 7, whose products and sums are never rounded.
fn integers(key: u32, count: usize) -> Vec<f32> {
    Vec::from_iter((0..count as u32).map(|at| (random::fold(key, at) >> 28) as f32 - 8.0))
}

fn narrowed(values: &[f32]) -> Vec<bf16> {
    Vec::from_iter(values.iter().copied().map(bf16::from_f32))
}

#[test]
fn decoding_matmuls_are_exact_on_integers_with_and_without_an_adapter() {
    const RANK: usize = 8;
    let engines = MatmulEngine::tuned(Float::Bf16).chain([MatmulEngine::Gemm(Float::F32)]);
    let shapes = [(1, 70), (96, 50), (100, 16), (160, 200)];
    for (engine, (depth, columns)) in engines.flat_map(|it| shapes.map(|shape| (it, shape))) {
        let (weight, b) = (integers(1, columns * depth), integers(2, columns * RANK));
        for (rows, count) in ROWS.into_iter().flat_map(|rows| [(rows, 1), (rows, 2)]) {
            let (x, u) = (integers(3, rows * depth), integers(4, rows * RANK));
            let mut expected = integers(5, rows * columns);
            let mut found = expected.clone();
            for &(left, right, depth) in &[(&x, &weight, depth), (&u, &b, RANK)][..count] {
                for (at, sum) in expected.iter_mut().enumerate() {
                    let left = &left[at / columns * depth..][..depth];
                    let products = left.iter().zip(&right[at % columns * depth..]);
                    *sum += 0.5 * products.map(|(x, y)| x * y).sum::<f32>();
                }
            }

            let [x, u, weight] = [&x, &u, &weight].map(|it| narrowed(it));
            let terms = [
                (Matrix::new(&x, depth), Matrix::new(&weight, depth).t()),
                (Matrix::new(&u, RANK), Matrix::new(&b, RANK).t()),
            ];
            let out = MatrixMut::new(&mut found, columns);
            matmul(engine, &terms[..count], 0.5, out, Write::Add);
            let case = format!("{rows} × {depth} × {columns} in {count} terms");
            assert!(found == expected, "{case} on {}", engine.name());
        }
    }
}

#[test]
fn an_int8_row_has_the_same_bits_in_a_batch_of_any_size_on_any_engine() {
    let (depth, columns, most) = (192, 330_usize, ROWS[ROWS.len() - 1]);
    let padded = columns.next_multiple_of(64);
    let code = |at: usize| (random::fold(0, at as u32) as i8).max(-127);
    let codes = Vec::from_iter((0..padded * depth).map(code));
    let [outer, inner, x] = [padded, depth, most * depth].map(|count| integers(1, count));
    let weight = Int8Weight::new(&codes, &outer, &inner).t();
    let run = |engine, rows: usize| {
        let (x, mut found) = (&x[..rows * depth], vec![0_f32; rows * columns]);
        let (x, out) = (Matrix::new(x, depth), MatrixMut::new(&mut found, columns));
        int8::matmul(engine, x, weight, true, out, Write::Replace);
        found
    };
    let expected = run(Int8Engine::PORTABLE, most);
    assert!(expected.iter().any(|&sum| sum != 0.0));
    for (&engine, rows) in (Int8Engine::available().iter()).flat_map(|it| ROWS.map(|n| (it, n))) {
        let is_equal = run(engine, rows) == expected[..rows * columns];
        assert!(is_equal, "{rows} rows on {}", engine.name());
    }
}
