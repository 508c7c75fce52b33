//! From a data set's files to batches of tokens with a loss mask.
//!
//! [`Data::prepare`] makes one parallel pass before the first step:
//!
//! 1. [`source`] finds the files and parses their rows.
//! 2. `format` reads each row as text, a prompt with its completion, a chat, or token ids.
//! 3. `ingest` tokenises the row and computes its loss mask, using `tokenizer`, `chat` and `image`.
//! 4. `store` keeps the result in temporary files.
//!
//! For a [`DataTask`] other than SFT, a row also has a label, and may give two examples. `labels`
//! turns a classifier's label column into its [`LabelMap`]. A prompt to sample from keeps its whole
//! row for the reward functions: see `reward_row`.
//!
//! With [`Data::prepare_on`], the [`Ranks`] of a job divide that pass among them.
//!
//! A [`Dataset`] then serves the examples, packed or not, in an order that depends only on the seed
//! and the epoch. Images are checked in that pass, and decoded with their batch. Token shards for
//! pre-training are read on demand and need no such pass: see `tokens`.

mod bundled;
mod chat;
mod counts;
mod dataset;
mod disk;
mod example;
mod format;
mod image;
mod ingest;
mod labels;
mod limits;
pub mod memory;
mod numpy_shuffle;
mod prepare;
mod prompter;
mod ranks;
mod reward_row;
mod row;
mod row_note;
mod scoring;
mod settings;
mod shuffle;
pub mod source;
mod store;
mod task;
#[cfg(test)]
mod tests;
mod token_list;
mod tokenizer;
mod tokens;
mod torch_shuffle;
mod truncation;
pub mod vqa;

pub use bundled::BundledData;
pub use chat::{
    CALL_ID_LENGTH, ChatRequest, Message, Reply, ReplyParser, ToolCall, ToolChoice, text_of,
};
pub use counts::{AffectedRows, Counts};
pub use dataset::{Batch, DataParallelShard, Dataset, Position};
pub use example::Example;
pub use format::{
    ALPACA_INSTRUCTION, ALPACA_RESPONSE, ColumnSources, IGNORED_LABEL, PromptRules, RowSamples,
    TextPrompt,
};
pub use image::{Image, Processor, Prompt};
pub use limits::{ModelLimits, PACKED_WIDTH, PromptTooLong};
pub use prepare::{Data, Rows};
pub use prompter::Prompter;
pub use ranks::{Answer, Call, Ranks};
pub use row::cell::same_name;
pub use scoring::{ScoredInput, ScoringPrompter};
pub use settings::{
    DataConfig, DataFiles, DataSettings, DatasetEntry, Packing, Sampling, Truncation,
};
pub use task::{DataTask, Label, LabelMap, ProblemType, TaskOptions};
pub use tokenizer::{
    DecodeStream, QWEN_WORDS, QWEN3_5_WORDS, Tokenizer, TokenizerAdditions, TokenizerTrainer,
};
pub use tokens::{ShardHash, WrittenSplit, first_texts, write_shards};
