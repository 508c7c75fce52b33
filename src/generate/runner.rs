//! Runs a scheduled pass on the backend: one program through the layers, and one that samples.
//!
//! Programs hold collectives, so all ranks run the same ones with the same shapes, and a rank with
//! fewer tokens runs padding.

use std::fmt;

use anyhow::{Result, anyhow};
use candle_core::{Device, Tensor};

use super::{
    block_pool::SCRATCH_ROW,
    ranks::{all_reduce_max, from_first_of_group},
    request::TokenLogprob,
    sampler::{self, SampleRow},
    scheduler::Chunk,
    sequence::Sequence,
    state_pool::SCRATCH_STATE,
};
use crate::engine::{
    Engine,
    micro_batch::BatchShape,
    packed_tokens::PackedTokens,
    programs::{SampleShape, Task},
};
use ft_graph::Feeds;
use ft_models::nn::feed;
use ft_runtime::backend::{Probe, Program};

/// The most logits that exist at once. More rows are sampled in several runs.
pub const MAX_LOGITS: usize = 1 << 25;
/// The shortest table of the rows that a pass attends to, and of the logits that it adjusts.
const SHORTEST_TABLE: usize = 1024;

/// One model's pass over some chunks of the running sequences.
pub struct PassRunner<'a> {
    pub engine: &'a mut Engine,
    pub model: usize,
    /// The number of the model's tokens that may be sampled.
    pub vocabulary: usize,
    /// The rows of the hidden states, which are at least the usual pass's tokens.
    pub hidden_rows: usize,
}

