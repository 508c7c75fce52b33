//! The rewards of GRPO and RLOO: built-in rules, users' Python functions and a reward model.
//!
//! | Module | Job |
//! |---|---|
//! | `entry`, `call` | Read `reward_funcs` |
//! | `completion`, `response_template`, `response_content` | Decode a completion, and shape it as TRL does |
//! | `rule`, `number` | The rewards that need no Python |
//! | `accuracy`, `grading.py` | TRL's rewards that need math-verify |
//! | `python`, `functions.py` | Users' functions |
//! | `worker`, `worker.py` | The Python process |
//! | `model` | The reward model |

mod accuracy;
mod call;
mod completion;
mod entry;
mod model;
mod number;
mod python;
mod response_content;
mod response_template;
mod rule;
#[cfg(test)]
mod tests;
mod worker;

use std::{collections::BTreeMap, fs};

use anyhow::{Context, Result, anyhow, ensure};
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

pub use completion::RewardInput;
pub use model::RewardModel;
pub use python::RunState;

use crate::{
    config::{Settings, TrainerKind},
    engine::Engine,
};
use completion::{DecodedCompletion, Row, columns_of, parse_row};
use entry::{RewardEntry, RewardKind};
use ft_config::BadConfig;
use ft_data::{Tokenizer, same_name};
use ft_graph::Mesh;
use ft_hub::ModelFiles;
use ft_runtime::backend::Backend;
use python::{PythonRewards, Signature};
use response_template::ResponseTemplate;

const WITHOUT_PYTHON: &str = "numeric_answer and exact_match check answers without Python";

/// What the rewards made of some completions.
#[derive(Debug, Default)]
pub struct Scored {
    /// For each completion, each reward in the order of [`Rewards::names`]. `None` means that a reward
    /// does not apply.
    pub rewards: Vec<Vec<Option<f64>>>,
    /// Each completion's text, without special tokens.
    pub texts: Vec<String>,
    /// The values that functions passed to `log_metric`.
    pub metrics: BTreeMap<String, Vec<f64>>,
    /// The columns that functions passed to `log_extra`, with a value for each completion.
    pub extra: BTreeMap<String, Vec<Value>>,
    /// The sequences that the reward model has yet to score.
    pub(crate) sequences: Vec<Vec<u32>>,
}

/// A run's rewards.
pub struct Rewards {
    /// The reward model's name, if there is one, and then those of the entries.
    names: Vec<String>,
    model: Option<RewardModel>,
    entries: Vec<RewardEntry>,
    python: Option<PythonRewards>,
    /// The Python functions, by their index in `entries`.
    signatures: BTreeMap<usize, Signature>,
    fingerprint: BTreeMap<String, String>,
    /// Only GRPO parses responses in TRL.
    parses_responses: bool,
    template: Option<ResponseTemplate>,
    has_warned_of_none: bool,
}

impl Rewards {
    /// Refuses an entry of `reward_funcs` that is not well formed. It runs no Python.
    pub fn check_entries(settings: &Settings) -> Result<()> {
        RewardEntry::parse_all(&settings.reward_funcs).map(drop)
    }

    /// The modules that hold the run's Python functions.
    pub fn python_modules(settings: &Settings) -> Result<Vec<String>> {
        let entries = RewardEntry::parse_all(&settings.reward_funcs)?;
        let modules = entries.iter().filter_map(RewardEntry::module);
        Ok(modules.map(String::from).collect())
    }

