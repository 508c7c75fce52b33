//! Arranges the views of a matmul, a norm or an LM head as its kernels take them.

use candle_core::DType;

use crate::kernels::cuda::{
    Matmul, MatmulOperand, Step, Steps, View, elementwise,
    linear_cross_entropy::HeadOperands,
    norm::{Norm, Rotation},
};
use ft_graph::{
    Composite,
    ops::{
        FusedMatmul, LinearCrossEntropy, LinearDivergence, RmsNormAdd, RmsNormRope,
        VocabParallelLogProbs,
    },
};

/// Lowers a sum of matmuls, smallest first. A LoRA matmul then only writes its result, and the
/// layer's large matmul hides the cost of reading that back behind its own arithmetic.
pub fn matmuls(op: &FusedMatmul, x: &[View], out: View, steps: &mut Steps) -> Option<()> {
    [op.precision, DType::F32]
        .contains(&out.dtype)
        .then_some(())?;
    let term = |(&[left, right], transposed): (&[View; 2], &[bool; 2])| {
        let [left, right] = [(left, transposed[0]), (right, transposed[1])]
            .map(|(view, transposed)| MatmulOperand { view, transposed });
        Matmul {
            scale: op.scale as f32,
            ..Matmul::new(left, right, out)
        }
    };
    let mut terms: Vec<Matmul> = x
        .as_chunks()
        .0
        .iter()
        .zip(&op.transposed)
        .map(term)
        .collect();
    terms.sort_by_key(|term| term.left.view.elements());

    let mut addend = x.get(2 * terms.len()).copied();
    if let Some(row) = addend.take_if(|addend| addend.stride == 0) {
        if out.dtype == op.precision {
            terms.last_mut()?.bias = Some(row);
        } else {
            elementwise::copy(steps, row, out);
            addend = Some(out);
        }
    }
    for term in terms {
        steps.list.push(Step::Matmul(Matmul { addend, ..term }));
        addend = Some(out);
    }
    Some(())
}

/// The arguments of the one kernel that does RMSNorm, LayerNorm and RoPE, or `None` if the rows are
/// too wide for it.
pub fn norm(op: &Composite, x: &[View]) -> Option<Norm> {
    let rotation = |first: usize, inverse| {
        Some(Rotation {
            table: x[first],
            positions: x[first + 1],
            inverse,
        })
    };
    let (scaling, bias, rotation) = match *op {
        Composite::Rope(rope) => (None, None, rotation(1, rope.inverse)),
        Composite::RmsNormRope(RmsNormRope(norm)) => (Some(norm), None, rotation(2, false)),
        Composite::LayerNorm(norm) => (Some(norm.scaling()), Some(x[2]), None),
        Composite::RmsNorm(norm) | Composite::RmsNormAdd(RmsNormAdd(norm)) => {
            (Some(norm), None, None)
        }
        _ => return None,
    };
    let width = match *op {
        Composite::Rope(rope) => rope.head_width(x[1].columns),
        _ => x[1].columns,
    };
    let scaling = scaling.map(|norm| (norm, x[1]));
    let norm = Norm {
        x: x[0],
        width,
        scaling,
        bias,
        rotation,
    };
    norm.fits_a_block().then_some(norm)
}

/// `x`, or a copy of it in scratch memory if it has another dtype.
pub fn cast(x: View, dtype: DType, steps: &mut Steps) -> View {
    if x.dtype == dtype {
        return x;
    }
    let copy = steps.scratch(dtype, x.rows, x.columns);
    elementwise::copy(steps, x, copy);
    copy
}

/// The arguments of the LM head's kernels. Appends a cast of the weight if its dtype is not the
/// hidden state's.
pub fn head(op: LinearCrossEntropy, x: &[View], steps: &mut Steps) -> HeadOperands {
    let (hidden, weight) = (x[0], cast(x[1], x[0].dtype, steps));
    HeadOperands {
        op,
        hidden,
        weight,
        targets: x[2],
        vocab_shard: None,
    }
}

/// The two heads and the mask of a [`LinearDivergence`], with weights cast as by [`head`].
pub fn heads(x: &[View], steps: &mut Steps) -> ([[View; 2]; 2], View) {
    let head = |[hidden, weight]: [usize; 2]| [x[hidden], cast(x[weight], x[0].dtype, steps)];
    (LinearDivergence::HEADS.map(head), x[2])
}

pub fn vocab_parallel_head(
    op: VocabParallelLogProbs,
    x: &[View],
    steps: &mut Steps,
) -> HeadOperands {
    let loss = LinearCrossEntropy {
        soft_cap: op.soft_cap,
        smoothing: op.smoothing,
    };
    HeadOperands {
        vocab_shard: Some((x[3], op.vocabulary)),
        ..head(loss, x, steps)
    }
}
