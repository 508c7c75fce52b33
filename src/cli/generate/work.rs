//! What each rank of `ft generate` does. Only the leader reads prompts and writes answers.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{chat::Chat, score::TextScoring};
use crate::cli::output::{BrokenPipe, print_json_line};
use crate::config::Settings;
use crate::generate::{Generator, Scorer};
use crate::predict::{FileJob, Prompting, Task};
use ft_runtime::comm::World;

/// Where the prompts come from.
#[derive(Serialize, Deserialize)]
pub(super) enum Prompts {
    One(String),
    /// The lines of standard input.
    Turns,
    File(FileJob),
}

#[derive(Serialize, Deserialize)]
pub(in crate::cli) struct Generation {
    pub(super) prompts: Prompts,
    pub(super) task: Task,
    pub(super) prompting: Prompting,
    /// The images of the first prompt.
    pub(super) images: Vec<PathBuf>,
    pub(super) prints_json: bool,
    /// Whether the model is a reward model or a classifier.
    pub(super) is_scored: bool,
    /// The answer that such a model scores with the prompt.
    pub(super) completion: Option<String>,
}

impl Generation {
    pub fn run(&self, settings: &Settings, world: &World) -> Result<()> {
        let done = match self.is_scored {
            true => self.score(settings, world),
            false => self.generate(settings, world),
        };
        // A reader that has left, as `head` does, must not fail the other ranks.
        done.or_else(|error| {
            if error.is::<BrokenPipe>() {
                Ok(())
            } else {
                Err(error)
            }
        })
    }

    fn generate(&self, settings: &Settings, world: &World) -> Result<()> {
        let load = || Generator::on(settings, &[], world.clone());
        if !world.is_leader() {
            return load()?.follow();
        }
        let chat = || {
            let (task, prompting, images) = (&self.task, &self.prompting, self.images.clone());
            Chat::new(load()?, task, prompting, images, self.prints_json)
        };
        match &self.prompts {
            Prompts::One(prompt) => chat()?.answer(prompt),
            Prompts::Turns => chat()?.read_turns(),
            Prompts::File(job) => job.run(
                (settings, &self.task, &self.prompting),
                load,
                print_json_line,
            ),
        }
    }

    fn score(&self, settings: &Settings, world: &World) -> Result<()> {
        let (scorer, prompting) = (Scorer::on(settings, world.clone())?, &self.prompting);
        if !world.is_leader() {
            return scorer.follow();
        }
        let texts = |scorer| TextScoring {
            scorer,
            settings,
            prompting,
            images: &self.images,
            completion: self.completion.as_deref(),
            with_logits: self.task.logprobs,
            prints_json: self.prints_json,
        };
        match &self.prompts {
            Prompts::One(text) => texts(scorer).score(text),
            Prompts::Turns => texts(scorer).read_lines(),
            Prompts::File(job) => {
                job.score((settings, &self.task, prompting), scorer, print_json_line)
            }
        }
    }
}
