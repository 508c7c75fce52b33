//! Trainable rows of a frozen embedding or head: PEFT's `trainable_token_indices`.
//!
//! The table is held as two parameters: the trainable rows in f32, and all other rows in the frozen
//! type. So only the trainable rows have a gradient and optimizer state, and only distillation copies
//! the table. Token ids are translated to rows of the two parts, stacked with the trainable part on
//! top.

use std::ops::Range;

use candle_core::DType;

use super::{Embedding, Method, Parameter, ParameterRole, Pass, Scope, lora_config::TOKEN_ROWS};
use ft_graph::{Builder, Dot, Primitive, Value, ops::EmbeddingLookup};

/// The trainable rows of one table.
#[derive(Clone, Debug)]
pub struct TokenRows {
    /// The module path of the table, whose `weight` holds the other rows.
    pub module: String,
    /// The token id of each row of `values`.
    pub ids: Vec<u32>,
    pub values: Parameter,
    /// The whole vocabulary in id order, as runs of trainable and of frozen tokens.
    pub segments: Vec<TokenSegment>,
    pub vocabulary: usize,
}

/// A range of token ids whose rows are consecutive in the trainable part or in the frozen part.
#[derive(Clone, Debug, PartialEq)]
pub struct TokenSegment {
    pub tokens: Range<usize>,
    pub trainable: bool,
    /// The row of the range's first token within the trainable or the frozen part.
    pub row: usize,
}

impl TokenRows {
    /// The distinct tokens whose rows the LoRA config trains in the table at `scope`.
    pub(super) fn ids<'m>(scope: &Scope<'_, 'm>) -> &'m [u32] {
        match scope.parameters.method {
            Method::Lora(lora) => lora.tokens_of(&scope.path),
            Method::Frozen | Method::Full => &[],
        }
    }

    /// Declares the trainable rows, if there are any, of the table at `scope`.
    pub(super) fn declare(mut scope: Scope, [vocabulary, width]: [usize; 2]) -> Option<Self> {
        let ids = Self::ids(&scope);
        (!ids.is_empty()).then(|| Self {
            values: scope.declare(TOKEN_ROWS, &[ids.len(), width], ParameterRole::TokenRows),
            module: scope.path,
            ids: ids.into(),
            segments: segments(ids, vocabulary),
            vocabulary,
        })
    }

    /// Embeds `ids`. `frozen` holds the other rows, and its `padding_idx` is a token id.
    pub(super) fn embed(
        &self,
        g: &mut Builder,
        pass: &Pass,
        frozen: &Embedding,
        ids: Value,
    ) -> Value {
        let embedding = |table: &Parameter, trainable| Embedding {
            table: table.clone(),
            scale: frozen.scale,
            padding_idx: frozen.padding_idx.and_then(|id| self.row_of(id, trainable)),
        };
        g.module(&self.module, |g| {
            let rows = self.stacked_rows(g, ids);
            let [zero, count, tokens] =
                [0, self.ids.len(), pass.tokens].map(|number| g.constant(ids, number as f64));
            let is_trainable = g.less(rows, count);

            // Shapes are static, so every token is looked up in both parts (at row 0 in the part
            // that lacks it), and a last lookup picks the right one of the two results.
            let own_rows = g.select(is_trainable, rows, zero);
            let other_rows = g.select(is_trainable, count, rows);
            let other_rows = g.sub(other_rows, count);
            let both = [
                embedding(&self.values, true).forward(g, pass, own_rows),
                embedding(&frozen.table, false).forward(g, pass, other_rows),
            ];
            let both = g.concat(&both, 0);
            let positions = g.primitive(Primitive::Iota(pass.tokens), &[]);
            let offsets = g.select(is_trainable, zero, tokens);
            let picks = g.add(positions, offsets);
            g.apply(EmbeddingLookup::plain(pass.dtype), &[both, picks])
        })
    }

    /// The f32 logits of the whole vocabulary, given those of the frozen rows.
    pub(super) fn logits(
        &self,
        g: &mut Builder,
        pass: &Pass,
        hidden: Value,
        frozen: Value,
    ) -> Value {
        let matmul = Dot {
            transposed: [false, true],
            precision: pass.dtype,
            dtype: DType::F32,
        };
        let values = self.values.value(g);
        let trainable = g.dot(matmul, hidden, values);
        let columns = Vec::from_iter(self.segments.iter().map(|segment| {
            let part = if segment.trainable { trainable } else { frozen };
            g.slice(part, 1, segment.row, segment.tokens.len())
        }));
        g.concat(&columns, 1)
    }

    /// A copy of the whole table, given its frozen rows. In training it is f32, so that its gradient is.
    pub(super) fn whole_table(&self, g: &mut Builder, pass: &Pass, frozen: Value) -> Value {
        let dtype = if pass.training {
            DType::F32
        } else {
            pass.dtype
        };
        let trainable = self.values.value(g);
        let rows = Vec::from_iter(self.segments.iter().map(|segment| {
            let part = if segment.trainable { trainable } else { frozen };
            let rows = g.slice(part, 0, segment.row, segment.tokens.len());
            g.convert(rows, dtype)
        }));
        g.concat(&rows, 0)
    }

    /// The row of token `id` in the trainable or the frozen part, if that part holds it.
    fn row_of(&self, id: u32, trainable: bool) -> Option<u32> {
        let id = id as usize;
        let segment = (self.segments.iter()).find(|segment| segment.tokens.contains(&id))?;
        (segment.trainable == trainable).then(|| (segment.row + id - segment.tokens.start) as u32)
    }

    /// Translates token ids to rows of the trainable part stacked on the frozen part. An id past
    /// the vocabulary marks an ignored target, and is left unchanged.
    pub(super) fn stacked_rows(&self, g: &mut Builder, ids: Value) -> Value {
        let [mut start, mut first_row] = [g.constant(ids, 0.0); 2];
        for segment in self.segments.iter().rev() {
            let above = if segment.trainable { 0 } else { self.ids.len() };
            let Range { start: from, end } = segment.tokens;
            let [from, end, row] =
                [from, end, above + segment.row].map(|number| g.constant(ids, number as f64));
            let is_before_end = g.less(ids, end);
            start = g.select(is_before_end, from, start);
            first_row = g.select(is_before_end, row, first_row);
        }
        let offsets = g.sub(ids, start);
        g.add(first_row, offsets)
    }
}

fn segments(ids: &[u32], vocabulary: usize) -> Vec<TokenSegment> {
    let mut trainable = Vec::from_iter(ids.iter().map(|&id| id as usize).zip(0..));
    trainable.sort_unstable();
    let mut segments: Vec<TokenSegment> = Vec::new();
    let mut push = |tokens: Range<usize>, trainable, row| match segments.last_mut() {
        _ if tokens.is_empty() => {}
        Some(last) if last.trainable == trainable && last.row + last.tokens.len() == row => {
            last.tokens.end = tokens.end;
        }
        _ => segments.push(TokenSegment {
            tokens,
            trainable,
            row,
        }),
    };
    let mut next = 0;
    for (earlier, (id, row)) in trainable.into_iter().enumerate() {
        push(next..id, false, next - earlier);
        push(id..id + 1, true, row);
        next = id + 1;
    }
    push(next..vocabulary, false, next - ids.len());
    segments
}