    /// Imports the Python functions, and reads the reward model's config. It loads no weights.
    pub fn open(settings: &Settings) -> Result<Self> {
        let mut rewards = Self {
            entries: RewardEntry::parse_all(&settings.reward_funcs)?,
            model: RewardModel::open(settings)?,
            names: Vec::new(),
            python: None,
            signatures: BTreeMap::new(),
            fingerprint: BTreeMap::new(),
            parses_responses: settings.trainer == TrainerKind::Grpo,
            template: None,
            has_warned_of_none: false,
        };
        for (index, entry) in settings.reward_funcs.iter().enumerate() {
            let imported = rewards.import(index, settings);
            (imported.with_context(|| format!("reward_funcs: `{entry}`")))
                .map_err(BadConfig::mark)?;
        }
        if let Some(python) = &mut rewards.python {
            for (module, file) in python.source_files()? {
                let hash = xxh3_64(&fs::read(file).unwrap_or_default());
                let name = format!("Python module `{module}`");
                rewards.fingerprint.insert(name, format!("{hash:016x}"));
            }
        }
        if let Some(model) = &rewards.model {
            (rewards.fingerprint).insert("model".into(), model.identity()?);
        }
        let names = rewards.entries.iter().filter_map(|it| it.name.clone());
        for name in rewards.model.iter().map(RewardModel::name).chain(names) {
            // Two rewards of one name would share their metrics and their column.
            let numbered = (2..).map(|number| format!("{name}_{number}"));
            let mut spellings = [name.clone()].into_iter().chain(numbered);
            let free = spellings.find(|it| !rewards.names.contains(it));
            rewards.names.extend(free);
        }
        settings.check_ranked_reward(&rewards.names)?;
        Ok(rewards)
    }

    fn import(&mut self, index: usize, settings: &Settings) -> Result<()> {
        let entry = &mut self.entries[index];
        if matches!(entry.kind, RewardKind::Rule(_)) {
            return Ok(());
        }
        let started = (self.python.take()).map_or_else(|| PythonRewards::start(settings), Ok);
        let python = started.map(|it| self.python.insert(it));
        if matches!(entry.kind, RewardKind::Accuracy(_)) {
            let imported = python.and_then(PythonRewards::import_math_verify);
            return imported.map_err(|error| anyhow!("{error:#}. {WITHOUT_PYTHON}"));
        }
        let signature = python?.import(index, &entry.call)?;
        entry.name.get_or_insert(signature.name.clone());
        self.signatures.insert(index, signature);
        Ok(())
    }

    /// The names of the rewards in metrics, in the order of `reward_weights`.
    pub fn names(&self) -> &[String] {
        &self.names
    }

    fn entry_name(&self, index: usize) -> &str {
        &self.names[usize::from(self.model.is_some()) + index]
    }

    /// Reads how the policy's responses are parsed.
    pub fn read_model(&mut self, files: &ModelFiles, tokenizer: &Tokenizer) -> Result<()> {
        let config = files.json("tokenizer_config.json")?.unwrap_or_default();
        let spec = Some(&config["response_template"]).filter(|it| !it.is_null());
        let template = (spec.filter(|_| self.parses_responses))
            .map(|spec| ResponseTemplate::new(spec, tokenizer))
            .transpose();
        let remedy = "cannot use `response_template` in the model's tokenizer_config.json; remove \
                      it, and rewards get each completion whole";
        self.template = template.context(remedy).map_err(BadConfig::mark)?;
        Ok(())
    }

    /// Refuses data that lacks a column which a reward needs, given its first rows as JSON.
    pub fn check_rows(&self, rows: &[impl AsRef<str>]) -> Result<()> {
        let rows = rows.iter().map(|row| parse_row(row.as_ref()));
        let rows: Vec<Row> = rows.collect::<Result<_>>()?;
        let refuse = |name: &str, checked: Result<()>| {
            (checked.with_context(|| format!("the reward `{name}`"))).map_err(BadConfig::mark)
        };
        let Some(first) = rows.first() else {
            return Ok(());
        };
        if let Some(model) = &self.model {
            refuse(&self.names[0], model.check(&first["prompt"]))?;
        }
        for (index, entry) in self.entries.iter().enumerate() {
            let checked = match &entry.kind {
                RewardKind::Rule(rule) => rule.check(&rows),
                RewardKind::Accuracy(accuracy) => accuracy.column.check(&rows),
                RewardKind::Python => check_parameters(&self.signatures[&index], &rows),
            };
            refuse(self.entry_name(index), checked)?;
        }
        Ok(())
    }

