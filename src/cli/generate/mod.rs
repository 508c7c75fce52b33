//! `ft generate`: its arguments, and the work that they ask for.

mod chat;
mod lines;
mod sampling;
mod score;
mod work;

use std::io;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use super::generation_settings::{self, is_flag, starts_settings};
use crate::checkpoint::{PromptFormat, ScoreConfig, ScoreInput};
use crate::config::{Settings, Sources};
use crate::launch::{self, Nodes, Work};
use crate::predict::{DATA_KEYS, FileJob, Input, Prompting};
use ft_config::BadConfig;
use ft_data::PromptRules;
use ft_hub::ModelFiles;
use ft_runtime::comm::World;
use sampling::{SamplingArgs, flag_for};
pub(super) use work::Generation;
use work::Prompts;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A Hub id, a model's folder or an adapter's folder
    model: String,

    /// The prompt, or `-` to read it from standard input. Without one, each input line is a turn of a chat
    prompt: Option<String>,

    #[arg(help = format!("{}. With --input, also {}", generation_settings::help(), DATA_KEYS.join(", ")))]
    settings: Vec<String>,

    /// Answer each row of a data file, each line of a .txt file, or with `-` each line of standard input
    #[arg(long, value_name = "FILE", conflicts_with_all = ["image", "json"])]
    input: Option<String>,

    /// Write the rows and their `completion` as .jsonl, .json, .csv, .tsv, .parquet or .arrow. The same command goes on where it stopped
    #[arg(long, value_name = "FILE", requires = "input")]
    output: Option<PathBuf>,

    /// Replace the output file if it exists, and start again from the first row
    #[arg(long, requires = "output")]
    overwrite: bool,

    /// A JPEG, PNG or WebP image to ask about; may be repeated. In a chat, the line `/image FILE` adds one
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,

    #[command(flatten)]
    sampling: SamplingArgs,

    /// Print each answer as a line of JSON, with the columns that a row of --input would gain
    #[arg(long)]
    json: bool,

    /// For a reward model or a classifier, the answer to the prompt that is to be scored
    #[arg(
        long,
        value_name = "TEXT",
        allow_hyphen_values = true,
        conflicts_with = "input"
    )]
    completion: Option<String>,

    /// The system message of a chat or of an Alpaca prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,

    /// Continue the text as it is, however the model was trained
    #[arg(long)]
    raw: bool,

    /// Use the chat template, even if the model was trained on plain text
    #[arg(long, conflicts_with = "raw")]
    chat: bool,

    /// Devices to use; on the CPU, processes. The default is one, or with --input every accelerator
    #[arg(long, value_name = "N")]
    devices: Option<NonZeroUsize>,
}

impl Args {
    /// `for_ranks` makes the work that the ranks of a job are sent.
    pub fn run<W: Work>(mut self, for_ranks: fn(Box<Generation>) -> W) -> Result<()> {
        let words = self.take_settings().map_err(BadConfig::mark)?;
        let data_keys = if self.input.is_some() { DATA_KEYS } else { &[] };
        let mut settings = generation_settings::resolve(
            "generate",
            &self.model,
            &words,
            data_keys,
            Sources::new(),
        )?;
        let task = self.sampling.task(settings.seed).map_err(BadConfig::mark)?;
        self.check().map_err(BadConfig::mark)?;
        // A model that cannot be opened is reported when it is loaded, after the files are checked.
        let scored = files_with_score_head(&settings).ok().flatten();
        let is_scored = scored.is_some();
        self.check_head(is_scored, &settings)
            .map_err(BadConfig::mark)?;
        let mut prompting = Prompting {
            format: (self.raw.then_some(PromptFormat::Plain))
                .or(self.chat.then_some(PromptFormat::Chat)),
            rules: PromptRules {
                system: self.system,
                ..PromptRules::default()
            },
        };
        prompting.follow_system_prompt(&settings);
        if is_scored || self.input.is_some() || !task.choices.is_empty() {
            let given = Vec::from_iter(words.iter().filter_map(|word| Settings::key_of(word)));
            let recorded = scored.as_ref().map_or(Ok(None), ScoreInput::recorded);
            recorded
                .and_then(|it| {
                    prompting.follow_run(&mut settings, &given, self.input.as_deref(), it)
                })
                .map_err(BadConfig::mark)?;
        }
        let (input, _copy) = self.input.as_deref().map(Input::new).transpose()?.unzip();
        let is_alone = input.is_none() && self.devices.is_none();
        let prompts = match (input, self.prompt) {
            (Some(input), _) => Prompts::File(FileJob {
                input,
                output: self.output.filter(|path| path.as_os_str() != "-"),
                overwrite: self.overwrite,
            }),
            (None, Some(dash)) if dash == "-" => {
                let text = io::read_to_string(io::stdin()).context(lines::CANNOT_READ)?;
                Prompts::One(text.trim_end_matches(['\r', '\n']).into())
            }
            (None, Some(prompt)) => Prompts::One(prompt),
            (None, None) => Prompts::Turns,
        };
        let work = Generation {
            prints_json: self.json || task.logprobs,
            images: self.image,
            is_scored,
            completion: self.completion,
            prompts,
            task,
            prompting,
        };
        let check = |ranks| settings.mesh(ranks).map(drop);
        if is_alone {
            check(1).map_err(BadConfig::mark)?;
            return work.run(&settings, &World::alone());
        }
        let devices = self.devices.map(NonZeroUsize::get);
        launch::run(
            &for_ranks(work.into()),
            &settings,
            Nodes::Local(1),
            devices,
            check,
        )
        .map(drop)
    }

