//! Fits a model's embedding and head to its tokenizer, and chooses the rows that LoRA trains.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

use super::{
    model::{Model, Purpose},
    token_table::TokenTable,
    untrained::untrained_markers,
};
use crate::checkpoint::ScoreConfig;
use ft_data::{ModelLimits, Tokenizer, TokenizerAdditions};
use ft_graph::Shape;
use ft_hub::{ModelFiles, Weights};
use ft_models::{
    DecoderConfig,
    config::set_vocabulary,
    nn::{
        LoraConfig, Method, ModuleLayout, Parameter, ShardAxis, layout::HEAD,
        lora_config::TokenIndices,
    },
};

/// How a run changes the model's vocabulary: the tokens that it adds, and the rows that should
/// train.
#[derive(Clone, Default)]
pub struct Vocabulary<'a> {
    tokenizer: Option<&'a Tokenizer>,
    /// The vocabulary size in the model's files, before any token is added.
    pub stored_size: usize,
    /// The tokens whose embedding and head rows should train under LoRA.
    to_train: BTreeSet<u32>,
    /// Whether the training data is chats, and so has the chat template's special tokens.
    pub trains_on_chats: bool,
    /// The trainable token rows in the checkpoint that the run resumes from.
    pub resumed: Option<TokenIndices>,
}

/// The config of the model in these files, with the vocabulary size of an adapter that resized it,
/// and with any score head that the adapter has.
pub fn model_config(files: &ModelFiles) -> Result<DecoderConfig> {
    let mut json = files.config()?;
    if let Some(adapter) = files.adapter() {
        let size = adapter.vocabulary(DecoderConfig::from_json(&json)?.vocab_size)?;
        set_vocabulary(&mut json, size);
    }
    let head = ScoreConfig::of(files)?;
    DecoderConfig::from_json(&json)?.with_head(head.map(|head| head.names.len()))
}

/// The model's context length, and its vocabulary size once it has rows for the new tokens.
pub fn model_limits(config: &DecoderConfig, additions: &TokenizerAdditions) -> ModelLimits {
    let last = additions.new_tokens.last();
    ModelLimits {
        context: config.context,
        vocabulary: (config.vocab_size).max(last.map_or(0, |&id| id as usize + 1)),
    }
}

impl<'a> Vocabulary<'a> {
    pub fn of(config: &DecoderConfig) -> Self {
        Self {
            stored_size: config.vocab_size,
            ..Self::default()
        }
    }

    /// Marks for training the tokenizer's new tokens, and every row added to reach `size`.
    pub fn add_tokens(
        &mut self,
        tokenizer: &'a Tokenizer,
        additions: &TokenizerAdditions,
        size: usize,
    ) {
        let new_rows = self.stored_size as u32..size as u32;
        self.to_train = new_rows
            .chain(additions.new_tokens.iter().copied())
            .collect();
        self.tokenizer = Some(tokenizer);
    }

    /// Sets `trainable_token_indices` in `lora`, and refuses new tokens that PEFT could not train.
    pub fn choose_token_rows(
        &self,
        lora: &mut LoraConfig,
        config: &DecoderConfig,
        purpose: Purpose,
    ) -> Result<()> {
        let (size, tied) = (config.vocab_size, config.tied);
        let is_training = purpose == Purpose::Training;
        match &self.resumed {
            Some(tokens) => lora.trainable_tokens = tokens.clone(),
            None if is_training => lora.train_tokens(&self.to_train, tied),
            None => {}
        }
        if size > self.stored_size {
            let embedding = lora.layout.embedding();
            ensure!(
                lora.adapts(HEAD).is_none(),
                "the vocabulary must grow for new tokens, which is not supported with LoRA on \
                 `{HEAD}`: take it out of lora_target_modules, or merge the adapter that has it \
                 with `ft export`"
            );
            ensure!(
                !is_training || lora.saves(embedding) || lora.allows_token_rows(embedding, tied),
                "the embedding has new rows to train, and PEFT cannot train single rows beside a \
                 tied `{HEAD}` that trains in full: add `embed_tokens` to lora_modules_to_save, or \
                 remove `{HEAD}` from it"
            );
            let has_last_row = lora.tokens_of(embedding).contains(&(size as u32 - 1));
            ensure!(
                !is_training || lora.saves(embedding) || has_last_row,
                "the checkpoint has no rows for the tokens that are now added. To go on without \
                 them, set train_chat_markers=false"
            );
        }
        lora.check_tokens(size, tied)
    }

    /// Marks for training the chat template's special tokens, if `base` was never trained on them.
    pub fn add_untrained_markers(&mut self, base: &Weights, layout: ModuleLayout) -> Result<()> {
        let is_wanted = self.trains_on_chats && self.resumed.is_none();
        if let Some(tokenizer) = self.tokenizer.filter(|_| is_wanted) {
            let embedding = TokenTable::find([base], layout.embedding())?;
            let head = TokenTable::find([base], HEAD)?;
            (self.to_train).extend(untrained_markers(tokenizer, &embedding, &head)?);
        }
        Ok(())
    }

    /// Logs how the vocabulary grows, which token rows train, and which should but cannot.
    pub fn log_changes(&self, model: &Model, purpose: Purpose) {
        let Some(tokenizer) = self.tokenizer else {
            return;
        };
        let (before, after) = (self.stored_size, model.decoder.config.vocab_size);
        if after > before {
            log::info!("The vocabulary grows from {before} to {after} tokens");
        }
        let (Method::Lora(lora), Purpose::Training) = (&model.method, purpose) else {
            return;
        };
        let (trained, to_train) = (lora.trainable_tokens.all(), &self.to_train);
        if !trained.is_empty() {
            log::info!("Training the rows of {}", tokenizer.list(&trained));
        }
        let frozen = to_train - &trained;
        if !frozen.is_empty() && !lora.saves(lora.layout.embedding()) {
            let reason = match self.resumed {
                Some(_) => "the run began without them; a new run would train them",
                None => {
                    "PEFT cannot train them beside an adapted or saved head that is tied to them"
                }
            };
            log::warn!(
                "the embedding rows of {} stay frozen, since {reason}",
                tokenizer.list(&frozen)
            );
        }
    }
}

/// If the starting adapter has its own frozen embedding or head, as it does after the vocabulary
/// was resized, marks that table to be saved in the new adapter too.
pub fn keep_frozen_tables(model: &mut Model, adapter: &Weights) {
    let Method::Lora(lora) = &model.method else {
        return;
    };
    let dims = [
        model.decoder.config.vocab_size,
        model.decoder.config.hidden_size,
    ];
    let parameters = &mut model.decoder.parameters;
    for module in [lora.layout.embedding(), HEAD] {
        let name = format!("{module}.weight");
        let table = (parameters.iter_mut()).find(|it| it.name == name && !it.saved);
        let Some(table) = table.filter(|_| adapter.contains(&name)) else {
            continue;
        };
        let key = lora.frozen_table_name(module);
        if key == name {
            table.saved = true;
            continue;
        }
        // PEFT expects the whole table under another name. This copy is only saved, never run.
        let copy = Parameter {
            name: key,
            shape: Shape::new(table.shape.dtype, dims),
            saved: true,
            tensor_parallel: Some((0, ShardAxis::Features)),
            ..table.clone()
        };
        parameters.push(copy);
    }
}