    /// Puts the reward model, if there is one, on the policy's backend. Every rank must call it.
    pub fn load_model(&mut self, engine: &mut Engine) -> Result<()> {
        if let Some(python) = &mut self.python {
            python.set_rank(engine.world.local_rank() == 0, engine.world.is_leader());
        }
        let loaded = self.model.as_mut().map(|model| model.load(engine));
        loaded.transpose().map(drop)
    }

    /// Scores completions on this rank alone. [`Self::score_model`] must follow.
    pub fn score(
        &mut self,
        tokenizer: &Tokenizer,
        inputs: &[RewardInput],
        run: RunState,
    ) -> Result<Scored> {
        let decode = |input| DecodedCompletion::new(input, tokenizer, self.template.as_ref());
        let completions: Vec<_> = inputs.iter().map(decode).collect::<Result<_>>()?;
        let mut scored = Scored::default();
        let mut columns = self.call_python(&completions, run, &mut scored)?;
        for (index, entry) in self.entries.iter().enumerate() {
            let column = match (&entry.kind, &mut self.python) {
                (RewardKind::Rule(rule), _) => {
                    completions.iter().map(|it| rule.score(it)).collect()
                }
                (RewardKind::Accuracy(accuracy), Some(python)) => {
                    let graded = accuracy.score(&completions, |pairs| python.grade(pairs));
                    let (rewards, extra) =
                        graded.with_context(|| failed(self.entry_name(index)))?;
                    (scored.extra).extend(extra.into_iter().map(|(name, it)| (name.into(), it)));
                    rewards
                }
                _ => continue,
            };
            columns.insert(index, column);
        }
        if let Some(model) = &self.model {
            let sequences = completions.iter().map(|it| model.tokenise(it));
            let sequences = sequences.collect::<Result<_>>();
            scored.sequences = sequences.with_context(|| failed(&self.names[0]))?;
        }
        for (at, completion) in completions.into_iter().enumerate() {
            let rewards = Vec::from_iter(columns.values().map(|column| column[at]));
            let is_unscored = self.model.is_none() && rewards.iter().all(Option::is_none);
            if is_unscored && !std::mem::replace(&mut self.has_warned_of_none, true) {
                log::warn!(
                    "no reward applies to some completions, so they teach nothing. The first one's \
                     row is {}",
                    String::from_iter(inputs[at].row.chars().take(300))
                );
            }
            scored.rewards.push(rewards);
            scored.texts.push(completion.text);
        }
        Ok(scored)
    }

    /// The rewards of each Python function, by its index. What they log goes into `scored`.
    fn call_python(
        &mut self,
        completions: &[DecodedCompletion],
        run: RunState,
        scored: &mut Scored,
    ) -> Result<BTreeMap<usize, Vec<Option<f64>>>> {
        let mut columns = BTreeMap::new();
        let Some(python) = (self.python.as_mut()).filter(|_| !self.signatures.is_empty()) else {
            return Ok(columns);
        };
        let names = &self.names[usize::from(self.model.is_some())..];
        let all_failed = |indices: &[usize]| {
            failed(&Vec::from_iter(indices.iter().map(|&it| &*names[it])).join("` or `"))
        };
        let indices = Vec::from_iter(self.signatures.keys().copied());
        (python.set_batch(completions, run)).with_context(|| all_failed(&indices))?;
        // As in TRL, the asynchronous functions run last and together.
        let (together, alone): (Vec<_>, Vec<_>) =
            (indices.iter()).partition(|index| self.signatures[index].is_async);
        for call in alone.chunks(1).chain(together.chunks(usize::MAX)) {
            let outcomes = python.call(call).with_context(|| all_failed(call))?;
            for (&index, outcome) in call.iter().zip(outcomes) {
                columns.insert(index, outcome.with_context(|| failed(&names[index]))?);
            }
        }
        (scored.metrics, scored.extra) = python.logged().with_context(|| all_failed(&indices))?;
        let logged = std::mem::take(&mut scored.metrics).into_iter();
        scored.metrics = (logged.map(|(name, it)| (metric_name(name, &self.names), it))).collect();
        // Where several functions log one column, the last one's values are kept, as in TRL.
        for values in scored.extra.values_mut() {
            values.drain(..values.len().saturating_sub(completions.len()));
            values.resize(completions.len(), Value::Null);
        }
        Ok(columns)
    }

