//! Builds the model that the settings describe, and opens its weight files.

use anyhow::{Result, anyhow, ensure};
use candle_core::DType;

use super::{
    head::HeadChoice,
    memory::MemoryBudget,
    method::{Precision, choose_decay, frozen_parts, method},
    model::{Model, Purpose, Teacher},
    quantization::Quantization,
    teachers::{TeacherFiles, check_ids},
    vocabulary::{Vocabulary, keep_frozen_tables, model_config, model_limits},
    weights::StoredModel,
};
use crate::config::{Settings, TrainerKind};
use ft_config::BadConfig;
use ft_data::{Data, Dataset, LabelMap, Tokenizer, TokenizerAdditions};
use ft_graph::Mesh;
use ft_hub::{Adapter, ModelFiles, Weights};
use ft_models::{
    Decoder, DecoderConfig,
    nn::{Method, ModelPart, lora_config::TokenIndices},
};
use ft_runtime::backend::{Backend, Buckets};

/// A model whose config has been read, but not its weights. Its builder methods fit the model to
/// the tokenizer and the data, and [`open`](Self::open) finishes it.
#[derive(Clone)]
pub struct Loader<'a> {
    settings: &'a Settings,
    files: &'a ModelFiles,
    purpose: Purpose,
    /// The dtype that the backend computes fastest in.
    fastest: DType,
    /// Whether the backend's kernels upcast bf16 weights as they read them, at no cost.
    widens_freely: bool,
    quantization: Quantization,
    /// Whether any training example has an image.
    trains_on_images: bool,
    /// `None` assumes one image in an example.
    most_image_tokens: Option<usize>,
    mesh: Mesh,
    buckets: Buckets,
    vocabulary: Vocabulary<'a>,
    head: HeadChoice,
    teachers: Vec<(&'a TeacherFiles, Loader<'a>)>,
    pub config: DecoderConfig,
}

impl<'a> Loader<'a> {
    /// A loader for one device. It refuses a model that is not supported or cannot fit in memory,
    /// before anything large is downloaded.
    pub fn new(
        settings: &'a Settings,
        files: &'a ModelFiles,
        purpose: Purpose,
        backend: &dyn Backend,
    ) -> Result<Self> {
        Self::on(Mesh::ALONE, settings, files, purpose, backend)
    }

    /// As [`new`](Self::new), for a model that is sharded over `mesh`.
    pub fn on(
        mesh: Mesh,
        settings: &'a Settings,
        files: &'a ModelFiles,
        purpose: Purpose,
        backend: &dyn Backend,
    ) -> Result<Self> {
        let loader = Self::without_memory_check(mesh, settings, files, purpose, backend)?;
        loader.checked_to_fit(backend)
    }

    /// Refuses a model whose weights, with those of its teachers, cannot fit in memory.
    pub fn checked_to_fit(self, backend: &dyn Backend) -> Result<Self> {
        // The data is not read yet, so check the cheapest case, in which no vision weights train.
        let model = self.clone().with_images(false, 0).model()?;
        (MemoryBudget::new(self.settings)?).check_fits(
            self.settings,
            &model,
            self.purpose,
            backend,
        )?;
        Ok(self)
    }

    /// As [`on`](Self::on), but accepts a model that does not fit, so that `ft plan` can report it.
    pub fn without_memory_check(
        mesh: Mesh,
        settings: &'a Settings,
        files: &'a ModelFiles,
        purpose: Purpose,
        backend: &dyn Backend,
    ) -> Result<Self> {
        let (mut config, head) = (model_config(files)?, HeadChoice::of(files)?);
        if purpose == Purpose::Training {
            head.check(settings).map_err(BadConfig::mark)?;
            config =
                (config.with_head(head.num_labels(settings.trainer))).map_err(BadConfig::mark)?;
        }
        check_tensor_parallelism(&config, mesh.tensor).map_err(BadConfig::mark)?;
        Ok(Self {
            settings,
            files,
            purpose,
            fastest: backend.fastest_dtype(),
            widens_freely: backend.accelerator().is_none(),
            quantization: Quantization::new(settings, files, backend).map_err(BadConfig::mark)?,
            trains_on_images: true,
            most_image_tokens: None,
            mesh,
            buckets: (backend.accelerator()).map_or(Buckets::FINE, |device| device.buckets),
            vocabulary: Vocabulary::of(&config),
            head,
            teachers: Vec::new(),
            config,
        })
    }

    /// Gives the model these teachers, which load and are sharded with it.
    pub fn with_teachers(
        mut self,
        teachers: &'a [TeacherFiles],
        backend: &dyn Backend,
    ) -> Result<Self> {
        for teacher in teachers {
            let (settings, files) = (&teacher.settings, &teacher.files);
            let open = || {
                let loader = Self::without_memory_check(
                    self.mesh,
                    settings,
                    files,
                    Purpose::Generation,
                    backend,
                )?;
                ensure!(
                    loader.head.stored.is_none(),
                    "it has a score head, and a teacher must be a language model"
                );
                Ok(loader)
            };
            self.teachers.push((teacher, teacher.blame(open())?));
        }
        Ok(self)
    }

