//! Writes a run's checkpoints and its result. If memory allows a copy of the tensors, a checkpoint is
//! written in the background while training goes on.

use std::{
    collections::HashMap,
    fs,
    path::Path,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, anyhow};
use candle_core::{DType, Tensor};

use super::reporter::Reporter;
use crate::{
    checkpoint::{
        GatheredTensor, ModelCard, PromptFormat, RankWriter, RunFolder, SavedShards, ScoreConfig,
        ScoreInput, SharedFolder, Sidecars, Snapshot, TrainerState, open_together, restore,
        save_adapter, save_model, save_model_configs,
    },
    config::{Dtype, Settings, optimizer_step},
    engine::Engine,
    load::Model,
};
use ft_data::{Tokenizer, TokenizerAdditions};
use ft_hub::ModelFiles;
use ft_models::formats::QuantizationConfig;
use ft_models::{
    nn::{LoraConfig, Method},
    optim::{Optimizer, StateSlot},
};

/// How often a run in a bucket uploads its logs between checkpoints.
const UPLOAD_INTERVAL: Duration = Duration::from_secs(60);

/// What follows a checkpoint, which decides how it is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AfterSave {
    /// More steps, which change the weights in place.
    Continue,
    /// The saving of the result, after the last step.
    Finish,
    /// The process ends, so the checkpoint must be one that can be resumed from.
    Exit,
}

pub struct Saver {
    /// Only rank 0 has a writer. The other ranks do what it asks.
    writer: Option<Arc<Writer>>,
    shared: Option<SharedFolder>,
    /// The base model, unless the run trains an adapter.
    full_model: Option<Arc<ModelFiles>>,
    optimizer: Box<dyn Optimizer>,
    saves_only_model: bool,
    /// Whether there is memory for a copy of the weights and the optimiser state.
    can_copy: bool,
    /// The copies that a background job writes from. They are reused, since faulting in fresh pages
    /// takes longer than the copying.
    copies: HashMap<String, Tensor>,
    /// The background job. Only one runs at a time, so checkpoints appear in order, and `copies` is
    /// free once the job ends.
    job: Option<JoinHandle<Result<()>>>,
    last_job: Instant,
}

/// Everything but the tensors that rank 0 needs to write a checkpoint or the result.
struct Writer {
    folder: RunFolder,
    settings: Settings,
    base: Arc<ModelFiles>,
    lora: Option<Box<LoraConfig>>,
    quantization: Option<QuantizationConfig>,
    chat_template: Option<String>,
    additions: TokenizerAdditions,
    eos_token: Option<String>,
    stop_tokens: Vec<u32>,
    prompt_format: PromptFormat,
    score_head: Option<ScoreConfig>,
    pad_token: Option<String>,
    score_input: Option<ScoreInput>,
}

impl Saver {
    /// `spare` is the host memory, in bytes, that the memory plan leaves free.
    pub fn new(
        (folder, shared): (Option<RunFolder>, Option<SharedFolder>),
        settings: &Settings,
        base: ModelFiles,
        (tokenizer, additions): (&Tokenizer, TokenizerAdditions),
        prompt_format: PromptFormat,
        model: &Model,
        spare: usize,
    ) -> Self {
        let step = optimizer_step(settings);
        let mut copied: usize = model
            .trainable()
            .map(|it| it.bytes_per_rank(model.mesh))
            .sum();
        if !settings.save_only_model {
            copied += step.state_bytes(model.trainable(), model.mesh);
        }
        let base = Arc::new(base);
        let full_model = (!matches!(model.method, Method::Lora(_))).then(|| base.clone());
        let has_score_head = model.decoder.config.num_labels.is_some();
        // Preparing the data has refused a `pad_token` that is not in the vocabulary.
        let pad_id = (tokenizer
            .pad_id(settings.pad_token.as_deref())
            .ok()
            .flatten())
        .filter(|_| has_score_head);
        let writer = |folder| Writer {
            score_head: has_score_head.then(|| ScoreConfig::new(model.labels.as_ref(), pad_id)),
            score_input: has_score_head
                .then(|| ScoreInput::of_run(settings, model.decoder.config.context)),
            pad_token: pad_id.and_then(|id| tokenizer.token(id)),
            folder,
            settings: settings.clone(),
            base,
            lora: match &model.method {
                Method::Lora(lora) => Some(lora.clone()),
                _ => None,
            },
            quantization: model.precision.stored,
            chat_template: tokenizer.chat_template().map(String::from),
            additions,
            eos_token: tokenizer.special_token("eos_token").map(String::from),
            stop_tokens: tokenizer.stop_tokens(),
            prompt_format,
        };
        Self {
            writer: folder.map(writer).map(Arc::new),
            shared,
            full_model,
            saves_only_model: settings.save_only_model,
            optimizer: step.optimizer,
            can_copy: copied <= spare,
            copies: HashMap::new(),
            job: None,
            last_job: Instant::now(),
        }
    }

