//! On-policy distillation (Agarwal et al., arXiv 2306.13649), as in TRL's `DistillationTrainer`: on its
//! own completions, the student follows a teacher's whole distribution of the next token.
//!
//! ```text
//! loss = (1 / |T|) * sum over t in T of D(student(· | x[..t]), teacher(· | x[..t]))
//! ```
//!
//! `T` is the set of completion tokens in the whole batch, and `D` is [`LinearDivergence`].

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use candle_core::{DType, Device, Tensor};

use super::{
    forward::ForwardPass,
    metrics::ExampleSums,
    objective::{Fed, Objective, OnPolicy, StepWork, TargetToken},
    policy_gradient::PolicyGradient,
    rollouts::{ForwardPasses, Rollout, RolloutStep},
    sequences::sequence_feeds,
};
use crate::{
    config::Settings,
    load::{Model, Teacher, teacher_id_of},
};
use ft_data::Example;
use ft_graph::{Builder, Feeds, Shape, Value, ops::LinearDivergence};
use ft_models::nn::{HeadMatmul, Pass, layout::HEAD};

/// The feed with the hidden state of each row's teacher, padded to the widest teacher's width.
const TEACHER_STATES: &str = "teacher hidden states";
/// The feed with a column for each teacher, which holds a row's weight in the loss if that teacher
/// teaches it. A last column holds the index of the row's [`TeacherId`].
const TEACHER_WEIGHTS: &str = "teacher weights";

/// The columns of the table of examples.
const DIVERGENCE: usize = 0;
const ENTROPY: usize = 1;
const ID_INDEX: usize = 2;

#[derive(Clone, PartialEq)]
pub struct Distillation {
    shared: PolicyGradient,
    teachers: usize,
    /// The width of the widest teacher's hidden states.
    width: usize,
    dtype: DType,
    /// The values of the column `teacher_id`, or none if one teacher teaches every row.
    ids: Vec<TeacherId>,
    /// This rank's completions of the step, by example id.
    taught: Fed<Arc<HashMap<u64, TaughtExample>>>,
}

#[derive(Clone, PartialEq)]
struct TeacherId {
    id: String,
    /// The teacher's index.
    teacher: usize,
    /// The names of the metrics of its mean divergence, and of its share of the tokens.
    metrics: [&'static str; 2],
}

/// What a completion's teacher gave.
struct TaughtExample {
    /// The index of its [`TeacherId`].
    id_index: usize,
    /// The teacher's hidden state for each target.
    states: Tensor,
    /// The weight of each token in the summed loss, whose normaliser counts completions.
    weight: f32,
}

impl Distillation {
    pub fn new(settings: &Settings, model: &Model) -> Self {
        let teachers = model.teachers.iter();
        let ids = (teachers.clone().enumerate()).flat_map(|(teacher, it)| {
            it.ids.iter().map(move |id| TeacherId {
                id: id.clone(),
                teacher,
                // Metrics have static names, and a run makes only a few objectives.
                metrics: ["jsd", "token_frac"].map(|name| &*format!("teacher/{id}/{name}").leak()),
            })
        });
        let widths = teachers.map(|it| it.model.decoder.config.hidden_size);
        Self {
            shared: PolicyGradient::new(settings),
            teachers: model.teachers.len(),
            width: widths.max().unwrap_or(0),
            dtype: model.precision.compute,
            ids: ids.collect(),
            taught: Fed::default(),
        }
    }

    fn teacher_of(&self, id_index: usize) -> usize {
        self.ids.get(id_index).map_or(0, |it| it.teacher)
    }

