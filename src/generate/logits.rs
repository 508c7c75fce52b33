//! The logits of a whole sequence, from one forward pass without a KV cache.

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::{request::check_prompt, runner::find_damage};
use crate::engine::{Engine, packed_tokens::PackedTokens, programs::Task};
use ft_data::Prompt;

/// The logits that follow each of a sequence's tokens. Every rank must call it with the same sequence.
pub fn logits(engine: &mut Engine, sequence: impl Into<Prompt>) -> Result<Tensor> {
    let (sequence, decoder) = (sequence.into(), &engine.model.decoder);
    check_prompt(&sequence, &decoder.config)?;
    let (length, mut packed) = (sequence.input_ids.len(), PackedTokens::default());
    packed.push(&decoder.config, &sequence, 0..length, 0);
    let shape = packed.size().bucket_without_targets(&engine.model);
    let feeds = packed.finish(decoder, shape, length)?;
    engine.ensure_rope_tables(length)?;
    let program = engine.program(Task::Logits, shape)?;
    let outputs = engine.run(program, &feeds)?;
    engine.backend.finish()?;
    let logits = outputs[0].to_device(&Device::Cpu)?.narrow(0, 0, length)?;
    match logits.sum_all()?.to_scalar::<f32>()?.is_finite() {
        true => Ok(logits),
        false => Err(find_damage(engine, [(program, &feeds)])),
    }
}