    /// The run's folder, on rank 0.
    pub fn folder(&self) -> Option<&RunFolder> {
        self.writer.as_ref().map(|writer| &writer.folder)
    }

    /// Saves a checkpoint of the current step, with the `rollouts` that later steps still train on.
    /// Every rank must call it.
    pub fn checkpoint(
        &mut self,
        engine: &Engine,
        (state, rollouts): (&TrainerState, Option<Vec<u8>>),
        after: AfterSave,
    ) -> Result<()> {
        self.wait()?;
        let in_background = self.can_copy && after == AfterSave::Continue;
        let with_optimizer = after == AfterSave::Exit || !self.saves_only_model;
        let mut shards = SavedShards::new(&engine.world);
        let (mut parameters, mut slots) = (Vec::new(), Vec::new());
        for parameter in engine.model.saved() {
            let (name, sharding) = (&parameter.name, engine.model.sharding(parameter));
            let is_copied = in_background && parameter.trainable;
            shards.add(name, &sharding, || self.take(engine, name, is_copied))?;
            parameters.push(name.clone());
            if with_optimizer && parameter.trainable {
                for StateSlot { name, sharding, .. } in
                    self.optimizer.slots(parameter, engine.model.mesh)
                {
                    shards.add(&name, &sharding, || self.take(engine, &name, is_copied))?;
                    slots.push(name);
                }
            }
        }
        let tensors = RankWriter {
            shards,
            parameters,
            slots,
            shared: self.shared.clone(),
            model: self.full_model.clone(),
        };
        let Some(writer) = self.writer.clone() else {
            self.start(move || tensors.serve());
            return if in_background { Ok(()) } else { self.wait() };
        };
        let (state, mut logs) = (state.clone(), Vec::new());
        for &name in Reporter::LOGS {
            let path = writer.folder.path().join(name);
            if path.exists() {
                logs.push((name, fs::read(path)?));
            }
        }
        // A process's last checkpoint gets all the metrics, since users resume from a copy of it.
        let metrics = writer
            .folder
            .logs()
            .metrics_to_copy(after != AfterSave::Continue)?;
        let snapshot = Snapshot {
            state,
            logs,
            metrics,
            rollouts,
        };
        self.start(move || {
            tensors
                .shards
                .lead(|| writer.checkpoint(&snapshot, &tensors))
        });
        if in_background { Ok(()) } else { self.wait() }
    }

    /// This rank's shard of the tensor `name`, or with `is_copied` a copy that later steps leave alone.
    fn take(&mut self, engine: &Engine, name: &str, is_copied: bool) -> Result<Tensor> {
        let live = engine.backend.get(name)?;
        if !is_copied {
            return Ok(live);
        }
        match self.copies.get(name) {
            Some(copy) => copy.slice_set(&live, 0, 0)?,
            None => drop(self.copies.insert(name.into(), live.copy()?)),
        }
        Ok(self.copies[name].clone())
    }

    /// Returns the error of a failed background job, and starts an upload of the logs to a bucket if
    /// one is due. It never blocks.
    pub fn poll(&mut self) -> Result<()> {
        if self.job.as_ref().is_none_or(JoinHandle::is_finished) {
            self.wait()?;
            let is_due = self.last_job.elapsed() >= UPLOAD_INTERVAL;
            if let Some(writer) = (self.writer.clone()).filter(|it| is_due && it.folder.is_remote())
            {
                self.start(move || {
                    writer.publish();
                    Ok(())
                });
            }
        }
        Ok(())
    }

    fn start(&mut self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        self.job = Some(thread::spawn(job));
        self.last_job = Instant::now();
    }

    /// Waits for the background job, and returns its error.
    pub fn wait(&mut self) -> Result<()> {
        let ended = self.job.take().map_or(Ok(Ok(())), JoinHandle::join);
        ended.map_err(|_| anyhow!("the thread that saves checkpoints failed"))?
    }

    /// Writes the result. On rank 0, returns its tensors unless they are sharded.
    pub fn result(
        &mut self,
        engine: &Engine,
        state: &TrainerState,
    ) -> Result<Vec<(String, Tensor)>> {
        self.wait()?;
        self.copies.clear();
        let (mut shards, mut names) = (SavedShards::new(&engine.world), Vec::new());
        for parameter in engine.model.saved() {
            let (name, sharding) = (&parameter.name, engine.model.sharding(parameter));
            shards.add(name, &sharding, || engine.backend.get(name))?;
            names.push(name.clone());
        }
        match &self.writer {
            Some(writer) => {
                shards.lead(|| writer.result(state, &shards.gathered(&names, true)?))?
            }
            None => shards.serve()?,
        }
        let whole = |name: String| shards.whole(&name).map(|tensor| (name, tensor));
        Ok((names.into_iter().map(whole).collect::<Option<_>>()).unwrap_or_default())
    }

