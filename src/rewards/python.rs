//! Calls reward functions, and math-verify, in the Python worker.

use std::{collections::BTreeMap, path::PathBuf, time::Duration};

use anyhow::{Context, Result, anyhow};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::{
    accuracy::Grade,
    call::RewardCall,
    completion::DecodedCompletion,
    worker::{PythonWorker, TimedOut, interpreter},
};
use crate::config::Settings;

/// An import may take this long even under a short `reward_timeout`, since large packages are slow.
const LEAST_IMPORT_LIMIT: Duration = Duration::from_secs(60);

/// How far the run is. A Python function reads it as `trainer_state`.
#[derive(Clone, Copy, Debug, Default)]
pub struct RunState {
    /// The optimiser steps that have been taken.
    pub step: usize,
    pub max_steps: usize,
    pub epoch: f64,
    pub num_tokens: u64,
}

/// What importing a function found.
#[derive(Deserialize)]
pub struct Signature {
    pub name: String,
    pub is_async: bool,
    /// The parameters that only a data column can fill.
    pub columns: Vec<String>,
}

/// What functions passed to `log_metric`, and to `log_extra`.
pub type Logged = (BTreeMap<String, Vec<f64>>, BTreeMap<String, Vec<Value>>);

#[derive(Deserialize)]
#[serde(untagged)]
enum Outcome {
    Rewards(Vec<Option<f64>>),
    Traceback(String),
}

pub struct PythonRewards {
    worker: PythonWorker,
    timeout: Option<Duration>,
    seed: u64,
    /// The fields of `trainer_state` that stay the same.
    trainer_state: Value,
}

impl PythonRewards {
    pub fn start(settings: &Settings) -> Result<Self> {
        let advice = "it needs Python 3.9 or later: activate a virtual environment, put python3 on \
                      the PATH, or name an interpreter with python=PATH";
        let named = settings.python.as_deref().map(ft_config::expand_home);
        let timeout = Duration::try_from_secs_f64(settings.reward_timeout).ok();
        let mut python = Self {
            worker: PythonWorker::start(interpreter(named.as_deref())).context(advice)?,
            timeout: timeout.filter(|it| !it.is_zero()),
            seed: settings.seed,
            trainer_state: json!({
                "num_train_epochs": settings.num_train_epochs.ceil() as u64,
                "logging_steps": settings.logging_steps,
                "eval_steps": settings.eval_steps,
                "save_steps": settings.save_steps,
                "train_batch_size": settings.per_device_train_batch_size,
                "log_history": [],
                "best_metric": null,
                "is_local_process_zero": true,
                "is_world_process_zero": true,
            }),
        };
        let (source, limit) = (include_str!("functions.py"), python.import_limit());
        (python.worker.load("ft_functions", source, limit)).context(advice)?;
        Ok(python)
    }

    /// Says whether this is the first rank of its node and of the job, for functions that print.
    pub fn set_rank(&mut self, is_first_of_node: bool, is_leader: bool) {
        self.trainer_state["is_local_process_zero"] = is_first_of_node.into();
        self.trainer_state["is_world_process_zero"] = is_leader.into();
    }

    fn import_limit(&self) -> Option<Duration> {
        self.timeout.map(|it| it.max(LEAST_IMPORT_LIMIT))
    }

    /// Imports a function, which is from then on called by `index`.
    pub fn import(&mut self, index: usize, call: &RewardCall) -> Result<Signature> {
        let arguments = json!({"index": index, "path": call.function, "options": call.options});
        self.request("ft_functions.load", arguments, self.import_limit())
    }

    pub fn import_math_verify(&mut self) -> Result<()> {
        let (source, limit) = (include_str!("grading.py"), self.import_limit());
        let loaded = self.worker.load("ft_grading", source, limit);
        loaded.map_err(|error| {
            let (error, python) = (error.to_string(), self.worker.interpreter().display());
            anyhow!(
                "it needs the package math-verify ({}): run `{python} -m pip install math-verify`",
                error.lines().last().unwrap_or_default()
            )
        })
    }

    /// The user's own files that the functions have imported, by module.
    pub fn source_files(&mut self) -> Result<BTreeMap<String, PathBuf>> {
        self.request("ft_functions.source_files", json!({}), self.import_limit())
    }

    /// Hands over the batch that the next calls score.
    pub fn set_batch(&mut self, completions: &[DecodedCompletion], run: RunState) -> Result<()> {
        let mut state = self.trainer_state.clone();
        state["global_step"] = run.step.into();
        state["max_steps"] = run.max_steps.into();
        state["epoch"] = run.epoch.into();
        state["num_input_tokens_seen"] = run.num_tokens.into();
        let mut seed = Xxh3::with_seed(self.seed);
        seed.update(&(run.step as u64).to_le_bytes());
        (completions.iter()).for_each(|it| seed.update(bytemuck::cast_slice(it.ids)));
        let arguments = json!({
            "rows": Vec::from_iter(completions.iter().map(|it| &it.row)),
            "completions": Vec::from_iter(completions.iter().map(DecodedCompletion::shaped)),
            "ids": Vec::from_iter(completions.iter().map(|it| it.ids)),
            "state": state,
            "seed": seed.digest() as u32,
        });
        self.request("ft_functions.set_batch", arguments, self.import_limit())
    }

    /// Calls one function, or several asynchronous ones together, and returns each one's outcome.
    pub fn call(&mut self, indices: &[usize]) -> Result<Vec<Result<Vec<Option<f64>>>>> {
        let arguments = json!({"indices": indices});
        let outcomes: Vec<Outcome> = self.request("ft_functions.call", arguments, self.timeout)?;
        let read = |outcome| match outcome {
            Outcome::Rewards(rewards) => Ok(rewards),
            Outcome::Traceback(traceback) => Err(anyhow!(traceback)),
        };
        Ok(outcomes.into_iter().map(read).collect())
    }

    pub fn logged(&mut self) -> Result<Logged> {
        self.request("ft_functions.logged", json!({}), self.import_limit())
    }

    /// Judges pairs of a solution and an answer. Each pair has a time limit of its own.
    pub fn grade(&mut self, pairs: Vec<(&str, &str)>) -> Result<Vec<Grade>> {
        self.request("ft_grading.grade", json!({"pairs": pairs}), None)
    }

    fn request<T: DeserializeOwned>(
        &mut self,
        function: &str,
        arguments: impl Serialize,
        limit: Option<Duration>,
    ) -> Result<T> {
        let result = self.worker.call(function, arguments, limit);
        result.map_err(|error| match error.downcast::<TimedOut>() {
            Ok(TimedOut { stack }) => anyhow!(
                "it did not finish in {} s. If it is only slow, raise reward_timeout. It was at:\n\
                 {stack}",
                limit.unwrap_or_default().as_secs_f64()
            ),
            Err(error) => error,
        })
    }
}
