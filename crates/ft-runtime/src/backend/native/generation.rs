//! The CPU kernels of the ops that only generation uses.

use super::{
    arguments::{attend, first},
    kernel::Kernel,
};
use crate::kernels::cpu::{
    attention::Attention,
    matmul::MatmulEngine,
    sample::{self, SampleInputs},
};
use ft_graph::ops::{PagedAttention, Sample};

pub fn paged_attention(PagedAttention(op): PagedAttention, engine: MatmulEngine) -> Kernel {
    Kernel::new(move |x, y| {
        let attention = Attention {
            key_rows: Some(x[4].elements()),
            ..attend(op, engine, x)
        };
        attention.paged(y[0].matrix());
    })
}

pub fn sample(op: Sample) -> Kernel {
    Kernel::new(move |x, y| {
        let inputs = SampleInputs {
            logits: x[0].matrix(),
            settings: x[1].elements(),
            keys: x[2].elements(),
            targets: x[3].elements(),
            entries: x[4].elements(),
            amounts: x[5].elements(),
        };
        let [tokens, logprobs, log_sum_exp, entropies] = first(y);
        for (row, sampled) in sample::sample(op, &inputs).into_iter().enumerate() {
            tokens.elements()[row] = sampled.token;
            logprobs.elements()[row] = sampled.logprob;
            log_sum_exp.elements()[row] = sampled.log_sum_exp;
            entropies.elements()[row] = sampled.entropy;
        }
    })
}
