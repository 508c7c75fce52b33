//! How a run ends: with a result, or halted with a checkpoint.

use std::{
    fmt,
    path::{Path, PathBuf},
};

use anyhow::{Result, anyhow};
use candle_core::Tensor;

use crate::{
    config::TrainerKind,
    engine::Halt,
    eval::ExactMatch,
    report::{
        ClassScore, CollectiveWait, EvalRow, Metrics, MetricsLine, RunRecord, Sample, StopShare,
        TrainRow, Utilisation,
    },
};
use ft_config::BadConfig;

/// What a finished run returns. Of several ranks, only rank 0 has the tensors and the metrics.
#[derive(Debug, Default)]
pub struct Outcome {
    /// The trainer that ran.
    pub trainer: TrainerKind,
    /// The folder that PEFT or transformers can load, or its address in a bucket.
    pub output_dir: PathBuf,
    /// The number of steps taken, including those before a resume.
    pub steps: usize,
    /// Whether the run was already finished. No model was loaded then, so the fields below are empty.
    pub was_finished: bool,
    /// Whether `save_result=false` left the folder without a model.
    pub is_unsaved: bool,
    /// Whether the model was trained on chats, so that its prompts should use the chat template.
    pub is_conversational: bool,
    /// Whether the run's data had images.
    pub has_images: bool,
    /// The trained tensors, under transformers' names. It is empty if ranks hold shards of them.
    pub parameters: Vec<(String, Tensor)>,
    /// The last row of training metrics.
    pub train: Option<TrainRow>,
    /// The last evaluation, or with `load_best_model_at_end` the best.
    pub eval: Option<EvalRow>,
    /// The evaluation before the first step, with `eval_on_start`.
    pub first_eval: Option<EvalRow>,
    /// A classifier's scores for each class, on the held-out rows.
    pub classes: Vec<ClassScore>,
    /// The exact-match scores before and after training, with `eval_exact_match`.
    pub exact_match: Option<[ExactMatch; 2]>,
    /// How often the trained model stops at the end of a reply, if the data has replies.
    pub stop_share: Option<StopShare>,
    /// The trained model's text for each of `sample_prompts`.
    pub samples: Vec<Sample>,
    /// The text for each of `sample_prompts` from before training, where the run recorded one.
    pub first_samples: Vec<Sample>,
    /// The steps' model FLOPs utilisation, if the hardware's peak is known.
    pub utilisation: Option<Utilisation>,
    /// How long the steps waited for collectives, if there are several ranks and that is measured.
    pub collective_wait: Option<CollectiveWait>,
}

impl Outcome {
    /// Fills `train` and `eval` from the run's `metrics.jsonl`, since a process before a resume may
    /// have written those rows. `eval` is the evaluation of `best_step`, or else the last one.
    pub(super) fn read_metrics(&mut self, folder: &Path, best_step: Option<usize>) -> Result<()> {
        for row in Metrics::read(folder)? {
            match row? {
                MetricsLine::Train(row) => self.train = Some(row),
                MetricsLine::Eval(row) if row.step == 0 => self.first_eval = Some(row),
                MetricsLine::Eval(row) if best_step.is_none_or(|step| step == row.step) => {
                    self.eval = Some(row)
                }
                MetricsLine::Eval(_) => {}
            }
        }
        self.eval = self.eval.take().or_else(|| self.first_eval.clone());
        Ok(())
    }

    /// Fills the fields that come from the run's record, which also covers the time before a resume.
    pub(super) fn read_record(&mut self, record: &RunRecord) {
        (self.utilisation, self.collective_wait) = (record.utilisation(), record.collective_wait);
        let trained = record.classes.clone().filter(|it| it.step > 0);
        self.classes = trained.map_or_else(Vec::new, |it| it.scores);
        let before = record.samples.iter().filter_map(|it| it.before.clone());
        self.first_samples = before.filter(|it| it.expected.is_none()).collect();
    }
}

/// The error of a run that [`Trainer::stop_when`](crate::train::Trainer::stop_when) ended. The run
/// has a checkpoint, and no result yet.
#[derive(Debug)]
pub struct Interrupted {
    /// The number of steps taken, which is also the checkpoint's number.
    pub step: usize,
}

impl fmt::Display for Interrupted {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let step = self.step;
        write!(
            f,
            "Stopped after step {step}, and saved checkpoint-{step}. The same command goes on from there"
        )
    }
}

impl std::error::Error for Interrupted {}

/// The error that a halted run ends with, once any checkpoint of `step` is saved.
pub fn halt_error(halt: Halt, step: usize) -> anyhow::Error {
    let saved = format!("The run stopped after step {step}, and saved checkpoint-{step}");
    let then = "the same command goes on from there";
    let (error, is_bad_config) = match halt {
        Halt::StopRequested => return Interrupted { step }.into(),
        Halt::UnreadableData {
            cause,
            is_bad_config,
        } => match step {
            0 => (anyhow!(cause), is_bad_config),
            _ => (
                anyhow!("{cause}. {saved}. Once the data is as it was, {then}"),
                is_bad_config,
            ),
        },
        Halt::RewardFailed {
            cause,
            is_bad_config,
        } => (
            anyhow!("{cause}\n{saved}. Once the reward is corrected, {then}"),
            is_bad_config,
        ),
    };
    match is_bad_config {
        true => BadConfig::mark(error),
        false => error,
    }
}
