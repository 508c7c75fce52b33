//! A reward model. It is sharded over the policy's mesh, and runs on the policy's backend.

use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::completion::DecodedCompletion;
use crate::{
    checkpoint::{RunIdentity, ScoreConfig},
    config::Settings,
    engine::{
        Engine, GuestEngine,
        micro_batch::BatchShape,
        programs::{self, Task},
        sharded_state::{FsdpWeights, gathered_weights},
    },
    generate::{SCORING_BUDGET, score_on},
    load::{Loader, Purpose, classify_error, model_config},
    objectives::Scores,
};
use ft_config::BadConfig;
use ft_data::{DataSettings, Prompt, Tokenizer};
use ft_graph::Mesh;
use ft_hub::ModelFiles;
use ft_runtime::backend::Backend;

pub struct RewardModel {
    settings: Settings,
    files: ModelFiles,
    tokenizer: Tokenizer,
    /// The most tokens that the model reads.
    context: usize,
    engine: Option<GuestEngine>,
}

/// The settings that load the reward model of a run, if it has one. As in TRL, it takes the policy's
/// types but neither its revision, its quantisation nor its chat template.
fn model_settings(run: &Settings) -> Option<Settings> {
    Some(Settings {
        model_name_or_path: run.reward_model_name_or_path.clone()?,
        dtype: run.dtype,
        bf16: run.bf16,
        max_memory: run.max_memory,
        micro_batch_tokens: run.micro_batch_tokens,
        chat_template_kwargs: run.chat_template_kwargs.clone(),
        data: DataSettings {
            template_date: run.data.template_date,
            ..DataSettings::default()
        },
        ..Settings::default()
    })
}

impl RewardModel {
    /// Reads the config and the tokenizer of the run's reward model, if it has one.
    pub fn open(run: &Settings) -> Result<Option<Self>> {
        let open = |settings: Settings| {
            let files = ModelFiles::open(&settings.model_name_or_path, None)?;
            if !ScoreConfig::of(&files)?.is_some_and(|head| head.is_reward_model()) {
                bail!(BadConfig::mark(anyhow::anyhow!(
                    "{} is not a reward model, which has a score head with one output: train one \
                     with `ft reward`",
                    settings.model_name_or_path
                )));
            }
            Ok(Self {
                tokenizer: Tokenizer::for_settings(&files, &settings.data)?.0,
                context: model_config(&files)?.context,
                settings,
                files,
                engine: None,
            })
        };
        let opened = model_settings(run).map(open).transpose();
        (opened.context("reward_model_name_or_path")).map_err(classify_error)
    }

    /// The last part of the model's id or path, as TRL's metrics name it.
    pub fn name(&self) -> String {
        let path = self.settings.model_name_or_path.trim_end_matches('/');
        path.rsplit('/').next().unwrap_or(path).into()
    }

    /// What tells this model from another at the same place.
    pub fn identity(&self) -> Result<String> {
        Ok(RunIdentity::name_model(&self.settings, &self.files)?.join(" with "))
    }

    /// The memory that the weights and a pass take on each device of `mesh`.
    pub fn bytes(&self, mesh: Mesh, backend: &dyn Backend) -> Result<usize> {
        let model = self.loader(mesh, backend)?.model()?;
        let (task, fsdp) = (Task::Evaluate(Arc::new(Scores)), FsdpWeights::Resharded);
        let shape = BatchShape::largest_bucket(&model, self.budget());
        let pass = task.pass(&model, shape, self.budget().next_power_of_two(), None);
        let workspace = backend.workspace_bytes(&programs::graph(&model, &task, &pass, fsdp)?)?;
        let shards = (model.decoder.parameters.iter()).map(|it| it.bytes_per_rank(mesh));
        let gathered = gathered_weights(&model, fsdp).into_iter();
        Ok(workspace + shards.chain(gathered.map(|it| it.1.bytes())).sum::<usize>())
    }

