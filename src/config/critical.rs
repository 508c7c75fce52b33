//! Which settings decide a run's result, and so may not change when it is resumed.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::{KEYS, SaveStrategy, Settings, names::among};

/// The sections whose keys do not affect the result, except for those in [`WHEN_RANKED`] and
/// [`WHEN_ANSWERS_RANK`].
const FREE_SECTIONS: [&str; 6] = [
    "Evaluation",
    "Output",
    "Checkpoints",
    "Hub",
    "Hardware and memory",
    "Several devices",
];
/// Keys that affect the result only when evaluations pick the best checkpoint or stop the run
/// early.
const WHEN_RANKED: &str = "eval_strategy eval_delay load_best_model_at_end early_stopping_patience \
    early_stopping_threshold eval_packing eval_max_length num_generations_eval";
/// Keys that affect the result only when generated answers rank the evaluations.
const WHEN_ANSWERS_RANK: &str =
    "eval_answer_pattern eval_answer_normalization sample_max_new_tokens";
/// Keys that affect the result only with `load_in_4bit`.
const WHEN_4_BIT: &str = "bnb_4bit_quant_type use_bnb_nested_quant";
/// Keys that are not compared directly. What they determine is compared instead: the run's length,
/// the batch size and the tokens.
const DERIVED: &str = "max_steps num_train_epochs per_device_train_batch_size \
    gradient_accumulation_steps global_batch_size eval_packing template_date \
    precompute_ref_log_probs generation_batch_size steps_per_generation reward_timeout python";
/// Keys that say where the model and the data come from. They may change on resume if the weights
/// and the tokens do not.
const SOURCES: &str = "model_name_or_path model_revision dataset_name dataset_config \
    dataset_revision dataset_train_split dataset_test_split datasets test_split_size \
    dataset_text_field dataset_columns skip_bad_rows chat_template_path train_chat_markers \
    drop_unwritten_reasoning drop_unwritten_tools teacher_model_name_or_path teacher_model_revision";
const BATCH: &str = "per_device_train_batch_size × gradient_accumulation_steps";

/// The values of the settings that affect a run's result, by key. Checkpoints store them, so that
/// resuming can refuse a change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CriticalSettings(Map<String, Value>);

impl CriticalSettings {
    /// Describes each setting that differs in `now` and would change the result, one to a line.
    pub fn decisive_changes(&self, now: &Self) -> Vec<String> {
        // A `debug:` model is generated into the run's folder before its weights could be compared,
        // so its name must not change.
        let is_made = |value: &Value| {
            value
                .as_str()
                .is_some_and(|name| name.starts_with("debug:"))
        };
        self.changes(now, |name, value| !among(SOURCES, name) || is_made(value))
    }

    /// Whether `settings` give the same number of rows in a step as the stored values.
    pub fn has_batch_of(&self, settings: &Settings) -> bool {
        self.0.get(BATCH) == Some(&settings.batch_rows().into())
    }

    /// Describes each changed key that names the model or the data, one to a line.
    pub fn source_changes(&self, now: &Self) -> Vec<String> {
        self.changes(now, |name, _| among(SOURCES, name))
    }

    fn changes(&self, now: &Self, counts: impl Fn(&str, &Value) -> bool) -> Vec<String> {
        // A checkpoint from an older version lacks the newer keys, and behaved as their defaults
        // do.
        let defaults = Settings::default().critical();
        let show = |value: &Value| match value {
            Value::Null => "unset".into(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        };
        let change = |(name, after): (&String, &Value)| {
            let before = self.0.get(name).or(defaults.0.get(name))?;
            let whose = if name == BATCH {
                "the batch of devices × "
            } else {
                ""
            };
            (before != after && counts(name, after)).then(|| {
                format!(
                    "{whose}{name} was {}, and is now {}",
                    show(before),
                    show(after)
                )
            })
        };
        let changed = now.0.iter().filter_map(change);
        // Another trainer has other defaults, which are not changes that the user made.
        match now.0.get_key_value("trainer").and_then(change) {
            Some(trainer) => vec![trainer],
            None => changed.collect(),
        }
    }
}

impl Settings {
    /// The name under which a run's folder keeps its settings.
    pub const FILE: &str = "settings.yaml";

    /// The rows in one optimiser step.
    pub fn batch_rows(&self) -> usize {
        let own =
            (self.per_device_train_batch_size).saturating_mul(self.gradient_accumulation_steps);
        self.global_batch_size.unwrap_or(own)
    }

    /// The values that affect the result. Every key is included unless it is known not to.
    pub fn critical(&self) -> CriticalSettings {
        let ranking = self.ranking();
        let mut values = Map::new();
        for key in KEYS.iter() {
            let counts = match among(WHEN_RANKED, key.name) {
                _ if !self.trainer.has_key(key.name) => false,
                true => ranking.is_some(),
                false if key.name == "pad_token" => self.trainer.has_score_head(),
                false if among(WHEN_ANSWERS_RANK, key.name) => self.ranks_by_answers(),
                false if among(WHEN_4_BIT, key.name) => self.load_in_4bit.get(),
                false => !FREE_SECTIONS.contains(&key.section) && !among(DERIVED, key.name),
            };
            if counts {
                values.insert(key.name.into(), (key.get)(self));
            }
        }
        values.insert(BATCH.into(), self.batch_rows().into());
        if self.trainer.has_rewards() {
            let completions = self.generation_batch_size().into();
            values.insert("generation_batch_size".into(), completions);
            // A checkpoint counts in batches how much of its generation batch is used.
            let batches = self.batches_per_step().into();
            values.insert("gradient_accumulation_steps".into(), batches);
        }
        if self.loss_depends_on_batches() {
            let rows = self.device_batch_size().into();
            values.insert("per_device_train_batch_size".into(), rows);
        }
        let metric = ranking.clone().map(|(metric, rises)| {
            format!("the {} {metric}", if rises { "highest" } else { "lowest" })
        });
        values.insert("metric_for_best_model".into(), metric.into());
        if ranking.is_some() {
            values.insert("eval_steps".into(), self.eval_interval().into());
        }
        CriticalSettings(values)
    }

    /// The first of `output_dir`, `output_dir-2`, `output_dir-3`... that is absent or holds this run.
    pub(super) fn numbered_folder(&self, read: impl Fn(&Path) -> Option<Self>) -> PathBuf {
        let mut folder = self.output_dir.clone();
        for number in 2.. {
            let earlier = || read(&folder.join(Self::FILE));
            if !folder.exists() || earlier().is_some_and(|earlier| self.continues(&earlier)) {
                break;
            }
            folder = format!("{}-{number}", self.output_dir.display()).into();
        }
        folder
    }

    /// Whether these settings repeat or lengthen an `earlier` run, as far as the settings alone can
    /// tell.
    fn continues(&self, earlier: &Self) -> bool {
        let [before, now] = [earlier, self].map(|run| match run.max_steps {
            1.. => (true, run.max_steps as f64),
            _ => (false, run.num_train_epochs),
        });
        let can_go_on = earlier.save_strategy != SaveStrategy::Never && !earlier.save_only_model;
        earlier.critical() == self.critical()
            && earlier.wants_evaluation() == self.wants_evaluation()
            && (now == before || (can_go_on && now.0 == before.0 && now.1 > before.1))
    }
}
