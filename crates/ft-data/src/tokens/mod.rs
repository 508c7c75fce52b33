//! Token data for pre-training. Any row can be read by its index, and none is read before it is
//! needed.
//!
//! `find` sorts a folder's or a bucket's shards into splits. `npy` and `webdataset` read those as a
//! `corpus`, and `text` makes a corpus from any other data. `windows` cuts a corpus into rows, and
//! `lanes` orders the rows of tar shards. `hash` detects changed shards on resume, and `write` is
//! `ft tokenize`.

mod corpus;
mod file;
mod find;
mod hash;
mod lanes;
mod npy;
mod shard;
#[cfg(test)]
mod tests;
mod text;
mod webdataset;
mod windows;
mod write;

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::ingest::{MixtureMember, mixture};
use crate::limits::ModelLimits;
use crate::settings::DataConfig;
use crate::source::Slice;
use crate::task::DataTask;
use crate::tokenizer::Tokenizer;
use corpus::{Corpus, SYNTHETIC};
use find::Shards;
pub use hash::ShardHash;
pub use lanes::EpochPass;
pub use text::first_texts;
pub use windows::Windows;
pub use write::{WrittenSplit, write_shards};

/// A run's token data, not yet opened.
pub(super) struct TokenData<'a> {
    kind: TokenDataKind,
    settings: &'a DataConfig,
    tokenizer: &'a Tokenizer,
    limits: ModelLimits,
}

enum TokenDataKind {
    Shards(Shards),
    Synthetic,
    /// Rows or text files that `token_stream` joins into one run of tokens.
    Text,
}

impl<'a> TokenData<'a> {
    /// The token data that the settings name, or `None` if their data has one example in each row.
    pub fn find(
        settings: &'a DataConfig,
        tokenizer: &'a Tokenizer,
        limits: ModelLimits,
    ) -> Result<Option<Self>> {
        settings.check_task()?;
        let data = &settings.data;
        let name = data.dataset_name.as_deref();
        let kind = match name.map(Shards::find).transpose()?.flatten() {
            Some(shards) => TokenDataKind::Shards(shards),
            None if name == Some(SYNTHETIC) => TokenDataKind::Synthetic,
            None if data.token_stream => TokenDataKind::Text,
            None => return Ok(None),
        };
        ensure!(
            settings.task == DataTask::LanguageModeling,
            "token shards have no labels, so they cannot train trainer={}; use `ft train`",
            settings.task.trainer()
        );
        text::refuse_masks(data)?;
        if let TokenDataKind::Shards(shards) = &kind {
            shards.check_tokenizer(tokenizer)?;
        }
        Ok(Some(Self {
            kind,
            settings,
            tokenizer,
            limits,
        }))
    }

    /// The training windows and, if the run evaluates, the evaluation windows: the test split, or
    /// else the last rows of the training split.
    pub fn splits(&self) -> Result<(Windows, Option<Windows>)> {
        let (train, data) = (self.train()?, &self.settings.data);
        if !self.settings.evaluates {
            return Ok((train, None));
        }
        if let Some(test) = self.test()? {
            return Ok((train, Some(test)));
        }
        ensure!(
            data.eval_max_length
                .is_none_or(|it| Some(it) == data.max_length),
            "there is no test split, and rows that are held out of token data are as long as the \
             others: unset eval_max_length"
        );
        let rows = train.rows();
        let kept = rows - mixture::held_out(rows, data.test_split_size)?;
        Ok((train.select(0..kept), Some(train.select(kept..rows))))
    }

    /// Every row of the training split.
    pub fn train(&self) -> Result<Windows> {
        let data = &self.settings.data;
        match &self.kind {
            TokenDataKind::Shards(shards) => {
                self.sliced(shards, &data.dataset_train_split, data.max_length)
            }
            TokenDataKind::Text => {
                self.text(MixtureMember::for_training(self.settings)?, data.max_length)
            }
            TokenDataKind::Synthetic => {
                let width = data.max_length.unwrap_or(self.limits.packed_width()) + 1;
                let corpus = Corpus::synthetic(SYNTHETIC, width as u64, self.settings.order_seed());
                Windows::new(Arc::new(corpus), data.max_length, self.limits)
            }
        }
    }

    /// The test split, if there is one.
    pub fn test(&self) -> Result<Option<Windows>> {
        let data = &self.settings.data;
        let length = data.eval_max_length.or(data.max_length);
        match &self.kind {
            TokenDataKind::Shards(shards) => (shards.test_split(&data.dataset_test_split))
                .map(|split| self.sliced(shards, split, length)),
            TokenDataKind::Text => Some(MixtureMember::for_evaluation(self.settings)?)
                .filter(|members| !members.is_empty())
                .map(|members| self.text(members, length)),
            TokenDataKind::Synthetic => None,
        }
        .transpose()
    }

    fn text(&self, members: Vec<MixtureMember>, length: Option<usize>) -> Result<Windows> {
        let (data, vocabulary) = (&self.settings.data, self.limits.vocabulary);
        let corpus = text::corpus(members, data, self.tokenizer, vocabulary)?;
        Windows::new(Arc::new(corpus), length, self.limits)
    }

    fn sliced(&self, shards: &Shards, split: &str, length: Option<usize>) -> Result<Windows> {
        let slices = Slice::parse_sum(split)?;
        ensure!(
            slices.len() == 1,
            "splits of token shards cannot be added, as in `{split}`: name one"
        );
        let corpus = shards.open(&slices[0].split, self.limits.vocabulary)?;
        let all = Windows::new(Arc::new(corpus), length, self.limits)?;
        let windows = all.select(slices[0].rows(|| Ok(all.rows()))?);
        ensure!(
            windows.rows() > 0,
            "the split `{split}` selects none of {} rows; widen the slice",
            all.rows()
        );
        Ok(windows)
    }
}