impl PassRunner<'_> {
    /// Fills the KV cache for the chunks, and gives each sequence its scored and sampled tokens.
    /// Every rank must call it.
    pub fn run(&mut self, chunks: &[Chunk], sequences: &mut [Sequence]) -> Result<()> {
        let config = &self.engine.served(self.model).decoder.config;
        let columns = config.vocab_size;
        let (mut packed, mut key_rows) = (PackedTokens::default(), Vec::new());
        let (mut rows, mut owners) = (Vec::new(), Vec::new());
        for chunk in chunks {
            let (sequence, tokens) = (&sequences[chunk.sequence], &chunk.tokens);
            for position in sequence.outputs_in(tokens) {
                let hidden = packed.len() + position - tokens.start;
                rows.push(SampleRow::new(sequence, position, hidden, columns));
                owners.push(chunk.sequence);
            }
            packed.push(config, &sequence.tokens, tokens.clone(), key_rows.len());
            key_rows.extend_from_slice(sequence.table.rows());
        }
        let size = packed.size();
        let own = [size.tokens, size.image_tokens, key_rows.len(), rows.len()];
        let [tokens, image_tokens, keys, most_rows] = all_reduce_max(self.engine, own)?;
        if tokens == 0 {
            return Ok(());
        }
        let shape = BatchShape::new(tokens, image_tokens);
        let forward = self.forward(chunks, packed, key_rows, shape, keys)?;

        let at_once = 1 << (MAX_LOGITS / columns).max(1).ilog2();
        for first in (0..most_rows).step_by(at_once) {
            let part = first.min(rows.len())..rows.len().min(first + at_once);
            let outputs = self.sample(&rows[part.clone()], &forward)?;
            for (&owner, output) in owners[part].iter().zip(outputs) {
                sequences[owner].accept(output);
            }
        }
        self.engine.backend.finish()
    }

    /// Launches the layers on at least `shape`'s tokens and this many `keys`. Returns what it ran.
    fn forward(
        &mut self,
        chunks: &[Chunk],
        packed: PackedTokens,
        mut key_rows: Vec<u32>,
        shape: BatchShape,
        keys: usize,
    ) -> Result<(Program, Feeds)> {
        let (model, cpu) = (self.engine.served(self.model), &Device::Cpu);
        let shape = shape.bucket_for_decoding(model);
        let mut feeds = packed.finish(&model.decoder, shape, key_rows.len())?;
        // The padding is one more sequence, all of whose keys are the scratch row.
        key_rows.resize(table_length(keys + shape.tokens), SCRATCH_ROW);
        let (mut written, mut states) = (Vec::new(), Vec::new());
        for chunk in chunks {
            written.extend_from_slice(&chunk.rows);
            states.resize(written.len(), chunk.states);
        }
        written.resize(shape.tokens, SCRATCH_ROW);
        states.resize(shape.tokens, [u32::MAX, SCRATCH_STATE]);
        self.hidden_rows =
            (self.engine).ensure_hidden_states(self.hidden_rows.max(shape.tokens))?;
        let task = Task::Decode {
            keys: key_rows.len(),
            hidden_rows: self.hidden_rows,
        };
        feeds.extend([
            (feed::KEY_ROWS, Tensor::new(key_rows, cpu)?),
            (
                feed::TOKEN_INDICES,
                Tensor::arange(0, shape.tokens as u32, cpu)?,
            ),
            (feed::SLOT_MAPPING, Tensor::new(written, cpu)?),
            (
                feed::STATE_SLOTS,
                Tensor::from_slice(states.as_flattened(), (shape.tokens, 2), cpu)?,
            ),
        ]);
        let program = self.engine.program_of(self.model, task, shape)?;
        self.engine.run(program, &feeds)?;
        Ok((program, feeds))
    }

    fn sample(
        &mut self,
        rows: &[SampleRow],
        forward: &(Program, Feeds),
    ) -> Result<Vec<TokenLogprob>> {
        let (engine, vocabulary) = (&mut *self.engine, self.vocabulary);
        let [most, entries, wants_logits] = all_reduce_max(engine, sampler::sizes(rows))?;
        let model = engine.served(self.model);
        let columns = model.decoder.config.vocab_size;
        let length = model.buckets.round_decoding(most);
        let shape = SampleShape {
            hidden_rows: self.hidden_rows,
            entries: table_length(entries),
            vocabulary: vocabulary.min(columns),
            returns_logits: wants_logits > 0,
        };
        let feeds = sampler::feeds(rows, columns, [length, shape.entries])?;
        let program =
            engine.program_of(self.model, Task::Sample(shape), BatchShape::new(length, 0))?;
        let outputs = engine.run(program, &feeds)?;
        engine.backend.finish()?;
        let tokens = sampler::read(rows, &outputs, vocabulary)?;
        let is_damaged = tokens.iter().any(|it| !it.logprob.is_finite());
        if all_reduce_max(engine, [is_damaged.into()])? != [0] {
            return Err(find_damage(
                engine,
                [(forward.0, &forward.1), (program, &feeds)],
            ));
        }
        // Ranks whose logits differ in the last bit could pick different tokens.
        from_first_of_group(engine, tokens)
    }
}

/// Rounds a table's length up to a power of four. Padding a table is cheap, and a program is not.
fn table_length(entries: usize) -> usize {
    let bits = entries.max(SHORTEST_TABLE).next_power_of_two().ilog2();
    1 << bits.next_multiple_of(2)
}

/// Runs programs again to name the first op that gave a NaN or an infinity. Every rank must call it.
pub fn find_damage<'a>(
    engine: &mut Engine,
    runs: impl IntoIterator<Item = (Program, &'a Feeds)>,
) -> anyhow::Error {
    let probe = |(program, feeds)| engine.backend.run(program, feeds, Probe::NonFinite).err();
    let cause = runs.into_iter().find_map(probe);
    (cause.unwrap_or_else(|| anyhow!("they overflowed"))).context(NonFiniteLogits)
}

/// The context of an error that every rank raises together, after which the engine can go on.
#[derive(Debug)]
pub struct NonFiniteLogits;

impl fmt::Display for NonFiniteLogits {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the model's logits are not finite, so its weights are damaged")
    }
}
