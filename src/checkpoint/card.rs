//! A result's model card.
//!
//! Its facts are also kept in its front matter, under `ft`, so that an export can carry them on.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;

use anyhow::Result;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::files::{METRICS, write_file};
use super::{ModelArtifact, PromptFormat, ScoreConfig, score_usage, usage};
use crate::config::{Settings, TrainerKind};
use ft_hub::{ModelFiles, RepoId};
use ft_models::nn::LoraConfig;

const FILE: &str = "README.md";
const HUB: &str = "https://huggingface.co";
const LICENCE_KEYS: [&str; 3] = ["license", "license_name", "license_link"];
const RESULTS: [(&str, &str); 21] = [
    ("loss", "Training loss"),
    ("mean_token_accuracy", "Training token accuracy"),
    ("eval_loss", "Held-out loss"),
    ("eval_perplexity", "Held-out perplexity"),
    ("eval_mean_token_accuracy", "Held-out token accuracy"),
    ("rewards/accuracies", "Training preference accuracy"),
    ("eval_rewards/accuracies", "Held-out preference accuracy"),
    ("eval_rewards/margins", "Held-out reward margin"),
    ("reward", "Training reward"),
    ("eval_reward", "Held-out reward"),
    ("completions/mean_length", "Training completion length"),
    ("eval_completions/mean_length", "Held-out completion length"),
    ("accuracy", "Training accuracy"),
    ("eval_accuracy", "Held-out accuracy"),
    ("eval_margin", "Held-out reward margin"),
    ("eval_micro_f1", "Held-out micro F1"),
    ("eval_rmse", "Held-out root mean squared error"),
    ("eval_pearson", "Held-out Pearson correlation"),
    ("eval_exact_match", "Held-out exact match"),
    ("eval_macro_f1", "Held-out macro F1"),
    ("eval_vqa_accuracy", "Held-out VQA accuracy"),
];

/// The facts in a model card. Cards get published, so a local path is reduced to its last
/// component.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ModelCard {
    /// The base model's Hub id, or its folder's name.
    pub base: Option<String>,
    /// The base model's commit, if it is from the Hub.
    pub commit: Option<String>,
    /// The entries of the base model's card that give its licence.
    pub licence: BTreeMap<String, String>,
    /// The ids of the training data sets that are on the Hub.
    pub hub_data: Vec<String>,
    /// The file or folder names of the training data that is not on the Hub.
    pub other_data: Vec<String>,
    /// The adapter's rank and targets.
    pub lora: Option<String>,
    /// Whether the adapter was trained on a base in 4 bits.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub has_4_bit_base: bool,
    /// The final metrics, each as its key, the step at which it was measured, and its value.
    pub results: Vec<(String, u64, f64)>,
    /// Whether the model reads images.
    #[serde(rename = "sees")]
    pub has_vision: bool,
    /// How the model is prompted.
    pub prompt_format: PromptFormat,
    /// The trainer, unless it is SFT.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trainer: Option<String>,
    /// The outputs of a reward model or a classifier.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score_head: Option<ScoreConfig>,
    /// For an export, its dtype and how close its logits are to the trained model's.
    pub export: Option<String>,
}

impl ModelCard {
    /// A card for a model trained from `base`, with the base's name and licence.
    pub fn based_on(base: &ModelFiles) -> Self {
        let base_card = base.base_card().unwrap_or_else(|error| {
            log::warn!("the model card will not name the base's licence: {error:#}");
            None
        });
        let base_card = base_card.and_then(|text| front_matter(&text));
        let entry = |key: &str| {
            let value = &base_card.as_ref()?[key];
            Some((key.into(), value.get(0).unwrap_or(value).as_str()?.into()))
        };
        let commit = base.commit().map(String::from);
        let mut card = Self {
            base: (!base.is_fresh()).then(|| match commit {
                Some(_) => base.name(),
                None => last_component(&base.name()),
            }),
            commit,
            licence: LICENCE_KEYS.into_iter().filter_map(entry).collect(),
            has_vision: (base.config()).is_ok_and(|config| config["vision_config"].is_object()),
            ..Self::default()
        };
        // A link to one of the base's own files would lead nowhere from another repository.
        let link = match (card.licence.remove("license_link"), base.commit()) {
            (Some(url), _) if url.contains("://") => Some(url),
            (Some(file), Some(commit)) => {
                Some(format!("{HUB}/{}/blob/{commit}/{file}", base.name()))
            }
            _ => None,
        };
        card.licence
            .extend(link.map(|link| ("license_link".into(), link)));
        match base.adapter() {
            Some(adapter) => card.with_lora(adapter.lora()),
            None => card,
        }
    }

