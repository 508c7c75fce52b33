//! Samples a batch of completions, has them rewarded, and lets the objective assess them.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::{
    sampler::{BatchKey, CompletionSampler, length_metrics},
    schedule::own_completions,
};
use crate::{
    config::Settings,
    engine::{Engine, Halt},
    generate::{self, TokenRules},
    objectives::{Experience, GenerationBatch, Objective, Rollout},
    report::{SampledBatch, SampledCompletion},
    rewards::{RewardInput, Rewards, RunState, Scored},
};
use ft_config::BadConfig;
use ft_data::{DataParallelShard, Dataset, Example, Tokenizer};
use ft_hub::ModelFiles;
use ft_models::DecoderConfig;

/// The most programs that a run keeps. Completions have any length, so a long run meets ever more shapes.
const MAX_PROGRAMS: usize = 256;
/// The rows in which a reward looks for its columns before the run starts.
const CHECKED_ROWS: u64 = 16;

/// Starts the trainer's rewards, if it has any, and checks that they find their columns in each of
/// the `splits`. It needs no weights.
pub fn open_rewards<'a>(
    settings: &Settings,
    files: &ModelFiles,
    tokenizer: &Tokenizer,
    splits: impl IntoIterator<Item = &'a Dataset>,
) -> Result<Option<Rewards>> {
    if !settings.trainer.has_rewards() {
        return Ok(None);
    }
    let mut rewards = Rewards::open(settings)?;
    rewards.read_model(files, tokenizer)?;
    warn_of_hidden_tokens(settings, tokenizer);
    for data in splits {
        let first = data.examples_in(0..data.example_count().min(CHECKED_ROWS));
        let first = first.collect::<Result<Vec<_>>>()?;
        rewards.check_rows(&first.iter().map(row_of).collect::<Result<Vec<_>>>()?)?;
    }
    Ok(Some(rewards))
}

/// Warns of added tokens that a reward for a format would look for in vain.
fn warn_of_hidden_tokens(settings: &Settings, tokenizer: &Tokenizer) {
    let (vocabulary, stop) = (tokenizer.as_ref(), TokenRules::of(tokenizer).stop);
    let is_hidden = |id: u32| {
        !stop.contains(&id) && vocabulary.decode(&[id], true).is_ok_and(|it| it.is_empty())
    };
    let added = settings.data.additional_special_tokens.iter().cloned();
    let hidden =
        Vec::from_iter(added.filter(|it| vocabulary.token_to_id(it).is_some_and(is_hidden)));
    if !hidden.is_empty() {
        log::warn!(
            "rewards read completions without special tokens, so they will not see {}. To reward \
             these, remove them from `additional_special_tokens`, or read `completion_ids`",
            hidden.join(" ")
        );
    }
}

fn row_of(prompt: &Example) -> Result<&str> {
    prompt.label.prompt_row().context("a prompt has no row")
}

/// Some prompts, each of which has a group of adjacent completions. Every rank has them all.
#[derive(Clone, Copy)]
pub(super) struct PromptGroups<'a> {
    pub prompts: &'a [Example],
    pub group: usize,
}

impl<'a> PromptGroups<'a> {
    /// The number of completions over all ranks.
    pub fn len(self) -> usize {
        self.prompts.len() * self.group
    }

    pub fn prompt_of(self, index: usize) -> &'a Example {
        &self.prompts[index / self.group]
    }

    pub fn completion_of(self, rollout: &Rollout) -> &[u32] {
        &rollout.example.input_ids[self.prompt_of(rollout.index()).input_ids.len()..]
    }

    /// This rank's completions, by their indices, if each `run` of them is divided among the replicas.
    pub fn own(self, engine: &Engine, run: usize) -> Vec<usize> {
        let replicas = engine.model.mesh.batch_group();
        let shard = DataParallelShard {
            rank: replicas.index(engine.world.rank()),
            size: replicas.size,
        };
        own_completions(shard, self.len(), run)
    }
}

/// How a batch is scored.
#[derive(Clone, Copy)]
pub(super) struct ScoringContext<'a> {
    pub objective: &'a dyn Objective,
    /// The most tokens in a micro-batch.
    pub budget: usize,
    pub run: RunState,
    pub is_training: bool,
}

