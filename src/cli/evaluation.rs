//! What each rank of `ft eval` does. Only the leader prints, and writes the predictions.

use std::{fs::File, io::Write, path::PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{outcome, output::print_json};
use crate::{
    config::{Settings, TrainerKind},
    eval::{Evaluator, ExactMatch, ModelName},
};
use ft_config::BadConfig;
use ft_data::Rows;
use ft_runtime::comm::World;

#[derive(clap::Args, Serialize, Deserialize)]
pub(super) struct EvalOptions {
    /// Print the results as one JSON object
    #[arg(long)]
    json: bool,

    /// If the data has no test split, use all its rows and not just those that training holds out
    #[arg(long)]
    pub all_rows: bool,

    /// Do not generate an answer to each row's prompt, which takes most of the time
    #[arg(long, conflicts_with = "predictions")]
    no_answers: bool,

    /// Write each row's prompt, expected answer and generated answer to this new file, as JSON Lines
    #[arg(long, value_name = "FILE")]
    predictions: Option<PathBuf>,

    /// The reference model of DPO, KTO or a KL penalty. By default it is the one that the run started from
    #[arg(long, value_name = "MODEL")]
    pub reference: Option<ModelName>,

    /// Replace the file of predictions if it exists
    #[arg(long, requires = "predictions")]
    overwrite: bool,
}

impl EvalOptions {
    pub fn run(&self, settings: Settings, world: &World) -> Result<()> {
        let (is_leader, trainer) = (world.is_leader(), settings.trainer);
        ensure!(
            trainer == TrainerKind::Sft || self.predictions.is_none(),
            BadConfig::mark(anyhow!(
                "--predictions keeps the answers that are compared with SFT's, and trainer={trainer} has \
                 none. For each row's answer or score: ft generate {} --input FILE --output FILE",
                settings.model_name_or_path
            ))
        );
        if let Some(path) = (self.predictions.as_ref()).filter(|_| is_leader && !self.overwrite) {
            let name = path.display();
            ensure!(
                !path.exists(),
                "{name} exists: name another file, or add --overwrite"
            );
        }
        let must_answer =
            !self.no_answers && (settings.scores_answers() || self.predictions.is_some());
        let model = settings.model_name_or_path.clone();
        let rows = if self.all_rows {
            Rows::All
        } else {
            Rows::HeldOut
        };
        let mut evaluator = Evaluator::on(settings, rows, self.reference.clone(), world.clone())?;
        if must_answer {
            evaluator.check_prompts()?;
        }

        let evaluation = evaluator.evaluate()?;
        let stop_share = evaluator.stop_share()?;
        if is_leader && !self.json {
            outcome::show_evaluation(&evaluation)?;
            outcome::show_stop_share(stop_share)?;
        }
        let answers = must_answer || (!self.no_answers && evaluator.check_prompts().is_ok());
        let matches = answers
            .then(|| self.answer(&mut evaluator, is_leader))
            .transpose()?;
        let samples = evaluator.samples()?;
        // A rank must not leave while another may still ask for its rows.
        world.barrier()?;
        if !is_leader {
            return Ok(());
        }
        if !self.json {
            return outcome::show_generated(matches.as_ref(), &samples);
        }
        let mut results = serde_json::to_value(evaluation)?;
        if let Some(stops) = stop_share {
            results["eval_stop_share"] = stops.share().into();
        }
        if let Some(matches) = matches {
            results["eval_exact_match"] = matches.accuracy().into();
            if let Some(accuracy) = matches.vqa_accuracy() {
                results["eval_vqa_accuracy"] = accuracy.into();
            }
            if let Some(matrix) = &matches.confusion {
                results["eval_macro_f1"] = matrix.macro_f1().into();
                results["classes"] = json!(matrix.scores());
            }
        }
        (results["model"], results["samples"]) = (json!(model), json!(samples));
        print_json(&results)
    }

    fn answer(&self, evaluator: &mut Evaluator, is_leader: bool) -> Result<ExactMatch> {
        let Some(path) = self.predictions.as_ref().filter(|_| is_leader) else {
            log::info!(
                "Generating answers (--predictions FILE keeps them, --no-answers skips this)"
            );
            return evaluator.answer(|_| Ok(()));
        };
        let cannot_write = || format!("cannot write the predictions to {}", path.display());
        let file = if self.overwrite {
            File::create(path)
        } else {
            File::create_new(path)
        };
        let mut file = file.with_context(cannot_write)?;
        evaluator.answer(|answer| {
            let line = serde_json::to_string(answer)? + "\n";
            file.write_all(line.as_bytes()).with_context(cannot_write)
        })
    }
}