    /// The card that `ft` wrote in `folder`, if there is one.
    pub fn read(folder: &Path) -> Option<Self> {
        let text = fs::read_to_string(folder.join(FILE)).ok()?;
        serde_json::from_value(front_matter(&text)?.get("ft")?.clone()).ok()
    }

    pub(super) fn with_lora(self, lora: &LoraConfig) -> Self {
        let (rank, alpha, targets) = (lora.rank, lora.alpha, &lora.targets);
        let dora = if lora.dora { ", with DoRA" } else { "" };
        Self {
            lora: Some(format!("rank {rank}, alpha {alpha}, on {targets}{dora}")),
            ..self
        }
    }

    /// Lists the training data. Each name is a Hub id, a path or a URL, as `dataset_name` takes.
    pub(super) fn with_data<'a>(self, names: impl IntoIterator<Item = &'a str>) -> Self {
        let is_on_hub =
            |name: &&str| name.contains('/') && RepoId::is_valid(name) && !Path::new(name).exists();
        let (on_hub, others): (Vec<_>, Vec<_>) = names.into_iter().partition(is_on_hub);
        Self {
            hub_data: on_hub.into_iter().map(String::from).collect(),
            other_data: others.into_iter().map(last_component).collect(),
            ..self
        }
    }

    /// Adds the data sets and the metrics up to `step` to the card in `folder`. `run` is the run's
    /// folder, which holds the metrics.
    pub fn complete(folder: &Path, run: &Path, settings: &Settings, step: usize) -> Result<()> {
        let mixture = settings.data.datasets.iter().map(|entry| &*entry.path);
        let names = settings.data.dataset_name.as_deref().into_iter();
        let card = Self {
            results: results(run, step as u64),
            trainer: (settings.trainer != TrainerKind::Sft).then(|| settings.trainer.to_string()),
            ..Self::read(folder).unwrap_or_default()
        };
        let artifact = match card.lora {
            Some(_) => ModelArtifact::Adapter,
            None => ModelArtifact::Model,
        };
        card.with_data(names.chain(mixture)).write(folder, artifact)
    }

    /// Writes `README.md`.
    pub fn write(&self, folder: &Path, artifact: ModelArtifact) -> Result<()> {
        let title = match artifact {
            ModelArtifact::Adapter => "LoRA adapter",
            ModelArtifact::Model => "Trained model",
            ModelArtifact::Gguf(..) => "Trained model in GGUF",
        };
        let (format, has_4_bit_base) = (self.prompt_format, self.has_4_bit_base);
        let usage = match &self.score_head {
            Some(head) => score_usage::section(artifact, head, format, has_4_bit_base),
            None => usage::section(artifact, format, self.has_vision, has_4_bit_base),
        };
        let text = format!(
            "---\n{}---\n\n# {title}\n\n{}{}\n{usage}",
            self.front_matter(artifact),
            self.facts(),
            self.results_table(),
        );
        write_file(&folder.join(FILE), text)
    }

    /// The card's YAML front matter. Each value is written as one line of JSON, which is valid
    /// YAML.
    fn front_matter(&self, artifact: ModelArtifact) -> String {
        let (library, relation) = match artifact {
            ModelArtifact::Adapter => ("peft", "adapter"),
            ModelArtifact::Model => ("transformers", "finetune"),
            ModelArtifact::Gguf(..) => ("gguf", "finetune"),
        };
        let task = match self.has_vision {
            _ if self.score_head.is_some() => "text-classification",
            true => "image-text-to-text",
            false => "text-generation",
        };
        let mut entries = vec![
            ("library_name", json!(library)),
            ("pipeline_tag", json!(task)),
            (
                "tags",
                json!(["ft", self.trainer.as_deref().unwrap_or("sft")]),
            ),
        ];
        // The Hub rejects a card whose `base_model` is not one of its ids.
        if self.commit.is_some() {
            entries.push(("base_model", json!(self.base)));
            entries.push(("base_model_relation", json!(relation)));
        }
        let licence = |key| Some((key, json!(self.licence.get(key)?)));
        entries.extend(LICENCE_KEYS.into_iter().filter_map(licence));
        if !self.hub_data.is_empty() {
            entries.push(("datasets", json!(self.hub_data)));
        }
        entries.push(("ft", json!(self)));
        let line = |(key, value): (_, Value)| one_line(&format!("{key}: {value}"));
        entries.into_iter().map(line).collect()
    }

    /// The card's facts as an indented code block, so that no name is interpreted as Markdown.
    fn facts(&self) -> String {
        let licence = ["license_name", "license"].map(|key| self.licence.get(key));
        let licence = match licence.into_iter().flatten().next() {
            Some(name) => format!("{name}, as the base"),
            None => "the base's, which its card does not name".into(),
        };
        let data = [&self.hub_data[..], &self.other_data].concat().join(", ");
        let outputs = (self.score_head.as_ref()).map(|head| match head.problem_type {
            Some(problem_type) => format!("{} ({problem_type})", head.names.join(", ")),
            None if head.is_reward_model() => "one reward".into(),
            None => head.names.join(", "),
        });
        let facts = [
            ("Outputs", outputs.as_deref()),
            ("Base", self.base.as_deref()),
            ("Commit", self.commit.as_deref()),
            ("Licence", self.base.as_ref().map(|_| &*licence)),
            ("Data", Some(&*data).filter(|data| !data.is_empty())),
            ("LoRA", self.lora.as_deref()),
            (
                "QLoRA",
                self.has_4_bit_base
                    .then_some("trained on the base in 4 bits"),
            ),
            ("Export", self.export.as_deref()),
            ("Made by", Some(concat!("ft ", env!("CARGO_PKG_VERSION")))),
        ];
        let line =
            |(label, fact): (_, Option<_>)| Some(one_line(&format!("    {label:<8} {}", fact?)));
        facts.into_iter().filter_map(line).collect()
    }

    fn results_table(&self) -> String {
        let row = |(key, step, value): &(String, u64, f64)| {
            let (_, label) = RESULTS.iter().find(|(known, _)| known == key)?;
            Some(format!("| {label} | {value:.4} | {step} |\n"))
        };
        match String::from_iter(self.results.iter().filter_map(row)) {
            rows if rows.is_empty() => rows,
            rows => format!("\n## Results\n\n| Metric | Value | At step |\n|---|---|---|\n{rows}"),
        }
    }
}

