//! The command line: argument parsing and printing, nothing else.

mod cluster;
mod completions;
mod data;
mod data_labels;
mod doctor;
mod eval;
mod evaluation;
mod export;
mod generate;
mod generation_settings;
mod health;
mod help;
mod jobs;
mod outcome;
mod output;
mod plan;
mod push;
mod ranks;
mod recipe;
mod report;
mod serve;
mod settings;
mod table;
mod tokenize;
mod train;

use std::ffi::OsString;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use crate::config::TrainerKind;
use crate::launch::{self, exit};
use crate::report::escape_controls;
use output::BrokenPipe;

#[derive(Parser)]
#[command(name = "ft", version, about, max_term_width = 120)]
#[command(
    after_help = "To see a run:  ft recipe quickstart\nFor your own:  ft train --config run.yaml"
)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Run a built-in recipe, or list them
    #[command(after_help = help::HINT, after_long_help = help::common(help::TRAIN))]
    Recipe(recipe::Args),
    /// Train from a TRL config, from settings alone, or both
    #[command(after_help = help::HINT, after_long_help = help::common(help::TRAIN))]
    #[command(alias = "sft")]
    Train(train::Args),
    /// Train a model to prefer chosen answers to rejected ones, by direct preference optimisation
    #[command(after_help = help::HINT, after_long_help = help::of_trainer(TrainerKind::Dpo))]
    Dpo(train::Args),
    /// Train a model on single answers that are labelled desirable or not, by KTO
    #[command(after_help = help::HINT, after_long_help = help::of_trainer(TrainerKind::Kto))]
    Kto(train::Args),
    /// Train a reward model, which scores chosen answers above rejected ones
    #[command(after_help = help::HINT, after_long_help = help::of_trainer(TrainerKind::Reward))]
    Reward(train::Args),
    /// Train a classifier or a regression model, from `text` and `label` columns
    #[command(after_help = help::HINT, after_long_help = help::of_trainer(TrainerKind::Classify))]
    Classify(train::Args),
    /// Train a model on its own completions and their rewards, by group relative policy optimisation
    #[command(after_help = help::HINT, after_long_help = help::of_trainer(TrainerKind::Grpo))]
    Grpo(train::Args),
    /// Train a model on its own completions and their rewards, by REINFORCE leave-one-out
    #[command(after_help = help::HINT, after_long_help = help::of_trainer(TrainerKind::Rloo))]
    Rloo(train::Args),
    /// Train a model to follow a teacher on its own completions, by on-policy distillation
    #[command(after_help = help::HINT, after_long_help = help::of_trainer(TrainerKind::Distillation))]
    Distillation(train::Args),
    /// Evaluate a model or a run on held-out rows: its trainer's loss and metrics, and generated answers
    ///
    /// RUN is a run's output_dir, whose model is evaluated with the settings that trained it.
    #[command(
        override_usage = "ft eval [OPTIONS] [RUN] [SETTINGS]...",
        after_help = help::HINT,
        after_long_help = help::common(help::EVAL)
    )]
    Eval(eval::Args),
    /// Show exactly what would be trained on: examples, lengths and counts
    #[command(after_help = help::HINT, after_long_help = help::common(help::DATA))]
    Data(data::Args),
    /// Turn any text data into .npy shards of tokens, for pre-training
    #[command(after_help = help::HINT, after_long_help = help::common(help::TOKENIZE))]
    Tokenize(tokenize::Args),
    /// Estimate the memory, FLOPs and step time of a run, on this machine or on named hardware
    #[command(after_help = help::HINT, after_long_help = help::common(help::PLAN))]
    Plan(plan::Args),
    /// Stream text from a model or an adapter, chat with it, or answer each row of a file
    #[command(alias = "chat")]
    Generate(Box<generate::Args>),
    /// Serve a model, or several adapters of one, over HTTP with OpenAI's API
    #[command(override_usage = "ft serve [OPTIONS] <MODEL>... [SETTINGS]...")]
    Serve(serve::Args),
    /// Write one self-contained HTML page of a run, or of several compared
    Report(report::Args),
    /// Write a standalone model, with any adapter merged, and check it against the trained one
    Export(export::Args),
    /// Upload a model, an adapter or a GGUF file to the Hub
    Push(push::Args),
    /// Follow or cancel a job on a Kubernetes cluster
    Jobs(jobs::Args),
    /// List every setting, with its default and meaning
    Settings,
    /// Show the hardware and Hub access found, and test the tuned kernels. With --devices or --nodes, measure the links
    Doctor(doctor::Args),
    /// Print a script that completes commands, recipes and settings in a shell
    Completions(completions::Args),
    /// Run one rank of a `--devices` job. The rank's number is an argument only so that `ps` shows it
    #[command(name = launch::RANK_COMMAND, hide = true)]
    Rank { number: usize },
}

/// Runs the command that the process's arguments give.
pub fn main() -> ExitCode {
    ft_data::memory::report_exhaustion(exit::BAD_CONFIG);
    crate::report::log_to_stderr();
    let arguments = settings::flags_first(Cli::command(), std::env::args_os().collect());
    let outcome = match parse(arguments).command {
        Command::Recipe(args) => args.run(),
        Command::Train(args) => args.run(None),
        Command::Dpo(args) => args.run(Some(TrainerKind::Dpo)),
        Command::Kto(args) => args.run(Some(TrainerKind::Kto)),
        Command::Reward(args) => args.run(Some(TrainerKind::Reward)),
        Command::Classify(args) => args.run(Some(TrainerKind::Classify)),
        Command::Grpo(args) => args.run(Some(TrainerKind::Grpo)),
        Command::Rloo(args) => args.run(Some(TrainerKind::Rloo)),
        Command::Distillation(args) => args.run(Some(TrainerKind::Distillation)),
        Command::Eval(args) => args.run(),
        Command::Data(args) => args.run(),
        Command::Tokenize(args) => args.run(),
        Command::Plan(args) => args.run(),
        Command::Generate(args) => args.run(ranks::RankWork::Generate),
        Command::Serve(args) => args.run(),
        Command::Report(args) => args.run(),
        Command::Export(args) => args.run(),
        Command::Push(args) => args.run(),
        Command::Jobs(args) => args.run(),
        Command::Settings => help::list_settings(),
        Command::Doctor(args) => args.run(),
        Command::Completions(args) => args.run(Cli::command()),
        Command::Rank { .. } => launch::supervised_rank::<ranks::RankWork>().and_then(ranks::show),
    };
    match outcome {
        Err(error) if !error.is::<BrokenPipe>() => {
            if !error.is::<exit::Reported>() {
                log::error!("{error:#}");
            }
            exit::status(&error).into()
        }
        _ => ExitCode::SUCCESS,
    }
}

/// Parses the arguments, or exits with a usage error in which control characters are escaped.
///
/// The error quotes the arguments, and a shell glob may have put any file name among them.
fn parse(arguments: Vec<OsString>) -> Cli {
    Cli::try_parse_from(&arguments).unwrap_or_else(|error| {
        let escape = |word: &OsString| escape_controls(&word.to_string_lossy()).into_owned();
        let escaped = Cli::try_parse_from(arguments.iter().map(escape));
        escaped.err().unwrap_or(error).exit()
    })
}