    /// Refuses a teacher that cannot read this tokenizer's tokens or these splits of data.
    pub fn check_teachers(&self, tokenizer: &Tokenizer, splits: &[&Dataset]) -> Result<()> {
        let teachers = self.teachers.iter().map(|it| it.0);
        let student = (&self.config, tokenizer);
        (teachers.clone()).try_for_each(|it| it.check(self.settings, student, splits))?;
        check_ids(teachers, splits)
    }

    /// Adds to `model` each teacher that `load` declares, and returns what else `load` gave.
    fn add_teachers<T>(
        &self,
        model: &mut Model,
        load: impl Fn(Self) -> Result<(Model, T)>,
    ) -> Result<Vec<T>> {
        let add = |(index, (files, loader)): (usize, &(&TeacherFiles, Self))| {
            let loader = loader.clone().with_images(false, model.most_image_tokens);
            let (mut own, rest) = files.blame(load(loader))?;
            // An adapter is declared as trainable even where it only runs.
            (own.decoder.parameters.iter_mut()).for_each(|it| it.trainable = false);
            model.teachers.push(Teacher {
                name: files.settings.model_name_or_path.clone(),
                ids: files.ids.clone(),
                index,
                model: own,
            });
            Ok(rest)
        };
        self.teachers.iter().enumerate().map(add).collect()
    }

    /// Fits the model to its data. Without images, a tower and its projector do not train.
    pub fn for_data(self, data: &Data) -> Self {
        let most = |split: &Dataset| split.counts().most_image_tokens;
        let (training, held_out) = (most(&data.train), data.eval.as_ref().map_or(0, most));
        (self.with_images(training > 0, training.max(held_out))).with_labels(data.labels.as_ref())
    }

    /// Gives a classifier that is to be trained an output for each of its data's labels.
    pub fn with_labels(mut self, labels: Option<&LabelMap>) -> Self {
        if self.purpose == Purpose::Training && labels.is_some() {
            self.head.labels = labels.cloned();
            self.config.num_labels = self.head.num_labels(self.settings.trainer);
        }
        self
    }

    /// Refuses a model whose stored head is not the one that `trainer` evaluates, on data with
    /// these `labels` if they are known.
    pub fn check_trainer(&self, labels: Option<&LabelMap>) -> Result<()> {
        let (name, trainer) = (&self.settings.model_name_or_path, self.settings.trainer);
        ensure!(
            self.head.stored.is_some() || !trainer.has_score_head(),
            BadConfig::mark(anyhow!(
                "{name} is a language model, and has no score head for trainer={trainer} to \
                 evaluate: train one with `ft {trainer}`"
            ))
        );
        let head = HeadChoice {
            labels: labels.or(self.head.labels.as_ref()).cloned(),
            stored: self.head.stored.clone(),
        };
        head.check(self.settings).map_err(BadConfig::mark)
    }

    /// Fits the model to data whose examples have at most `most_image_tokens` image tokens.
    pub fn with_images(self, trains_on_images: bool, most_image_tokens: usize) -> Self {
        Self {
            trains_on_images,
            most_image_tokens: Some(most_image_tokens),
            ..self
        }
    }

    /// Grows the embedding and the head for the tokenizer's new tokens, unless they have spare
    /// rows.
    pub fn for_tokenizer(
        mut self,
        tokenizer: &'a Tokenizer,
        additions: &TokenizerAdditions,
    ) -> Self {
        self.config.vocab_size = model_limits(&self.config, additions).vocabulary;
        (self.vocabulary).add_tokens(tokenizer, additions, self.config.vocab_size);
        self
    }

    /// Says whether the data is chats. If so, a new adapter also trains the rows of the chat
    /// template's special tokens that the base model never learnt.
    pub fn trains_on_chats(mut self, trains_on_chats: bool) -> Self {
        self.vocabulary.trains_on_chats = trains_on_chats;
        self
    }

    /// Makes a resumed run train exactly the token rows that its checkpoint has.
    pub fn resuming(mut self, tokens: Option<TokenIndices>) -> Self {
        self.vocabulary.resumed = tokens;
        self
    }

    /// Declares the model from its config alone, with no weight file opened.
    pub fn model(&self) -> Result<Model> {
        let mut model = self.model_for(None)?;
        self.add_teachers(&mut model, |loader| Ok((loader.model()?, ())))?;
        Ok(model)
    }

