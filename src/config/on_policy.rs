//! The batch arithmetic and the checks of the trainers that sample their own completions.

use anyhow::{Context, Result, bail, ensure};
use log::warn;
use serde_json::{Map, Value};

use super::unsupported::is_harmless_loading_argument;
use super::{BestMetric, Dtype, GrpoLoss, ImportanceLevel, Settings, Teachers, TrainerKind};
use ft_config::BadConfig;
use ft_config::value::{SettingValue, mapping};

/// Where a teacher comes from, and how it is loaded.
#[derive(Clone, Debug, PartialEq)]
pub struct TeacherSource {
    /// The value of the column `teacher_id` that picks it, or `None` if it teaches every row.
    pub id: Option<String>,
    /// A Hub id, a folder or an adapter.
    pub name_or_path: String,
    /// Its branch, tag or commit on the Hub.
    pub revision: Option<String>,
    /// The dtype of its weights, or `None` for the checkpoint's.
    pub dtype: Option<Dtype>,
}

/// The methods that count completions give the job's numbers when they are called on
/// [`Settings::for_whole_job`], as TRL's config does once it knows the number of processes.
impl Settings {
    /// GRPO's loss, or `None` for any other trainer.
    pub fn grpo_loss(&self) -> Option<GrpoLoss> {
        self.loss_type.first()?.parse().ok()
    }

    /// Whether the loss needs a reference model. GRPO and RLOO do only for their KL penalty.
    pub fn has_reference(&self) -> bool {
        self.trainer.has_reference() || (self.trainer.has_rewards() && self.beta != 0.0)
    }

    /// `epsilon_high`, or what stands for it when it is unset.
    pub fn epsilon_high(&self) -> f64 {
        self.epsilon_high.unwrap_or(match self.grpo_loss() {
            Some(GrpoLoss::Cispo) => 5.0,
            _ => self.epsilon,
        })
    }

    /// The completions in one batch. With `global_batch_size`, a step is one batch.
    pub fn completions_per_batch(&self) -> usize {
        (self.global_batch_size).unwrap_or(self.per_device_train_batch_size)
    }

    /// The batches in one step of the optimiser.
    pub fn batches_per_step(&self) -> usize {
        self.batch_rows() / self.completions_per_batch()
    }

    /// The batches that are sampled at once.
    pub fn steps_per_generation(&self) -> usize {
        (self.generation_batch_size() / self.completions_per_batch()).max(1)
    }

    /// The length of the runs of batches that are sampled together and that no step divides.
    pub fn undivided_batches(&self) -> usize {
        let (sampled, accumulated) = (self.steps_per_generation(), self.batches_per_step());
        let divides = |count: &usize| [sampled, accumulated].map(|it| it % count) == [0, 0];
        (1..=sampled.min(accumulated)).rfind(divides).unwrap_or(1)
    }

    /// The completions that are sampled at once.
    pub fn generation_batch_size(&self) -> usize {
        let batches = (self.steps_per_generation).unwrap_or(self.batches_per_step());
        (self.generation_batch_size).unwrap_or(batches.saturating_mul(self.completions_per_batch()))
    }

    /// The prompts of one generation batch.
    pub fn prompts_per_generation(&self) -> usize {
        (self.generation_batch_size() / self.num_generations).max(1)
    }

    /// The completions that are sampled for each held-out prompt.
    pub fn num_generations_eval(&self) -> usize {
        self.num_generations_eval.unwrap_or(self.num_generations)
    }

    /// The prompts of one held-out batch, which holds whole groups.
    pub fn prompts_per_eval_batch(&self) -> usize {
        (self.per_device_eval_batch_size).div_ceil(self.num_generations_eval())
    }

    /// The number of rewards: the reward model's, and then one for each of `reward_funcs`.
    pub fn reward_count(&self) -> usize {
        usize::from(self.reward_model_name_or_path.is_some()) + self.reward_funcs.len()
    }

    /// Refuses a generation batch that is not whole batches and whole groups.
    pub fn check_generation_batch(&self) -> Result<()> {
        if !self.trainer.has_rewards() {
            return Ok(());
        }
        let (size, group) = (self.generation_batch_size(), self.num_generations);
        let batch = self.completions_per_batch();
        let source = match (self.generation_batch_size, self.steps_per_generation) {
            (Some(_), _) => "generation_batch_size",
            (_, Some(_)) => "devices × per_device_train_batch_size × steps_per_generation",
            _ if self.global_batch_size.is_some() => "global_batch_size",
            _ => "devices × per_device_train_batch_size × gradient_accumulation_steps",
        };
        let fault = if !size.is_multiple_of(batch) {
            format!(
                "generation_batch_size={size} is not a multiple of the {batch} completions in one batch of all devices: set it to {}",
                size.next_multiple_of(batch)
            )
        } else if !size.is_multiple_of(group) {
            format!(
                "{size} completions are sampled at once ({source}), which is not a multiple of num_generations={group}: change one of them, since batch sizes count completions"
            )
        } else {
            return Ok(());
        };
        Err(BadConfig::mark(anyhow::anyhow!(fault)))
    }

