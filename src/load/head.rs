//! Decides whether a model has its LM head or a score head, and refuses a head that does not fit.

use anyhow::{Result, bail, ensure};

use super::model::Model;
use crate::{
    checkpoint::ScoreConfig,
    config::{Settings, TrainerKind},
};
use ft_data::{LabelMap, ProblemType, Tokenizer, TokenizerAdditions};
use ft_hub::ModelFiles;

/// The size that is assumed for a new classifier until its data has been read.
const ASSUMED_LABELS: usize = 2;

/// The score head in a model's files, and the labels that the data gives it.
#[derive(Clone)]
pub(super) struct HeadChoice {
    pub stored: Option<ScoreConfig>,
    pub labels: Option<LabelMap>,
}

impl HeadChoice {
    pub fn of(files: &ModelFiles) -> Result<Self> {
        let stored = stored_head(files)?;
        let labels = stored.as_ref().filter(|head| !head.is_reward_model());
        Ok(Self {
            labels: labels.map(ScoreConfig::labels),
            stored,
        })
    }

    /// The number of outputs of the score head that `trainer` needs, or `None` for an LM head.
    pub fn num_labels(&self, trainer: TrainerKind) -> Option<usize> {
        let stored = self.stored.as_ref().map(|head| head.names.len());
        let given = self.labels.as_ref().map(|labels| labels.names.len());
        match trainer {
            TrainerKind::Reward => Some(1),
            TrainerKind::Classify => given.or(stored).or(Some(ASSUMED_LABELS)),
            _ => None,
        }
    }

    /// Refuses a stored score head that is not the one that the trainer and its data need.
    pub fn check(&self, settings: &Settings) -> Result<()> {
        let (name, trainer) = (&settings.model_name_or_path, settings.trainer);
        let Some(stored) = &self.stored else {
            return Ok(());
        };
        let (kind, outputs) = (stored.kind(), stored.names.len());
        let Some(needed) = self.num_labels(trainer) else {
            let fitting = match stored.is_reward_model() {
                true => TrainerKind::Reward,
                false => TrainerKind::Classify,
            };
            bail!(
                "{name} is a {kind}, with a score head in place of the LM head that \
                 trainer={trainer} needs: set trainer={fitting}, or use a language model"
            );
        };
        const REMEDY: &str = "A trained head is never replaced: for a new one, start from the \
                              language model that this one was trained from";
        ensure!(
            needed == outputs,
            "{name} has a score head with {outputs} outputs, and trainer={trainer} needs {needed} \
             for this data. {REMEDY}"
        );
        if let (TrainerKind::Classify, Some(own), Some(given)) =
            (trainer, stored.fixed_labels(), &self.labels)
        {
            ensure!(
                own == *given,
                "{name} was trained for {} on the labels {:?}, and the data is for {} on {:?}. {REMEDY}",
                own.problem_type,
                own.names,
                given.problem_type,
                given.names
            );
        }
        Ok(())
    }

    /// Says whether the score head of a model in training is new, and what it leaves unused.
    pub fn log(&self, settings: &Settings, model: &Model) {
        if let (None, Some(outputs)) = (&self.stored, model.decoder.config.num_labels) {
            let noun = if outputs == 1 { "output" } else { "outputs" };
            log::info!("A new score head with {outputs} {noun} takes the LM head's place");
        }
        if let Some(LabelMap { problem_type, .. }) = model.labels
            && problem_type != ProblemType::SingleLabel
            && settings.label_smoothing_factor > 0.0
        {
            log::warn!("label_smoothing_factor has no effect on {problem_type}");
        }
    }
}

/// A model that is trained from scratch has no head yet, whatever config it borrows.
fn stored_head(files: &ModelFiles) -> Result<Option<ScoreConfig>> {
    match files.is_fresh() {
        true => Ok(None),
        false => ScoreConfig::of(files),
    }
}

/// The tokenizer that the settings describe. It knows the labels and the padding token of a stored
/// score head, so that data is read as that head was trained.
pub fn tokenizer(
    settings: &Settings,
    files: &ModelFiles,
) -> Result<(Tokenizer, TokenizerAdditions)> {
    let (mut tokenizer, additions) = Tokenizer::for_settings(files, &settings.data)?;
    if let Some(head) = stored_head(files)? {
        tokenizer = tokenizer.for_score_head(head.fixed_labels(), head.pad_token_id);
    }
    let tokenizer = tokenizer.with_chat_variables(&settings.chat_template_kwargs.0);
    Ok((tokenizer, additions))
}