    fn model_for(&self, base: Option<&Weights>) -> Result<Model> {
        let mut labels = self.head.labels.clone();
        if self.purpose == Purpose::Training {
            self.head.check(self.settings).map_err(BadConfig::mark)?;
            labels = labels.filter(|_| self.settings.trainer == TrainerKind::Classify);
        }
        let method = match method(
            self.settings,
            &self.config,
            self.files.adapter().map(Adapter::lora),
        )? {
            Method::Full if self.purpose == Purpose::Generation => Method::Frozen,
            Method::Lora(mut lora) => {
                (self.vocabulary)
                    .choose_token_rows(&mut lora, &self.config, self.purpose)
                    .map_err(BadConfig::mark)?;
                Method::Lora(lora)
            }
            method => method,
        };
        let widens = self.widens_freely && !self.files.is_fresh();
        let precision = Precision::new(self.settings, self.fastest, self.config.dtype, widens);
        let mut parts = frozen_parts(self.settings, &self.config);
        if !self.trains_on_images {
            parts.extend([ModelPart::Tower, ModelPart::Projector]);
        }
        // Full fine-tuning saves the frozen parts too, so they must not be rounded to bf16.
        let frozen = match method {
            Method::Full if self.config.dtype != Some(DType::BF16) => DType::F32,
            _ => precision.frozen,
        };
        let most_image_tokens = (self.config.vision.as_ref()).map_or(0, |vision| {
            self.most_image_tokens.unwrap_or(vision.usual_tokens())
        });
        // As in TRL, `disable_dropout` leaves `lora_dropout` in the config that is saved.
        let mut applied = method.clone();
        if let (Method::Lora(lora), true) = (&mut applied, self.settings.disable_dropout) {
            lora.dropout = 0.0;
        }
        let mut decoder = Decoder::freezing(self.config.clone(), &applied, frozen, &parts);
        choose_decay(self.settings, &mut decoder.parameters);
        decoder.neftune_alpha = self.settings.neftune_noise_alpha;
        let mut model = Model {
            decoder,
            method,
            precision,
            labels,
            most_image_tokens,
            mesh: self.mesh,
            buckets: self.buckets,
            teachers: Vec::new(),
        };
        (self.quantization.apply(&mut model, self.purpose, base)).map_err(BadConfig::mark)?;
        Ok(model)
    }

    /// Downloads the weight files if need be, and checks that they match the model's parameters.
    pub fn open(mut self) -> Result<(Model, StoredModel)> {
        let (mut model, mut stored) = self.open_alone()?;
        stored.teachers = self.add_teachers(&mut model, |loader| {
            let files = loader.files;
            let (teacher, stored) = loader.open()?;
            Ok(match self.purpose {
                Purpose::Training => (teacher, stored.hashing(files)),
                Purpose::Generation => (teacher, stored),
            })
        })?;
        Ok((model, stored))
    }

    /// As [`Self::open`], without the teachers.
    fn open_alone(&mut self) -> Result<(Model, StoredModel)> {
        if self.files.is_fresh() {
            return Ok((self.model_for(None)?, StoredModel::default()));
        }
        // The weight files overrule the config on tying, dtype and the pooling head.
        let mut base = self.files.weights()?;
        self.config.tied = self.config.tied && base.tie_head()?;
        self.config.dtype = Some(if base.is_bf16() {
            DType::BF16
        } else {
            DType::F32
        });
        if let Some(vision) = &mut self.config.vision {
            vision.tower.pooling_head = base
                .names()
                .any(|name| ModelPart::of(name) == ModelPart::PoolingHead);
        }

        let is_new_adapter = self.settings.use_peft && self.files.adapter().is_none();
        let generates = self.config.num_labels.is_none();
        if is_new_adapter && generates && self.settings.data.train_chat_markers {
            (self.vocabulary).add_untrained_markers(&base, self.config.layout())?;
        }

        let mut model = self.model_for(Some(&base))?;
        self.vocabulary.log_changes(&model, self.purpose);
        if self.purpose == Purpose::Training {
            self.head.log(self.settings, &model);
        }
        ensure!(
            self.purpose != Purpose::Training || model.trainable().next().is_some(),
            "nothing is left to train: check freeze_language_model, freeze_vision_tower, \
             freeze_projector and lora_target_modules. A tower and its projector train only on \
             data with images"
        );
        let adapter = match (self.files.adapter(), &model.method) {
            (Some(adapter), Method::Lora(lora)) => {
                Some(adapter.weights(lora, &base, self.config.tied)?)
            }
            _ => None,
        };
        let base = Some(base);
        let stored = StoredModel {
            base,
            adapter,
            teachers: Vec::new(),
        };
        stored.check(self.files, &model, self.vocabulary.stored_size)?;
        if let (Some(adapter), Purpose::Training) = (&stored.adapter, self.purpose) {
            keep_frozen_tables(&mut model, adapter);
        }
        Ok((model, stored))
    }
}

/// Refuses a number of tensor-parallel ranks that does not divide the heads of every layer.
fn check_tensor_parallelism(config: &DecoderConfig, ranks: usize) -> Result<()> {
    for layer in Decoder::frozen(config.clone()).text.layers {
        let heads = layer.mixer.heads();
        ensure!(
            heads.is_multiple_of(ranks),
            "tensor_parallelism={ranks} does not divide the model's {heads} query heads \
             (`num_attention_heads`): use a divisor of {heads}, and fsdp_parallelism for the rest"
        );
    }
    Ok(())
}