    /// Takes the words that are settings. If no prompt was given, clap has put the first in `prompt`.
    fn take_settings(&mut self) -> Result<Vec<String>> {
        ensure!(
            !is_flag(&self.model),
            "name the model first: ft generate MODEL [PROMPT] [settings]"
        );
        let has_no_prompt = self.input.is_some();
        let first = self.prompt.take_if(|word| {
            starts_settings(word)
                || flag_for(word).is_some()
                || has_no_prompt && Settings::key_of(word).is_some()
        });
        let words = Vec::from_iter(first.into_iter().chain(self.settings.drain(..)));
        if let Some(stray) = words
            .first()
            .filter(|word| Settings::key_of(word).is_none())
        {
            // What follows `=` may be a secret under a misspelt key.
            let stray = stray.split('=').next().unwrap_or_default();
            bail!("`{stray}` follows the prompt: put a prompt of several words in quotes");
        }
        for word in &words {
            if let Some(flag) = flag_for(word) {
                bail!("`{word}` is not a setting: use the flag {flag}");
            }
        }
        Ok(words)
    }

    /// Refuses what has no meaning for the model's kind of head.
    fn check_head(&self, is_scored: bool, settings: &Settings) -> Result<()> {
        let name = &self.model;
        if let Some(flag) = self.sampling.writing_flag().filter(|_| is_scored) {
            bail!("{name} is a reward model or a classifier, and writes no text: remove {flag}");
        }
        let options = [
            self.completion.as_ref().map(|_| "--completion"),
            settings.data.max_length.map(|_| "`max_length`"),
        ];
        match options.into_iter().flatten().find(|_| !is_scored) {
            Some(option) => bail!(
                "{option} has no effect on `ft generate` with a language model such as {name}, and \
                 is for reward models and classifiers: remove it"
            ),
            None => Ok(()),
        }
    }

    fn check(&self) -> Result<()> {
        if let Some(missing) = self.image.iter().find(|file| !file.is_file()) {
            bail!("--image {}: there is no such file", missing.display());
        }
        match (&self.input, &self.prompt) {
            (Some(_), Some(_)) => bail!(
                "give a prompt or --input, not both. To put text around each row, set \
                 dataset_columns='{{prompt: \"Translate: {{{{ COLUMN }}}}\"}}'"
            ),
            (None, None) if self.devices.is_some_and(|devices| devices.get() > 1) => {
                bail!("a chat runs on one device: give a prompt or --input, or use `ft serve`")
            }
            _ => Ok(()),
        }
    }
}

/// The model's files, if it is a reward model or a classifier.
fn files_with_score_head(settings: &Settings) -> Result<Option<ModelFiles>> {
    let revision = settings.model_revision.as_deref();
    let files = ModelFiles::open(&settings.model_name_or_path, revision)?;
    Ok(ScoreConfig::of(&files)?.map(|_| files))
}