/// What a scored batch adds to the logs.
pub struct BatchSummary {
    /// Metrics of the completions and of their rewards, under TRL's names.
    pub metrics: Vec<(String, f64)>,
    /// The tokens of each completion and of its prompt, over all ranks.
    pub tokens: u64,
    /// Only the leader has the completions themselves.
    pub completions: Option<SampledBatch>,
}

/// What a replica tells the leader of one completion.
#[derive(Serialize, Deserialize)]
struct SentCompletion {
    index: usize,
    ids: Vec<u32>,
    text: String,
    rewards: Vec<Option<f64>>,
    extra: BTreeMap<String, Value>,
}

pub struct Collector {
    sampler: CompletionSampler,
    /// Distillation has no rewards.
    pub rewards: Option<Rewards>,
    masks_truncated: bool,
}

impl Collector {
    pub fn new(
        settings: &Settings,
        tokenizer: &Tokenizer,
        config: &DecoderConfig,
        rewards: Option<Rewards>,
    ) -> Self {
        Self {
            sampler: CompletionSampler::new(settings, tokenizer, config),
            rewards,
            masks_truncated: settings.mask_truncated_completions,
        }
    }

    /// Samples this rank's share of each `run` of completions. Every rank must call it.
    pub(super) fn sample(
        &self,
        engine: &mut Engine,
        groups: PromptGroups,
        run: usize,
        key: BatchKey,
    ) -> Result<Vec<Rollout>> {
        engine.limit_programs(MAX_PROGRAMS)?;
        let own = groups.own(engine, run);
        let prompts = own.iter().map(|&index| (index, groups.prompt_of(index)));
        let completions = self.sampler.sample(engine, key, prompts)?;
        let rollouts = own.iter().zip(completions).map(|(&index, tokens)| {
            let ids = Vec::from_iter(tokens.iter().map(|it| it.token));
            let experience = Experience {
                sampled_entropy: Some(tokens.iter().map(|it| it.entropy).sum()),
                ..Experience::default()
            };
            self.rollout(groups, index, &ids, experience)
        });
        Ok(rollouts.collect())
    }

    /// Joins the completion with this index to its prompt.
    pub(super) fn rollout(
        &self,
        groups: PromptGroups,
        index: usize,
        completion: &[u32],
        experience: Experience,
    ) -> Rollout {
        let mut example = groups.prompt_of(index).clone();
        let has_loss = !(self.masks_truncated && self.sampler.is_truncated(completion));
        example.input_ids.extend(completion);
        example.loss_mask.resize(example.input_ids.len(), has_loss);
        (example.id, example.batch_row) = (index as u64, index / groups.group);
        Rollout {
            example,
            experience,
        }
    }

    /// Rewards this rank's completions, and fills in their experience. If a reward fails on any rank,
    /// it fails with [`Halt`] on all. Every rank must call it.
    pub(super) fn score(
        &mut self,
        engine: &mut Engine,
        tokenizer: &Tokenizer,
        groups: PromptGroups,
        rollouts: &mut [Rollout],
        context: ScoringContext,
    ) -> Result<BatchSummary> {
        // Of the ranks that hold the same completions, only the first rewards them.
        let is_first = engine.model.mesh.example_group().index(engine.world.rank()) == 0;
        let own = &rollouts[..if is_first { rollouts.len() } else { 0 }];
        let scored = self.reward(engine, tokenizer, groups, own, context.run)?;
        let sent = own.iter().enumerate().map(|(at, rollout)| {
            let cell = |(name, column): (&String, &Vec<Value>)| {
                Some((name.clone(), column.get(at)?.clone()))
            };
            SentCompletion {
                index: rollout.index(),
                ids: groups.completion_of(rollout).into(),
                text: scored.texts[at].clone(),
                rewards: scored.rewards[at].clone(),
                extra: scored.extra.iter().filter_map(cell).collect(),
            }
        });
        let mut received = Vec::new();
        let (lengths, rewards): (Vec<_>, Vec<_>) =
            generate::gather(engine, sent.collect(), |all: Vec<SentCompletion>| {
                received = all;
                received.sort_by_key(|it| it.index);
                let length = |ids: &[u32]| (ids.len(), self.sampler.is_truncated(ids));
                let figures = |it: &SentCompletion| (length(&it.ids), it.rewards.clone());
                Ok(received.iter().map(figures).unzip())
            })?;

        let reward_names = self.rewards.as_ref().map_or(&[][..], Rewards::names);
        let batch = GenerationBatch {
            rollouts,
            rewards: &rewards,
            reward_names,
            num_generations: groups.group,
            is_training: context.is_training,
        };
        let assessment = engine.assess(context.objective, batch, context.budget)?;
        let logged = logged_means(engine, scored.metrics)?;
        let shown = received.into_iter().map(|sent| {
            Ok(SampledCompletion {
                row: row_of(groups.prompt_of(sent.index))?.into(),
                is_truncated: lengths[sent.index].1,
                advantage: assessment.advantages.get(sent.index).copied(),
                text: sent.text,
                ids: sent.ids,
                rewards: sent.rewards,
                extra: sent.extra,
            })
        });
        let completions = SampledBatch {
            group_size: groups.group,
            reward_names: reward_names.into(),
            completions: shown.collect::<Result<_>>()?,
        };
        let prompts: usize = groups.prompts.iter().map(|it| it.input_ids.len()).sum();
        let sampled: usize = lengths.iter().map(|it| it.0).sum();
        Ok(BatchSummary {
            metrics: [length_metrics(&lengths), assessment.metrics, logged].concat(),
            tokens: (prompts * groups.group + sampled) as u64,
            completions: engine.world.is_leader().then_some(completions),
        })
    }