    /// The teachers of a distillation run. It is empty if none is named.
    pub fn teachers(&self) -> Result<Vec<TeacherSource>> {
        let arguments = &self.teacher_model_init_kwargs.0;
        let teachers = match &self.teacher_model_name_or_path {
            None => Ok(Vec::new()),
            Some(Teachers::One(name)) => self.teacher(None, name, arguments).map(|it| vec![it]),
            Some(Teachers::ById(names)) => {
                if let Some(id) = arguments.keys().find(|id| !names.contains_key(*id)) {
                    bail!(
                        "`teacher_model_init_kwargs` has an entry for `{id}`, which is not a key of `teacher_model_name_or_path`"
                    );
                }
                let teacher = |(id, name): (&String, &String)| {
                    let own = mapping(arguments.get(id).unwrap_or(&Value::Null))?;
                    self.teacher(Some(id.clone()), name, &own)
                };
                names.iter().map(teacher).collect()
            }
        };
        teachers.context("teacher_model_init_kwargs")
    }

    fn teacher(
        &self,
        id: Option<String>,
        name: &str,
        arguments: &Map<String, Value>,
    ) -> Result<TeacherSource> {
        let mut teacher = TeacherSource {
            id,
            name_or_path: name.to_owned(),
            revision: self.teacher_model_revision.clone(),
            dtype: self.dtype,
        };
        for (argument, value) in arguments.iter().filter(|(_, value)| !value.is_null()) {
            match argument.as_str() {
                "dtype" | "torch_dtype" => teacher.dtype = Option::parse(value)?,
                "revision" => {
                    let text = value.as_str().map(String::from);
                    teacher.revision = Some(text.unwrap_or_else(|| value.to_string()));
                }
                name if is_harmless_loading_argument(name) => {}
                _ => bail!("`{argument}` is not supported: remove it"),
            }
        }
        Ok(teacher)
    }

    /// Refuses the combinations of keys for which the loss is undefined or teaches nothing.
    pub(super) fn check_on_policy(&self) -> Result<()> {
        if let Some(most) = self.max_completion_length {
            ensure!(
                self.min_completion_length <= most,
                "min_completion_length={} is above max_completion_length={most}: change one of them",
                self.min_completion_length
            );
        }
        if self.trainer == TrainerKind::Distillation {
            return self.teachers().map(drop);
        }
        ensure!(
            self.num_generations > 1,
            "num_generations=1 leaves a completion nothing to be compared with: set it to 2 or more"
        );
        ensure!(
            self.generation_batch_size.is_none() || self.steps_per_generation.is_none(),
            "`generation_batch_size` and `steps_per_generation` both set how much is sampled at once: keep one"
        );
        let (weights, rewards) = (&self.reward_weights, self.reward_count());
        ensure!(
            weights.is_empty() || weights.len() == rewards,
            "`reward_weights` has {} values, and `reward_model_name_or_path` and `reward_funcs` name {rewards} in all: give one weight for each reward",
            weights.len()
        );
        ensure!(
            weights.is_empty() || weights.iter().any(|&weight| weight != 0.0),
            "every one of `reward_weights` is 0, which trains nothing: raise one"
        );
        ensure!(
            !self.sync_ref_model || self.has_reference(),
            "sync_ref_model=true changes the reference model, and beta=0 has none: raise `beta`, or remove `sync_ref_model`"
        );
        ensure!(
            self.grpo_loss() != Some(GrpoLoss::DrGrpo) || self.max_completion_length.is_some(),
            "loss_type=dr_grpo divides by `max_completion_length`: set it"
        );
        ensure!(
            self.entropy_coef_min <= self.entropy_coef_max,
            "entropy_coef_min={} is above entropy_coef_max={}: change one of them",
            self.entropy_coef_min,
            self.entropy_coef_max
        );
        Ok(())
    }

    /// Refuses a run that has nothing to learn from. Commands that only read the data need neither
    /// a reward nor a teacher, so this is not part of resolving the settings.
    pub fn check_feedback(&self) -> Result<()> {
        let trainer = self.trainer;
        let fault = if trainer.has_rewards() && self.reward_count() == 0 {
            "needs a reward: set `reward_funcs` to a built-in name or to module.function, or set `reward_model_name_or_path`"
        } else if trainer == TrainerKind::Distillation && self.teacher_model_name_or_path.is_none()
        {
            "needs a teacher: set `teacher_model_name_or_path` to a Hub id or a folder"
        } else {
            return Ok(());
        };
        Err(BadConfig::mark(anyhow::anyhow!(
            "trainer={trainer} {fault}"
        )))
    }

    /// Refuses a `metric_for_best_model` of a reward function that is not among `names`.
    pub fn check_ranked_reward(&self, names: &[String]) -> Result<()> {
        match &self.metric_for_best_model {
            Some(metric @ BestMetric::RewardOf(name)) if !names.contains(name) => {
                Err(BadConfig::mark(anyhow::anyhow!(
                    "metric_for_best_model={metric} names no reward of this run: use `reward`, or one of {}",
                    names.join(", ")
                )))
            }
            _ => Ok(()),
        }
    }

    /// Warns of a level of importance sampling that the loss was not designed for.
    pub(super) fn warn_of_importance_level(&self) {
        use GrpoLoss::{Bnpo, Cispo, Dapo, DrGrpo, Luspo, Vespo};
        use ImportanceLevel::{Sequence, Token};
        match (self.grpo_loss(), self.importance_sampling_level) {
            (Some(Luspo), Token) => {
                warn!("loss_type=luspo is meant for importance_sampling_level=sequence");
            }
            (Some(Vespo), Sequence) => warn!(
                "loss_type=vespo weighs whole completions itself, and is meant for importance_sampling_level=token"
            ),
            (Some(loss @ (Bnpo | Cispo | Dapo | DrGrpo)), Sequence) => warn!(
                "with importance_sampling_level=sequence, loss_type={loss} weighs each completion by its length; GSPO is loss_type=grpo"
            ),
            _ => {}
        }
    }
}
