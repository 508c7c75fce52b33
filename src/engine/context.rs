//! One rank's share of a micro-batch's tokens under context parallelism.

use anyhow::Result;
use candle_core::{Device, Tensor};

use ft_graph::{
    Feeds, Mesh,
    passes::{CONTEXT_ROWS, context_chunks},
};
use ft_models::nn::{RowKind, feed};

/// A rank's place in its context group.
#[derive(Clone, Copy)]
pub struct ContextShard {
    index: usize,
    ranks: usize,
}

impl ContextShard {
    pub fn of(mesh: Mesh, rank: usize) -> Self {
        Self {
            index: mesh.context_group().index(rank),
            ranks: mesh.context,
        }
    }

    /// This rank's feeds, from the model's and the objective's feeds for all of the `tokens`. Every
    /// rank keeps all the images.
    pub fn feeds(self, tokens: usize, mut model: Feeds, mut objective: Feeds) -> Result<Feeds> {
        if self.ranks > 1 {
            let chunks = context_chunks(tokens, self.ranks, self.index).into_iter();
            let rows = Tensor::from_iter(chunks.flatten().map(|row| row as u32), &Device::Cpu)?;
            let of_model = model.iter_mut().filter(|(name, _)| is_per_token(name));
            for (_, feed) in of_model.chain(&mut objective) {
                *feed = feed.index_select(&rows, 0)?;
            }

            // These two feeds hold indices of tokens, which must now count this rank's alone.
            let (all, own) = (tokens as u32, rows.elem_count() as u32);
            model.insert(feed::TOKEN_INDICES, Tensor::arange(0, own, &Device::Cpu)?);
            if let Some(sources) = model.get_mut(feed::ROW_SOURCES) {
                let renumber = |(row, source): (u32, u32)| {
                    source.checked_sub(all).map_or(row, |image| own + image)
                };
                *sources =
                    Tensor::from_iter((0..).zip(sources.to_vec1()?).map(renumber), &Device::Cpu)?;
            }
            model.insert(CONTEXT_ROWS, rows);
        }
        model.extend(objective);
        Ok(model)
    }
}

/// Whether a feed of the model has a row for each token.
fn is_per_token(name: &str) -> bool {
    let names = [
        feed::INPUT_IDS,
        feed::POSITION_IDS,
        feed::CAUSAL_SPANS,
        feed::EXAMPLE_LENGTHS,
        feed::MROPE_TABLE,
        feed::ROW_SOURCES,
        RowKind::Tokens.spans(),
        RowKind::Tokens.dropout_keys(),
    ];
    names.contains(&name)
}