    /// A teacher's head over its own columns of the fed hidden states. It must be appended before the
    /// student, whose weights have the same names until the teacher's are renamed.
    fn teacher_head(&self, g: &mut Builder, teacher: &Teacher, pass: Pass) -> HeadMatmul {
        let (decoder, known) = (&teacher.model.decoder, g.graph.state.len());
        let pass = Pass {
            training: false,
            adapter: true,
            ..pass
        };
        let all = g.feed(
            TEACHER_STATES,
            Shape::new(self.dtype, [pass.tokens, self.width]),
        );
        let hidden = g.resize(all, 1, decoder.config.hidden_size);
        let head = g.module(HEAD, |g| decoder.head.as_matmul(g, &pass, hidden));
        teacher.rename(&mut g.graph.state[known..]);
        *g = Builder::extending(std::mem::take(&mut g.graph));
        head
    }
}

impl Objective for Distillation {
    fn groups<'a>(&self, examples: &'a [Example]) -> Vec<&'a [Example]> {
        examples.chunks(1).collect()
    }

    fn normalizer(&self, examples: &[Example]) -> usize {
        examples.len()
    }

    fn inputs(&self, rows: &[Option<TargetToken>]) -> Result<Feeds> {
        let (columns, cpu) = (self.teachers + 1, &Device::Cpu);
        let (mut states, mut weights) = (Vec::new(), Vec::new());
        for run in rows.chunk_by(|a, b| a.map(|it| it.example.id) == b.map(|it| it.example.id)) {
            let mut row = vec![0.0; columns];
            states.push(match run[0] {
                None => Tensor::zeros((run.len(), self.width), self.dtype, cpu)?,
                Some(TargetToken { example, position }) => {
                    let taught = self.taught.0.get(&example.id);
                    let taught = taught.context("no teacher has read this completion")?;
                    row[self.teacher_of(taught.id_index)] = taught.weight;
                    row[self.teachers] = taught.id_index as f32;
                    let before = example.loss_mask[1..position].iter().filter(|&&it| it);
                    let own = taught.states.narrow(0, before.count(), run.len())?;
                    own.pad_with_zeros(1, 0, self.width - own.dim(1)?)?
                }
            });
            weights.extend(row.repeat(run.len()));
        }
        let mut feeds = sequence_feeds(rows)?;
        let weights = Tensor::from_vec(weights, (rows.len(), columns), cpu)?;
        feeds.insert(TEACHER_WEIGHTS, weights);
        feeds.insert(TEACHER_STATES, Tensor::cat(&states, 0)?.force_contiguous()?);
        Ok(feeds)
    }

    fn metrics(&self) -> &[&'static str] {
        &[]
    }

    fn loss(&self, g: &mut Builder, model: ForwardPass) -> Result<Vec<Value>> {
        let (decoder, teachers) = (&model.model.decoder, &model.model.teachers);
        let pass = model.pass.ending();
        let heads = Vec::from_iter(teachers.iter().map(|it| self.teacher_head(g, it, pass)));
        let hidden = decoder.hidden(g, &model.pass);
        let shape = Shape::new(DType::F32, [model.rows(), self.teachers + 1]);
        let weights = g.feed(TEACHER_WEIGHTS, shape);

        // A row has one teacher, so the other teachers add zeros to its figures.
        let mut by_teacher = Vec::new();
        g.module(HEAD, |g| {
            let student = decoder.head.as_matmul(g, &pass, hidden);
            for (index, teacher) in heads.into_iter().enumerate() {
                let op = LinearDivergence {
                    beta: self.shared.beta,
                    temperature: self.shared.temperature as f32,
                    soft_caps: [student.soft_cap, teacher.soft_cap],
                    // Rows that only one head has are padding, since the tokenizers agree.
                    vocabulary: g.dims(student.weight)[0].min(g.dims(teacher.weight)[0]),
                };
                let weight = g.slice(weights, 1, index, 1);
                let inputs = [
                    student.hidden,
                    student.weight,
                    weight,
                    teacher.hidden,
                    teacher.weight,
                ];
                let outputs = g.apply_all(op, &inputs);
                by_teacher.push([g.mul(outputs[0], weight), outputs[0], outputs[1]]);
            }
        });
        let sums = by_teacher
            .into_iter()
            .reduce(|a, b| [0, 1, 2].map(|at| g.add(a[at], b[at])));
        let [loss, divergence, entropy] = sums.context("distillation needs a teacher")?;
        let id_index = g.slice(weights, 1, self.teachers, 1);
        let table = model.per_example(g, &[divergence, entropy, id_index]);
        Ok(vec![g.sum_all(loss), table])
    }

    fn batch_metrics(&self, pass: &[ExampleSums]) -> Vec<(&'static str, f64)> {
        let totals = |column: usize, is_counted: &dyn Fn(&ExampleSums) -> bool| {
            let counted = pass.iter().filter(|it| is_counted(it));
            counted.fold([0.0; 2], |[sum, tokens], it| {
                [sum + f64::from(it.sums[column]), tokens + it.targets as f64]
            })
        };
        let [entropy, all_tokens] = totals(ENTROPY, &|_| true);
        let mut metrics = vec![("entropy", entropy / all_tokens)];
        for (index, id) in self.ids.iter().enumerate() {
            let is_own = |it: &ExampleSums| it.sums[ID_INDEX] == (index * it.targets) as f32;
            let [divergence, tokens] = totals(DIVERGENCE, &is_own);
            metrics.extend(
                id.metrics
                    .into_iter()
                    .zip([divergence / tokens, tokens / all_tokens]),
            );
        }
        // A teacher with no row in the pass has no mean.
        metrics.retain(|(_, value)| !value.is_nan());
        metrics
    }

    fn on_policy(&self) -> Option<&dyn OnPolicy> {
        Some(self)
    }
}

impl OnPolicy for Distillation {
    fn for_step(&self, step: RolloutStep, passes: &mut dyn ForwardPasses) -> Result<StepWork> {
        let (rollouts, lengths) = self.shared.in_batches(&step, passes)?;
        let trained = Vec::from_iter(rollouts.iter().map(Rollout::unlabelled));
        let id_index = |it: &Rollout| match self.ids[..] {
            [] => Ok(0),
            _ => teacher_id_of(&it.example, self.ids.iter().map(|it| &*it.id)),
        };
        let id_indices = rollouts.iter().map(id_index).collect::<Result<Vec<_>>>()?;
        // TRL takes the mean over a step's tokens, and over those of each device's held-out batch.
        let together = match step.is_training {
            true => lengths.len().max(1),
            false => step.sizes.device,
        };
        let weight = |batch: &[f64]| (batch.len() as f64 / batch.iter().sum::<f64>()) as f32;
        let weights = Vec::from_iter(lengths.chunks(together).map(weight));

        let mut taught = HashMap::new();
        for teacher in 0..self.teachers {
            let own = trained.iter().zip(&id_indices);
            let own = own.filter(|&(_, &index)| self.teacher_of(index) == teacher);
            let examples = Vec::from_iter(own.clone().map(|(example, _)| example.clone()));
            let mut states = passes.teacher_states(teacher, &examples)?;
            taught.extend(own.filter_map(|(example, &id_index)| {
                let (states, weight) = (
                    states.remove(&example.id)?,
                    weights[example.id as usize / together],
                );
                Some((
                    example.id,
                    TaughtExample {
                        id_index,
                        states,
                        weight,
                    },
                ))
            }));
        }
        Ok(StepWork {
            objective: Arc::new(Self {
                taught: Fed(Arc::new(taught)),
                ..self.clone()
            }),
            trained,
            measured: Vec::new(),
            known: Vec::new(),
            known_loss: 0.0,
            normalizer: lengths.len(),
        })
    }
}