    fn loader(&self, mesh: Mesh, backend: &dyn Backend) -> Result<Loader<'_>> {
        let (settings, purpose) = (&self.settings, Purpose::Generation);
        Loader::without_memory_check(mesh, settings, &self.files, purpose, backend)
            .context("reward_model_name_or_path")
    }

    /// The most tokens in a micro-batch.
    fn budget(&self) -> usize {
        self.settings.micro_batch_tokens.unwrap_or(SCORING_BUDGET)
    }

    /// Refuses a prompt that the model cannot read.
    pub fn check(&self, prompt: &Value) -> Result<()> {
        ensure!(
            !prompt.is_array() || self.tokenizer.has_chat_template(),
            "the prompts are chats, but it has no chat template: put a chat_template.jinja in its \
             folder, or use a reward model that was trained on chats"
        );
        Ok(())
    }

    /// The tokens of the prompt with its completion. The model sees no images.
    pub fn tokenise(&self, completion: &DecodedCompletion) -> Result<Vec<u32>> {
        let ids = match (&completion.row["prompt"], &completion.message) {
            (Value::Array(prompt), Some(reply)) => {
                let mut messages = Vec::from_iter(prompt.iter().chain([reply]).cloned());
                let parts = (messages.iter_mut()).filter_map(|it| it["content"].as_array_mut());
                parts.for_each(|parts| parts.retain(|part| part["type"] != "image"));
                let variables = self.settings.chat_template_kwargs.0.clone();
                self.tokenizer.transcript_ids(messages, variables)?
            }
            (prompt, _) => {
                let prompt = prompt.as_str().unwrap_or_default();
                self.tokenizer
                    .encode(&[prompt, &completion.text].concat())?
            }
        };
        ensure!(!ids.is_empty(), "a prompt and its completion are empty");
        ensure!(
            ids.len() <= self.context,
            "a prompt and its completion have {} tokens, and it reads at most {}: lower \
             max_completion_length or max_length in a new run, whose model_name_or_path may be \
             this run's last checkpoint",
            ids.len(),
            self.context
        );
        Ok(ids)
    }

    /// Loads this rank's shards of the weights, unless they are loaded. Every rank must call it.
    pub fn load(&mut self, host: &mut Engine) -> Result<&mut GuestEngine> {
        if let Some(engine) = self.engine.take() {
            return Ok(self.engine.insert(engine));
        }
        let (settings, world) = (&self.settings, host.world.clone());
        let engine = world.without_timeout(|| {
            let loader = self.loader(host.model.mesh, &*host.backend)?;
            let (model, stored) = world.local_main_process_first(|| loader.open())?;
            let parameters = stored.load_shards(&model, settings.seed, world.rank())?;
            let engine = GuestEngine::new(host, "reward model", model, parameters)?;
            world.barrier().map(|()| engine)
        });
        Ok(self
            .engine
            .insert(engine.context("cannot load the reward model")?))
    }

    /// The rewards of this rank's sequences. Every rank must call it, with or without any.
    pub fn score(&mut self, host: &mut Engine, own: Vec<Vec<u32>>) -> Result<Vec<f64>> {
        // TRL pools by the tokenizer's padding token, whatever the model's config names.
        let pad_id = self.tokenizer.pad_id(None)?;
        let budget = self.budget();
        let (rank, replicas) = (host.world.rank(), host.model.mesh.batch_group());
        let ranks = host.world.all_gather_object(own)?;
        let first: usize = ranks[..rank].iter().map(Vec::len).sum();
        let own = first..first + ranks[rank].len();
        // Each rank of a replica computes on the sequences of all of them.
        let all = (ranks.into_iter().enumerate())
            .flat_map(|(holder, sequences)| sequences.into_iter().map(move |ids| (holder, ids)));
        let inputs = all.enumerate().filter_map(|(index, (holder, ids))| {
            let pooled = ids.iter().rposition(|&id| Some(id) != pad_id).unwrap_or(0);
            let is_here = replicas.index(holder) == replicas.index(rank);
            is_here.then(|| (index, pooled, Prompt::from(ids)))
        });
        let inputs = inputs.collect();
        let scores = (self.load(host)?).on(host, |engine| score_on(engine, inputs, budget))?;
        ensure!(
            scores.iter().flatten().all(|score| score.is_finite()),
            "its scores are not finite, so its weights may be damaged"
        );
        Ok(scores[own].iter().map(|it| it[0].into()).collect())
    }
}