    /// The text and the rewards of each of these completions. Every rank must call it.
    fn reward(
        &mut self,
        engine: &mut Engine,
        tokenizer: &Tokenizer,
        groups: PromptGroups,
        own: &[Rollout],
        run: RunState,
    ) -> Result<Scored> {
        let Some(rewards) = &mut self.rewards else {
            let text = |rollout| tokenizer.decode(groups.completion_of(rollout));
            return Ok(Scored {
                texts: own.iter().map(text).collect::<Result<_>>()?,
                rewards: vec![Vec::new(); own.len()],
                ..Scored::default()
            });
        };
        let inputs = own.iter().map(|rollout| {
            let prompt = groups.prompt_of(rollout.index());
            Ok(RewardInput {
                row: row_of(prompt)?,
                prompt_ids: &prompt.input_ids,
                completion_ids: groups.completion_of(rollout),
            })
        });
        let inputs = inputs.collect::<Result<Vec<_>>>()?;
        // `reward_timeout` limits a reward function, so the other ranks wait for as long as it takes.
        let scored = match inputs.is_empty() {
            true => Ok(Scored::default()),
            false => engine
                .world
                .without_timeout(|| rewards.score(tokenizer, &inputs, run)),
        };
        let mut scored = halt_together(engine, scored)?;
        let by_model = rewards.score_model(engine, &mut scored);
        halt_together(engine, by_model)?;
        Ok(scored)
    }
}

/// Passes on a reward's result, or fails with [`Halt`] on every rank if any rank's is an error.
fn halt_together<T>(engine: &Engine, result: Result<T>) -> Result<T> {
    // A signal to the whole process group also ends the reward's worker, which is then not at fault.
    engine.check_stop()?;
    let own = result.as_ref().err().map(|error| Halt::RewardFailed {
        cause: format!("{error:#}"),
        is_bad_config: error.is::<BadConfig>(),
    });
    Halt::all_reduce(&engine.world, own)?;
    result
}

/// The mean over all ranks of each metric that the reward functions logged. Every rank must call it.
fn logged_means(engine: &Engine, own: BTreeMap<String, Vec<f64>>) -> Result<Vec<(String, f64)>> {
    let values = own.into_iter().flat_map(|(name, values)| {
        let finite = values.into_iter().filter(|value| value.is_finite());
        finite.map(move |value| (name.clone(), value))
    });
    generate::gather(engine, values.collect(), |all| {
        let mut sums = BTreeMap::<String, (f64, f64)>::new();
        for (name, value) in all {
            let (sum, count) = sums.entry(name).or_default();
            (*sum, *count) = (*sum + value, *count + 1.0);
        }
        let means = (sums.into_iter()).map(|(name, (sum, count))| (name, sum / count));
        Ok(means.filter(|(_, mean)| mean.is_finite()).collect())
    })
}