    /// Loads the weights of the best checkpoint, which was saved after `step`. Every rank must call it.
    pub fn restore_best(&mut self, engine: &mut Engine, step: usize) -> Result<()> {
        self.wait()?;
        engine.weights_changed();
        let Engine {
            model,
            backend,
            world,
            ..
        } = engine;
        let open = |writer: &Writer| {
            let named = writer.settings.resume_from_checkpoint.as_deref();
            let best = (writer.folder.checkpoints().open(step, named, world))
                .context("load_best_model_at_end cannot load the best checkpoint")?;
            log::info!(
                "The result is the best checkpoint, {}",
                best.address().display()
            );
            anyhow::Ok(best)
        };
        world.without_timeout(|| {
            let best =
                open_together(world, || self.writer.as_deref().map(open).transpose())?.flatten();
            restore(
                model.trainable(),
                model.mesh,
                &mut **backend,
                world,
                best.as_ref(),
                None,
            )
        })
    }

    /// Adds the settings and the metrics to the result's model card. The result has `step`'s weights.
    pub fn complete_card(&self, step: usize) -> Result<()> {
        (self.writer.iter()).try_for_each(|it| {
            ModelCard::complete(it.folder.path(), it.folder.path(), &it.settings, step)
        })
    }
}

/// However a run ends, a checkpoint under way is completed and the logs reach the bucket.
impl Drop for Saver {
    fn drop(&mut self) {
        if let Err(error) = self.wait() {
            log::warn!("{error:#}");
        }
        self.writer.iter().for_each(|writer| writer.publish());
    }
}

impl Writer {
    fn checkpoint(&self, snapshot: &Snapshot, tensors: &RankWriter) -> Result<()> {
        let model = |folder: &Path| {
            let (stored, weights) = (tensors.write(folder)?, tensors.weights()?);
            match tensors.writes_weights() {
                true => save_model_configs(
                    folder,
                    &self.base.config()?,
                    &weights,
                    DType::F32,
                    &self.sidecars(),
                )?,
                false => self.model(folder, &weights, DType::F32)?,
            }
            let step = snapshot.state.progress.step;
            ModelCard::complete(folder, self.folder.path(), &self.settings, step).map(|()| stored)
        };
        self.folder.checkpoints().save(snapshot, model)?;
        self.folder
            .checkpoints()
            .rotate(&snapshot.state, self.settings.save_total_limit)?;
        self.publish();
        Ok(())
    }

    fn result(&self, state: &TrainerState, trained: &[(String, GatheredTensor)]) -> Result<()> {
        // The process that saved the last checkpoint may have been killed before it removed old ones.
        self.folder
            .checkpoints()
            .rotate(state, self.settings.save_total_limit)?;
        // A short run's updates are smaller than bf16's precision, so weights are rounded only on request.
        let dtype = match self.settings.dtype {
            Some(Dtype::Bfloat16) => DType::BF16,
            _ => DType::F32,
        };
        if dtype == DType::BF16 && self.lora.is_none() {
            log::warn!(
                "dtype=bfloat16 rounds the saved weights, which can erase small updates; leave it unset to save f32"
            );
        }
        (self.folder).save_result(|path| self.model(path, trained, dtype))
    }

    /// Writes what PEFT or transformers loads. An adapter is f32 whatever `dtype` is.
    fn model(
        &self,
        folder: &Path,
        trained: &[(String, GatheredTensor)],
        dtype: DType,
    ) -> Result<()> {
        let sidecars = self.sidecars();
        match &self.lora {
            Some(lora) => save_adapter(folder, lora, trained, &sidecars),
            None => save_model(folder, &self.base.config()?, trained, dtype, &sidecars),
        }
    }

    fn sidecars(&self) -> Sidecars<'_> {
        Sidecars {
            base: Some(&self.base),
            chat_template: self.chat_template.as_deref(),
            additions: Some(&self.additions),
            eos_token: self.eos_token.as_deref(),
            stop_tokens: &self.stop_tokens,
            prompt_format: Some(self.prompt_format),
            dataset: self.settings.data.dataset_name.as_deref(),
            quantization: self.quantization,
            score_head: self.score_head.as_ref(),
            pad_token: self.pad_token.as_deref(),
            score_input: self.score_input.as_ref(),
        }
    }

    /// Uploads the folder to its bucket. A failure is only a warning, since the next upload retries.
    fn publish(&self) {
        if let Err(error) = self.folder.publish() {
            log::warn!("{error:#}");
        }
    }
}
