//! Decides whether cuDNN has an attention op, and makes the steps that call it.

use candle_core::DType;

use super::{
    backward, forward,
    graph::{Call, CallBuilder, Element, Graph, MAX_RAGGED_TENSORS, OFFSETS_PITCH, Operands},
    sequences::{MAX_SEQUENCES, Sequences},
};
use crate::kernels::cuda::{
    GpuProperties, KernelModule, Step, Steps, View,
    arguments::{KernelArguments, arguments},
    attention::Attention,
    elementwise,
    step::THREADS,
};

/// The workspace that every call is given. A plan that needs more is not used.
const WORKSPACE_BYTES: usize = 32 << 20;
/// The backward pass needs up to twelve bytes for each element of the queries. Beyond this total it
/// stays with ft's kernels, which need none, so that cuDNN never shortens the longest row that fits.
const MAX_SCRATCH_BYTES: usize = 4 << 30;

/// Whether cuDNN is used on this GPU. Only Hopper and the data-centre Blackwells have a
/// deterministic backward pass for ragged batches.
pub fn is_supported(chip: &GpuProperties) -> bool {
    [90, 100, 103].contains(&chip.capability)
}

/// An attention op, or its backward pass, that cuDNN can run if the micro-batch's mask allows.
#[derive(Clone, Copy)]
pub struct FusedAttention {
    attention: Attention,
    /// For the backward pass, `[d_out, dq, dk, dv]`.
    gradients: Option<[View; 4]>,
    scratch: u64,
    /// The scratch memory that the steps need, whatever the mask.
    pub scratch_bytes: usize,
}

impl FusedAttention {
    /// Returns `None` unless the op is within the limits that NVIDIA gives. Its scratch memory starts
    /// at the address `scratch`.
    pub fn new(
        chip: &GpuProperties,
        scratch: u64,
        attention: Attention,
        gradients: Option<[View; 4]>,
    ) -> Option<Self> {
        let Attention { op, q, k, lse, .. } = attention;
        let fits_heads = match (gradients, op.head_dim) {
            (None, size) => size <= 256 && size.is_multiple_of(8),
            // With other sizes, cuDNN's backward pass misplaces the sequences in its scratch memory.
            (Some(_), size) if !size.is_multiple_of(16) => false,
            (Some(_), size) => size <= 128 || size == 256 || size < 256 && chip.capability == 90,
        };
        let is_covered = is_supported(chip)
            && fits_heads
            && op.soft_cap.is_none()
            && q.rows == k.rows
            && attention.is_aligned_bf16(gradients)
            && lse.stride == lse.columns
            && lse.address.is_multiple_of(16);
        let (starts, is_causal) = (vec![0, q.rows], true);
        let sequences = Sequences { starts, is_causal };
        let mut fused = Self {
            attention,
            gradients,
            scratch,
            scratch_bytes: 0,
        };
        fused.scratch_bytes = is_covered
            .then(|| fused.steps(chip, &sequences))??
            .scratch_bytes;
        (fused.scratch_bytes <= MAX_SCRATCH_BYTES).then_some(fused)
    }

    /// The steps for a micro-batch with these sequences, or `None` if cuDNN lacks their mask or would
    /// be mostly idle.
    pub fn steps<'a>(&self, chip: &'a GpuProperties, sequences: &Sequences) -> Option<Steps<'a>> {
        let Attention {
            op,
            q,
            k,
            v,
            out,
            lse,
            ..
        } = self.attention;
        let [batch, longest] = sequences.padded_shape();
        let (is_causal, window) = (
            sequences.is_causal,
            op.window.filter(|&keys| keys < longest),
        );
        if !sequences.suit_cudnn() || window.is_some() && !is_causal {
            return None;
        }
        let mut steps = Steps::new(chip, self.scratch);
        let offsets = steps
            .scratch(DType::I64, MAX_RAGGED_TENSORS, OFFSETS_PITCH)
            .address;
        let lengths = steps.scratch(DType::I32, 1, MAX_SEQUENCES).address;
        let call = Call {
            graph: Graph::default(),
            bindings: Vec::new(),
            workspace: steps.scratch(DType::U8, 1, WORKSPACE_BYTES),
        };
        let mut g = CallBuilder {
            call,
            batch,
            longest,
            offsets,
            strides: Vec::new(),
        };
        let operands = Operands {
            qkv: [q, k, v].map(|x| g.ragged(x, x.columns / op.head_dim)),
            out: g.ragged(out, lse.columns),
            lse: g.ragged(lse, lse.columns),
            scale: g.scalar(op.scale),
            lengths: [(); 2].map(|()| g.list(Element::I32, batch, lengths)),
            scores: [batch, lse.columns, longest, longest],
            is_causal,
            window,
        };
        let mut copies = Vec::new();
        match self.gradients {
            None => forward::describe(&mut g, &operands),
            Some(mut gradients) => {
                // Under GQA, cuDNN's scratch memory is a multiple of dk's and dv's row stride. So
                // columns of a merged QKV gradient are written to a dense matrix first.
                let is_grouped = q.columns > k.columns;
                for to in gradients[2..]
                    .iter_mut()
                    .filter(|to| is_grouped && !to.is_dense())
                {
                    let dense = steps.scratch(to.dtype, to.rows, to.columns);
                    copies.push((dense, std::mem::replace(to, dense)));
                }
                backward::describe(&mut g, &mut steps, &operands, gradients);
            }
        }
        let tables = arguments![offsets, lengths];
        let tables = with_array(tables, &g.strides, MAX_RAGGED_TENSORS);
        steps.launch(
            (KernelModule::Ragged, "ragged_tables"),
            [(MAX_SEQUENCES + 1).div_ceil(THREADS), 1],
            [THREADS, 1],
            with_array(tables, &sequences.starts, MAX_SEQUENCES + 1),
        );
        steps.list.push(Step::Cudnn(g.call));
        for (from, to) in copies {
            elementwise::copy(&mut steps, from, to);
        }
        Some(steps)
    }
}

/// Appends an array of `length` integers, in which the last of `numbers` repeats. So the sequences
/// that pad a batch are empty.
fn with_array(arguments: KernelArguments, numbers: &[usize], length: usize) -> KernelArguments {
    let padded = (0..length).map(|index| numbers[index.min(numbers.len() - 1)]);
    padded.fold(arguments, KernelArguments::with)
}
