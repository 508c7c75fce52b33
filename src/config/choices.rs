//! The words that the settings of the model, the optimiser and the run choose among.

use ft_config::value::choice;

impl RematPolicy {
    /// Whether each FFN runs on a chunk of the tokens at a time.
    pub(crate) fn chunks_ffn(self) -> bool {
        matches!(self, Self::Chunked | Self::Nested | Self::Offloaded)
    }
}

/// Why half precision is refused, wherever it is asked for.
pub(super) const FP16: &str = "is refused, since models such as Gemma overflow fp16";

choice! {
    /// The dtype in which weights are stored.
    pub enum Dtype {
        /// 16 bits, with f32's range.
        Bfloat16 = "bfloat16" | "bf16" | "torch.bfloat16",
        /// 32 bits.
        Float32 = "float32" | "fp32" | "f32" | "torch.float32",
    }
    refused "float16" | "fp16" | "f16" | "half" | "torch.float16" => FP16;
}

choice! {
    /// What a block keeps for the backward pass beside its input, by MaxText's names.
    pub enum RematPolicy {
        /// Every activation is kept, so nothing is recomputed.
        None = "none",
        /// The output of every projection is kept.
        Minimal = "minimal",
        /// The queries, keys and values are kept.
        SaveQkvProj = "save_qkv_proj",
        /// The queries, keys and values are kept in host memory.
        QkvProjOffloaded = "qkv_proj_offloaded",
        /// Only the block's input is kept, so the whole block is recomputed.
        Full = "full",
        /// As `Full`, with each MLP run on a chunk of the tokens at a time.
        Chunked = "chunked",
        /// As `Chunked`, but only some blocks keep their input, and the others' are recomputed too.
        Nested = "nested",
        /// As `Chunked`, with the blocks' inputs kept in host memory.
        Offloaded = "offloaded",
    }
}

choice! {
    /// The rule that updates the weights.
    pub enum Optim {
        /// AdamW with f32 moments.
        AdamW = "adamw_torch_fused" | "adamw_torch" | "adamw_torch_xla" | "adamw_apex_fused" | "paged_adamw_32bit",
        /// AdamW with 8-bit moments.
        AdamW8bit = "adamw_8bit" | "adamw_bnb_8bit" | "paged_adamw_8bit" | "adamw_torch_8bit",
        /// Muon for the layers' matrices, and AdamW for the rest.
        Muon = "muon",
    }
    refused "adafactor" | "adagrad" | "sgd" | "rmsprop" | "lion_8bit" | "lion_32bit" | "adamw_torch_4bit" => "is not supported: use adamw_torch_fused, adamw_8bit or muon";
}

choice! {
    /// One of bitsandbytes' 4-bit types.
    pub enum FourBitType {
        /// NormalFloat, whose values suit normally distributed weights.
        Nf4 = "nf4",
        /// Floats with two exponent bits.
        Fp4 = "fp4",
    }
}

choice! {
    /// A kind of parameter that can be exempt from weight decay.
    pub enum Undecayed {
        /// Biases.
        Bias = "bias" | "biases",
        /// The scales of norms.
        Norm = "norm" | "norms",
        /// Embeddings, and so also a head that is tied to one.
        Embedding = "embedding" | "embeddings",
    }
}

choice! {
    /// When something recurs during a run.
    pub enum Interval {
        /// Not at all.
        Never = "no",
        /// Every so many steps.
        Steps = "steps",
        /// At the end of each epoch.
        Epoch = "epoch",
    }
}

choice! {
    /// When checkpoints are asked for.
    pub enum SaveStrategy {
        /// Not at all.
        Never = "no",
        /// Every `save_steps`.
        Steps = "steps",
        /// At the end of each epoch.
        Epoch = "epoch",
        /// Whenever the evaluation improves.
        Best = "best",
    }
}

choice! {
    /// What is ignored when a generated answer is compared with the expected one.
    pub enum Normalization {
        /// Nothing.
        None = "none",
        /// White space at both ends.
        Strip = "strip",
        /// That, and the kind and amount of white space between words.
        Whitespace = "whitespace",
        /// That, and case.
        Case = "case",
        /// That, ASCII punctuation and English articles, as in SQuAD's evaluation.
        Squad = "squad",
        /// All but the values of the numbers. An answer with no number is compared as under `Case`.
        Numeric = "numeric",
    }
}
