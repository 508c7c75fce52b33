//! Attention over a paged KV cache, for a pass that mixes decoding with prefill.

use super::{Attention, decode};
use crate::kernels::cpu::{MatrixMut, scratch::Scratch};

/// Up to this many queries of a sequence, reading the cache again for each is cheaper than packing it.
const FEW_QUERIES: usize = 4;

impl Attention<'_> {
    /// An estimate of [`Self::paged`]'s temporary memory, where no sequence has over `keys` keys.
    pub fn paged_scratch_bytes(
        keys: usize,
        heads: usize,
        head_dim: usize,
        threads: usize,
    ) -> usize {
        // A prefill task gathers one head's keys and values, and then packs them.
        4 * threads * keys * head_dim * size_of::<f32>() + decode::scratch_bytes(heads, head_dim)
    }

    /// Writes the output, with the kernel that suits each sequence's number of queries.
    pub fn paged(self, mut out: MatrixMut) {
        let (short, long): (Vec<_>, Vec<_>) =
            self.segments().partition(|run| run.len() <= FEW_QUERIES);
        self.decode(&Vec::from_iter(short.into_iter().flatten()), out.reborrow());
        if !long.is_empty() {
            let mut lse = Scratch::<f32>::shared(out.rows(), self.heads());
            self.forward_segments(&long, out, lse.view_mut());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::cpu::{Float, Matrix, matmul::MatmulEngine};
    use ft_graph::random;

    /// The sequences are long enough for several chunks each, and together for several bands.
    #[test]
    fn a_decoded_row_matches_flash_attention_and_has_the_same_bits_alone_and_in_a_batch() {
        const SEQUENCES: u32 = 200;
        const CACHE_ROWS: u32 = 1000;
        let (head_dim, width, kv_width) = (80, 6 * 80, 2 * 80);
        let numbers = |key, count: usize| {
            Vec::from_iter((0..count as u32).map(|at| 4.0 * random::uniform(key, at) - 2.0))
        };
        let q = numbers(0, SEQUENCES as usize * width);
        let [k, v] = [1, 2].map(|key| numbers(key, CACHE_ROWS as usize * kv_width));
        let (mut spans, mut key_rows) = (Vec::new(), Vec::new());
        for sequence in 0..SEQUENCES {
            let (first, length) = (key_rows.len() as u32, 1 + random::fold(3, sequence) % 1400);
            spans.push([first, first + length - 1, first + length]);
            key_rows.extend((0..length).map(|at| random::fold(sequence, at) % CACHE_ROWS));
        }
        let attention = |rows: std::ops::Range<usize>| Attention {
            engine: MatmulEngine::best(Float::F32),
            q: Matrix::new(&q, width).slice_rows(rows.clone()),
            k: Matrix::new(&k, kv_width),
            v: Matrix::new(&v, kv_width),
            spans: &spans[rows],
            key_rows: Some(&key_rows),
            head_dim,
            scale: 0.2,
            soft_cap: None,
            window: None,
        };

        let mut batch = vec![0_f32; q.len()];
        attention(0..spans.len()).paged(MatrixMut::new(&mut batch, width));
        for (row, expected) in batch.chunks(width).enumerate().step_by(9) {
            let (mut found, mut lse) = (vec![0_f32; width], [0_f32; 6]);
            attention(row..row + 1).paged(MatrixMut::new(&mut found, width));
            assert!(found == expected, "row {row}");
            let out = MatrixMut::new(&mut found, width);
            attention(row..row + 1).forward(out, MatrixMut::new(&mut lse, 6));
            let is_close = |(a, b): (&f32, &f32)| (a - b).abs() < 1e-5;
            assert!(found.iter().zip(expected).all(is_close), "row {row}");
        }
    }
}
