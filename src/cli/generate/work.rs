//! What each rank of `ft generate` does. Only the leader reads prompts and writes answers.

use std::path::PathBuf;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::chat::Chat;
use crate::cli::output::{BrokenPipe, print_json_line};
use crate::config::Settings;
use crate::generate::Generator;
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
}

impl Generation {
    pub fn run(&self, settings: &Settings, world: &World) -> Result<()> {
        let load = || Generator::on(settings, &[], world.clone());
        if !world.is_leader() {
            return load()?.follow();
        }
        let chat = || {
            let (task, prompting, images) = (&self.task, &self.prompting, self.images.clone());
            Chat::new(load()?, task, prompting, images, self.prints_json)
        };
        let done = match &self.prompts {
            Prompts::One(prompt) => chat()?.answer(prompt),
            Prompts::Turns => chat()?.read_turns(),
            Prompts::File(job) => job.run(
                (settings, &self.task, &self.prompting),
                load,
                print_json_line,
            ),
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
}
