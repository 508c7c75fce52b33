use candle_core::DType;

use ft_graph::{Builder, Shape, Value};

/// The names of the graph inputs (feeds) that layers read. Each is a vector of u32 unless noted.
pub mod feed {
    pub const INPUT_IDS: &str = "input_ids";
    pub const POSITION_IDS: &str = "position_ids";
    /// For each token, the row of the KV cache that its key and value are written to.
    pub const SLOT_MAPPING: &str = "slot_mapping";
    /// The row of the KV cache that holds each of the keys that the spans count.
    pub const KEY_ROWS: &str = "key rows";
    /// For each token, the recurrent state that its sequence goes on from, and the one that it
    /// leaves. A sequence starts afresh if there is no state with the first index.
    pub const STATE_SLOTS: &str = "state slots";
    /// The spans of a mask that is causal even among tokens that otherwise attend both ways.
    pub const CAUSAL_SPANS: &str = "causal spans";
    /// The index in the batch of each token that has a target.
    pub const TARGET_ROWS: &str = "target rows";
    /// An f32 column with the number of tokens in each token's example.
    pub const EXAMPLE_LENGTHS: &str = "example lengths";
    /// An f32 matrix with the pixels of one image patch in each row.
    pub const PIXEL_VALUES: &str = "pixel_values";
    /// For each patch, its position within its image.
    pub const PATCH_POSITIONS: &str = "patch positions";
    /// For each patch, the index of the image token that it is pooled into, over all images.
    pub const PATCH_TOKENS: &str = "patch tokens";
    /// For each patch, its own index.
    pub const PATCH_INDICES: &str = "patch indices";
    /// An f32 matrix with the cosines and then the sines of each patch's 2D RoPE.
    pub const PATCH_ROPE_TABLE: &str = "patch rope table";
    /// The attention spans of the tower layers in which a patch sees only its own window.
    pub const WINDOW_SPANS: &str = "window spans";
    /// For each token, its own index.
    pub const TOKEN_INDICES: &str = "token indices";
    /// An f32 matrix with the cosines and then the sines of each token's M-RoPE.
    pub const MROPE_TABLE: &str = "mrope table";
    /// For each token, its row among the batch's token embeddings followed by its image embeddings.
    pub const ROW_SOURCES: &str = "row sources";
}

/// What one row of a pass's activations is. It selects the feeds of attention spans and dropout
/// keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum RowKind {
    Tokens,
    Patches,
    /// The tokens that have a target, which alone go on after the last attention layer.
    Targets,
    /// The image tokens that a projector makes of the patches.
    ImageTokens,
}

impl RowKind {
    /// The name of the feed that holds the attention mask, as the span of keys that each row
    /// attends to. [`Attention`](ft_graph::ops::Attention) describes the format.
    pub fn spans(self) -> &'static str {
        match self {
            Self::Patches => "patch spans",
            Self::Tokens | Self::Targets | Self::ImageTokens => "spans",
        }
    }

    /// The name of the feed that holds the random key from which each row's dropout masks are
    /// drawn.
    pub fn dropout_keys(self) -> &'static str {
        [
            "dropout keys",
            "patch dropout keys",
            "target dropout keys",
            "image token dropout keys",
        ][self as usize]
    }
}

/// The static sizes and modes of one forward pass: of a packed batch of tokens through the decoder,
/// or of its image patches through the vision tower.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Pass {
    pub rows: RowKind,
    /// The number of rows in the activations.
    pub tokens: usize,
    /// If set, only this many rows, the [`feed::TARGET_ROWS`], go through the last FFN and the
    /// head.
    pub targets: Option<usize>,
    /// The number of tokens that the batch's images become, blank ones included.
    pub image_tokens: usize,
    /// Whether each token has its own row of [`feed::MROPE_TABLE`] in place of a position.
    pub mrope: bool,
    /// The type of activations.
    pub dtype: DType,
    /// The length of the RoPE tables, which exceeds every position id.
    pub positions: usize,
    /// Whether dropout applies.
    pub training: bool,
    /// Whether LoRA adapters apply. With them off, each linear layer is the base model's.
    pub adapter: bool,
    /// The KV cache that attention reads and updates, in generation.
    pub kv_cache: Option<KvCache>,
    /// With a KV cache, the length of [`feed::KEY_ROWS`]. Otherwise the number of tokens, with a
    /// shared prefix counted once for each example that has it.
    pub keys: usize,
    /// Whether each FFN runs on a chunk of the rows at a time, so that its wide activations are small.
    pub chunks_ffn: bool,
    /// If the rows are such a chunk, the index of the first and the number of rows in all.
    pub chunk: Option<(usize, usize)>,
}