/// Each metric's latest value up to `step`. The file is streamed, as it may have millions of rows.
fn results(run: &Path, step: u64) -> Vec<(String, u64, f64)> {
    let file = File::open(run.join(METRICS)).into_iter();
    let lines = file.flat_map(|file| BufReader::new(file).lines().map_while(Result::ok));
    let mut latest = RESULTS.map(|_| None);
    for row in lines.flat_map(|line| serde_json::from_str::<Value>(&line)) {
        let at = row["step"].as_u64().filter(|&at| at <= step);
        for ((key, _), latest) in RESULTS.iter().zip(&mut latest) {
            *latest = at.zip(row[key].as_f64()).or(*latest);
        }
    }
    let named = |((key, _), latest): ((&str, _), Option<_>)| {
        latest.map(|(at, value)| (key.into(), at, value))
    };
    RESULTS.into_iter().zip(latest).filter_map(named).collect()
}

fn front_matter(text: &str) -> Option<Value> {
    let mut lines = text.trim_start_matches('\u{feff}').trim_start().lines();
    lines.next().filter(|line| line.trim_end() == "---")?;
    let yaml = Vec::from_iter(lines.take_while(|line| line.trim_end() != "---"));
    serde_saphyr::from_str(&yaml.join("\n")).ok()
}

/// Ends `text` with a newline, after replacing each character that Markdown or YAML would reject or
/// read as a line break.
fn one_line(text: &str) -> String {
    let is_unfit = |c: char| c.is_control() || "\u{2028}\u{2029}\u{fffe}\u{ffff}".contains(c);
    text.replace(is_unfit, " ") + "\n"
}

fn last_component(path: &str) -> String {
    // A URL's query string may hold a secret, such as a signature, so it is dropped.
    let query = path.find('?').filter(|_| path.contains("://"));
    let last = Path::new(&path[..query.unwrap_or(path.len())]).file_name();
    last.map_or("a local folder".into(), |last| last.display().to_string())
}