    /// Puts the reward model's rewards first in `scored`. Every rank must call it, and one that scored
    /// nothing passes the default.
    pub fn score_model(&mut self, engine: &mut Engine, scored: &mut Scored) -> Result<()> {
        let Some(model) = &mut self.model else {
            return Ok(());
        };
        let scores = model.score(engine, std::mem::take(&mut scored.sequences));
        let scores = scores.with_context(|| failed(&self.names[0]))?;
        for (rewards, score) in scored.rewards.iter_mut().zip(scores) {
            rewards.insert(0, Some(score));
        }
        Ok(())
    }

    /// What identifies the reward model, and each of the user's Python modules that the rewards import.
    pub fn fingerprint(&self) -> BTreeMap<String, String> {
        self.fingerprint.clone()
    }

    /// The memory that the reward model takes on each device.
    pub fn model_bytes(&self, mesh: Mesh, backend: &dyn Backend) -> Result<usize> {
        (self.model.as_ref()).map_or(Ok(0), |model| model.bytes(mesh, backend))
    }

    /// Warns of what differs from a checkpoint's [`Self::fingerprint`]. The run goes on, since
    /// the change may be the fix for what stopped it.
    pub fn warn_if_changed(&self, saved: &BTreeMap<String, String>) {
        for (part, hash) in &self.fingerprint {
            if saved.get(part).is_some_and(|saved| saved != hash) {
                log::warn!(
                    "the reward's {part} has changed since the checkpoint was saved. The run goes \
                     on with the new one"
                );
            }
        }
    }
}

/// The name of a function's metric, which must not replace one of the run's own.
fn metric_name(logged: String, rewards: &[String]) -> String {
    const TAKEN: &str = "step epoch loss grad_norm learning_rate num_tokens step_time \
        tokens_per_second peak_memory mfu collective_wait mean_token_accuracy \
        reward reward_std frac_reward_zero_std kl entropy entropy_coef policy_loss cispo_clip_ratio";
    let of_reward = |name: &String| {
        let statistic = logged.strip_prefix(&format!("rewards/{name}/"));
        matches!(statistic, Some("mean" | "std"))
    };
    let prefixes = ["eval_", "completions/", "clip_ratio/", "vespo/"];
    let is_taken = TAKEN.split(' ').any(|it| it == logged)
        || prefixes.iter().any(|it| logged.starts_with(it))
        || rewards.iter().any(of_reward);
    match is_taken {
        true => format!("logged/{logged}"),
        false => logged,
    }
}

fn failed(name: &str) -> String {
    format!("the reward `{name}` failed")
}

fn check_parameters(signature: &Signature, rows: &[Row]) -> Result<()> {
    let mut columns = columns_of(rows);
    // TRL passes these under other names, or not at all.
    columns.retain(|it| !matches!(*it, "prompt" | "completion"));
    for parameter in &signature.columns {
        ensure!(
            columns.iter().any(|it| same_name(it, parameter)),
            "its parameter `{parameter}` has no value. A function gets prompts, completions, \
             completion_ids, trainer_state, log_extra, log_metric and the data's other columns, \
             which are [{}]: rename the parameter or the column",
            columns.join(", ")
        );
    }
    Ok(())
}
