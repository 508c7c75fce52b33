//! Runs a reward model or a classifier. It needs one forward pass and no KV cache, so its sequences
//! are packed into micro-batches as in evaluation.

use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};

use super::{dispatch::MAX_PROGRAMS, request::check_prompt, sent_prompt::SentPrompt};
use crate::{
    checkpoint::{PromptFormat, ScoreConfig, ScoreInput},
    config::Settings,
    engine::Engine,
    load::{self, Loader, Purpose},
    objectives::{Objective, Scores},
};
use ft_config::BadConfig;
use ft_data::{Example, Label, Prompt, ScoredInput, Tokenizer, source::Origin};
use ft_hub::ModelFiles;
use ft_models::DecoderConfig;
use ft_runtime::comm::World;

/// The tokens in a micro-batch, unless `micro_batch_tokens` is set.
pub const SCORING_BUDGET: usize = 1024;

/// A sequence with its group's index and the index of its pooled token.
type Numbered<P> = (usize, usize, P);

/// What the users of a [`Scorer`] need to make its inputs and to read its outputs.
pub struct ScoredModel {
    pub head: ScoreConfig,
    pub tokenizer: Tokenizer,
    /// Whether the model was trained on chats or on plain text.
    pub prompt_format: PromptFormat,
    /// The number of tokens to which training cut a classifier's texts, if it is recorded.
    pub max_length: Option<usize>,
    config: DecoderConfig,
}

impl ScoredModel {
    /// The most tokens that the model can read.
    pub fn context(&self) -> usize {
        self.config.context
    }

    /// Refuses an input that this model cannot score.
    pub fn check(&self, input: &ScoredInput) -> Result<()> {
        check_prompt(&input.prompt, &self.config)?;
        let (pooled, length) = (input.pooled, input.prompt.input_ids.len());
        ensure!(
            pooled < length,
            "token {pooled} is to be scored, but the input has only {length}"
        );
        Ok(())
    }

    /// An input whose last token that is not padding is scored, as in transformers.
    pub fn input(&self, prompt: impl Into<Prompt>) -> Result<ScoredInput> {
        let (prompt, pad_id) = (prompt.into(), self.tokenizer.pad_id(None)?);
        let pooled = (prompt.input_ids.iter()).rposition(|&id| Some(id) != pad_id);
        Ok(ScoredInput {
            prompt,
            pooled: pooled.unwrap_or(0),
            is_truncated: false,
        })
    }
}

/// Scores sequences with a reward model or a classifier from a Hub id, a model's folder or an
/// adapter's folder.
///
/// ```no_run
/// let mut scorer = ft::Scorer::open("runs/classifier")?;
/// let model = scorer.model().clone();
/// let input = model.input(model.tokenizer.text_prompt("Where is my parcel?")?)?;
/// let logits = &scorer.score(vec![vec![input]])?[0];
/// println!("{:?}: {logits:?}", model.head.names);
/// # anyhow::Ok(())
/// ```
pub struct Scorer {
    engine: Engine,
    model: Arc<ScoredModel>,
    budget: usize,
    /// Whether a pass has begun and not ended, in which case the other ranks are not listening.
    is_mid_pass: bool,
}

impl Scorer {
    /// Loads a Hub id or a folder on one device, with the default settings.
    pub fn open(name_or_path: &str) -> Result<Self> {
        Self::new(&Settings {
            model_name_or_path: name_or_path.into(),
            ..Settings::default()
        })
    }

    /// Loads `model_name_or_path` on one device. Of the other settings it uses the revision, the
    /// types, the backend and the chat template.
    pub fn new(settings: &Settings) -> Result<Self> {
        Self::on(settings, World::alone())
    }

    /// Loads `model_name_or_path` on one rank of a job. Every rank but the leader must then
    /// [`follow`](Self::follow).
    pub(crate) fn on(settings: &Settings, mut world: World) -> Result<Self> {
        let (backend, name) = (
            settings.open_backend(&mut world)?,
            &settings.model_name_or_path,
        );
        let (mesh, revision) = (
            settings.mesh_of(&world)?,
            settings.model_revision.as_deref(),
        );
        let load = || {
            let files = world.local_main_process_first(|| ModelFiles::open(name, revision))?;
            let head = ScoreConfig::of(&files)?.ok_or_else(|| {
                BadConfig::mark(anyhow!(
                    "{name} is a language model, and has no score head: train one with `ft reward` \
                     or `ft classify`"
                ))
            })?;
            let (tokenizer, additions) = load::tokenizer(settings, &files)?;
            let loader = Loader::on(mesh, settings, &files, Purpose::Generation, &*backend)?;
            let loader = loader.for_tokenizer(&tokenizer, &additions);
            let (model, stored) = world.local_main_process_first(|| loader.open())?;
            let parameters = stored.load_shards(&model, settings.seed, world.rank())?;
            // Published reward models are trained on chats, and published classifiers on texts.
            let usual = match head.is_reward_model() {
                true => PromptFormat::default_for(&tokenizer),
                false => PromptFormat::Plain,
            };
            let scored = ScoredModel {
                prompt_format: PromptFormat::recorded(&files)?.unwrap_or(usual),
                max_length: ScoreInput::recorded(&files)?.and_then(|it| it.max_length),
                config: model.decoder.config.clone(),
                head,
                tokenizer,
            };
            let engine = Engine::new(model, backend, parameters)?.in_world(&world);
            world.barrier()?;
            anyhow::Ok((engine, scored))
        };
        let (engine, model) = world.without_timeout(load)?;
        Ok(Self {
            engine,
            model: model.into(),
            budget: settings.micro_batch_tokens.unwrap_or(SCORING_BUDGET),
            is_mid_pass: false,
        })
    }