/// The capacity of the KV cache. Each layer declares its own tensors for it in
/// [`TokenMixer::cache`](super::TokenMixer::cache).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KvCache {
    /// The number of tokens whose keys and values fit, over all sequences.
    pub rows: usize,
    /// The number of recurrent states that fit, each of one sequence.
    pub states: usize,
}

impl Pass {
    /// The pass of the last FFN and the head, which is over the target rows if `targets` is set.
    pub fn ending(&self) -> Self {
        self.targets.map_or(*self, |tokens| Self {
            rows: RowKind::Targets,
            tokens,
            targets: None,
            ..*self
        })
    }

    /// The vision tower's pass over this batch's images, with `per_token` patches for a token.
    pub fn over_patches(&self, per_token: usize) -> Self {
        Self {
            rows: RowKind::Patches,
            tokens: self.image_tokens * per_token,
            targets: None,
            kv_cache: None,
            ..*self
        }
    }

    /// The pass over the image tokens, for a projector's layers after it has merged the patches.
    pub fn merged(&self) -> Self {
        Self {
            rows: RowKind::ImageTokens,
            tokens: self.image_tokens,
            ..*self
        }
    }

    /// Concatenates the features of each image token's patches, which must be adjacent rows.
    pub fn merge(&self, g: &mut Builder, features: Value) -> Value {
        let width = g.shape(features).elements() / self.image_tokens;
        g.reshape(features, &[self.image_tokens, width])
    }

    /// Declares the feed `name`, with one u32 for each row.
    pub fn per_token(&self, g: &mut Builder, name: &str) -> Value {
        let Some((first, all)) = self.chunk else {
            return g.feed(name, Shape::new(DType::U32, [self.tokens]));
        };
        let feed = g.feed(name, Shape::new(DType::U32, [all]));
        g.slice(feed, 0, first, self.tokens)
    }

    /// Emits `ffn`, which must treat each row of `x` by itself, on all rows or on each chunk in turn.
    pub(super) fn by_chunks(
        &self,
        g: &mut Builder,
        x: Value,
        ffn: impl Fn(&mut Builder, &Self, Value) -> Value,
    ) -> Value {
        const CHUNKS: usize = 16;
        let unit = (self.tokens / 4).next_power_of_two().min(128);
        let length = self.tokens.div_ceil(CHUNKS).next_multiple_of(unit);
        if !self.chunks_ffn || length >= self.tokens {
            return ffn(g, self, x);
        }
        let chunks = Vec::from_iter((0..self.tokens).step_by(length).map(|first| {
            let pass = Self {
                tokens: length.min(self.tokens - first),
                chunk: Some((first, self.tokens)),
                ..*self
            };
            let rows = g.slice(x, 0, first, pass.tokens);
            ffn(g, &pass, rows)
        }));
        g.concat(&chunks, 0)
    }

    /// The table and the positions with which RoPE applies the model's rotary embedding `index`,
    /// which rotates `width` elements of a head.
    pub(crate) fn rope(&self, g: &mut Builder, index: usize, width: usize) -> [Value; 2] {
        let fed = match self.rows {
            RowKind::Patches => Some((feed::PATCH_ROPE_TABLE, feed::PATCH_INDICES)),
            _ => (self.mrope).then_some((feed::MROPE_TABLE, feed::TOKEN_INDICES)),
        };
        // Positions on several axes come as a table with one row for each row of the pass.
        if let Some((table, indices)) = fed {
            let table = g.feed(table, Shape::new(DType::F32, [self.tokens, width]));
            return [table, self.per_token(g, indices)];
        }
        let shape = Shape::new(DType::F32, [self.positions, width]);
        let table = g.state(&rope_table_name(index), shape);
        [table, self.per_token(g, feed::POSITION_IDS)]
    }
}

/// The name of the backend state that holds the cosines and sines of rotary embedding `index`.
pub fn rope_table_name(index: usize) -> String {
    format!("rope table {index}")
}
