//! The harness's case for attention whose mask is a feed of packed sequences, which a GPU gives to cuDNN.

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::{Case, trial::Trial};
use ft_graph::{Dot, ops::Attention};

pub const RAGGED_ATTENTION: Case = Case::new("ragged attention", ragged_attention);
/// This many seeds take every one of [`LAYERS`].
pub const RAGGED_TRIALS: u64 = LAYERS.len() as u64;

/// The head size, the number of KV heads, the size of a GQA group, whether the mask is causal, the
/// window, and whether q, k and v are columns of one matrix.
const LAYERS: [(usize, usize, usize, bool, Option<usize>, bool); 6] = [
    (128, 2, 2, true, None, true),
    (256, 1, 2, true, Some(100), false),
    (64, 2, 1, false, None, true),
    (64, 1, 3, true, Some(17), true),
    (96, 1, 1, true, None, false),
    (72, 2, 1, false, None, false),
];

fn ragged_attention(t: &mut Trial) -> Result<()> {
    let (head_dim, kv_heads, group, is_causal, window, is_merged) = t.in_turn(&LAYERS);
    // Three sequences leave one of cuDNN's batch empty. The longest spans three tiles, so that a sum
    // over them could depend on their order.
    let (lengths, mut spans) = (
        [t.size(1..=20), t.size(260..=300), t.size(125..=135)],
        Vec::new(),
    );
    for length in lengths {
        let (first, end) = (spans.len(), spans.len() + length);
        let span = |own: usize| [first, own, if is_causal { own + 1 } else { end }];
        spans.extend((first..end).map(|own| span(own).map(|key| key as u32)));
    }
    let (tokens, dtype) = (spans.len(), t.dtype);
    let (x, mut variables, mut inputs) = (t.activations(tokens, 16)?, Vec::new(), Vec::new());
    for width in [group, 1, 1].map(|heads| heads * kv_heads * head_dim) {
        if is_merged {
            let weight = t.uniform(dtype, &[width, 16], -0.4..=0.4)?;
            let dot = Dot {
                transposed: [false, true],
                precision: dtype,
                dtype,
            };
            inputs.push(t.g.dot(dot, x, weight));
            variables = vec![x];
        } else {
            inputs.push(t.activations(tokens, width)?);
            variables.clone_from(&inputs);
        }
    }
    inputs.push(t.spans_feed(Tensor::from_slice(
        spans.as_flattened(),
        (tokens, 3),
        &Device::Cpu,
    )?));
    let scale = 1.0 / (head_dim as f32).sqrt();
    let op = Attention {
        head_dim,
        scale,
        soft_cap: None,
        window,
    };
    let outputs = t.g.apply_all(op, &inputs);
    t.compare_all(&outputs, &variables)
}