    pub fn model(&self) -> &Arc<ScoredModel> {
        &self.model
    }

    /// The head's outputs for each input, in order: rewards, or a classifier's logits. The inputs of
    /// a group, such as several answers to one prompt, share the pass over their common start.
    pub fn score(&mut self, groups: Vec<Vec<ScoredInput>>) -> Result<Vec<Vec<f32>>> {
        ensure!(!self.is_mid_pass, "an earlier pass of the scorer failed");
        (groups.iter().flatten()).try_for_each(|input| self.model.check(input))?;
        let (world, replicas) = (&self.engine.world, self.engine.model.mesh.batch_group());
        let mut shares = Vec::from_iter((0..replicas.size).map(|_| Vec::new()));
        for (group, inputs) in groups.into_iter().enumerate() {
            let numbered = inputs.into_iter().map(|it| (group, it.pooled, it.prompt));
            shares[group % replicas.size].extend(numbered);
        }
        self.is_mid_pass = true;
        for rank in (0..world.size()).filter(|&rank| rank != world.leader()) {
            let share = shares[replicas.index(rank)].iter();
            let sent =
                share.map(|(group, pooled, prompt)| (group, pooled, SentPrompt::from(prompt)));
            world.send(rank, &serde_json::to_vec(&Vec::from_iter(sent))?);
        }
        let own = shares.swap_remove(replicas.index(world.rank()));
        let scores = self.run(own)?;
        self.is_mid_pass = false;
        ensure!(
            scores.iter().flatten().all(|score| score.is_finite()),
            "the model's scores are not finite, so its weights may be damaged"
        );
        Ok(scores)
    }

    /// Does this rank's share of the leader's inputs, until the leader's scorer is dropped.
    pub(crate) fn follow(mut self) -> Result<()> {
        let world = self.engine.world.clone();
        loop {
            let message = world.without_timeout(|| world.receive(world.leader()))?;
            let share: Option<Vec<Numbered<SentPrompt>>> = serde_json::from_slice(&message)?;
            let Some(share) = share else {
                return Ok(());
            };
            let read = |(group, pooled, sent): Numbered<SentPrompt>| {
                anyhow::Ok((group, pooled, sent.try_into()?))
            };
            self.run(share.into_iter().map(read).collect::<Result<_>>()?)?;
        }
    }

    fn run(&mut self, inputs: Vec<Numbered<Prompt>>) -> Result<Vec<Vec<f32>>> {
        self.engine.limit_programs(MAX_PROGRAMS)?;
        score_on(&mut self.engine, inputs, self.budget)
    }
}

/// Scores this rank's inputs, and returns all ranks' scores in the order of their groups.
pub fn score_on(
    engine: &mut Engine,
    inputs: Vec<Numbered<Prompt>>,
    budget: usize,
) -> Result<Vec<Vec<f32>>> {
    let example = |(id, (group, pooled, prompt)): (u64, Numbered<Prompt>)| Example {
        loss_mask: (0..prompt.input_ids.len()).map(|at| at == pooled).collect(),
        input_ids: prompt.input_ids,
        images: prompt.images,
        bidirectional: prompt.bidirectional,
        answers: Vec::new(),
        label: Label::None,
        batch_row: group,
        id,
        origin: Origin::new("the input".into(), id + 1),
    };
    let examples = Vec::from_iter((0..).zip(inputs).map(example));
    let own = examples.iter().map(|it| it.input_ids.len()).max();
    // All ranks must hold the same RoPE tables, since their length is part of a program.
    let longest = engine.world.all_gather_object(own)?.into_iter().max();
    let Some(longest) = longest.flatten() else {
        return Ok(Vec::new());
    };
    engine.ensure_rope_tables(longest)?;
    let objective: Arc<dyn Objective> = Arc::new(Scores);
    let sums = engine
        .evaluate(&objective, &examples, budget)
        .context("cannot score the inputs")?;
    Ok(sums.examples.into_iter().map(|it| it.sums).collect())
}

impl Drop for Scorer {
    fn drop(&mut self) {
        let world = &self.engine.world;
        if world.is_leader() && !self.is_mid_pass {
            let others = (0..world.size()).filter(|&rank| rank != world.leader());
            others.for_each(|rank| world.send(rank, b"null"));
        }
    }
}
