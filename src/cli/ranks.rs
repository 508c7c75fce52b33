//! The work that commands give to the ranks of a job.

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{evaluation::EvalOptions, generate::Generation, health, outcome, output::print};
use crate::{
    Outcome, Settings,
    launch::{self, StopSignal, Work},
    serve::ServeConfig,
};
use ft_runtime::comm::World;

#[derive(Serialize, Deserialize)]
pub(super) enum RankWork {
    Train,
    CheckLinks,
    Eval(EvalOptions),
    Serve(ServeConfig),
    Generate(Box<Generation>),
}

impl Work for RankWork {
    /// A training run's outcome. Other work prints its results as it goes.
    type Output = Option<Outcome>;

    fn resumes(&self) -> bool {
        matches!(self, Self::Train)
    }

    fn run(&self, settings: Settings, world: &World, stop: &StopSignal) -> Result<Self::Output> {
        match self {
            Self::Train => launch::train(settings, world, stop).map(Some),
            Self::CheckLinks => health::check_links(&settings, world).map(|()| None),
            Self::Eval(options) => options.run(settings, world).map(|()| None),
            Self::Serve(config) => {
                let announce = |url: &str| print(format_args!("{url}\n"));
                config
                    .serve(&settings, world, stop, announce)
                    .map(|()| None)
            }
            Self::Generate(work) => work.run(&settings, world).map(|()| None),
        }
    }
}

/// Prints a run's summary. Only rank 0 has an output, so the other ranks print nothing.
pub(super) fn show(output: Option<Option<Outcome>>) -> Result<()> {
    output.flatten().iter().try_for_each(outcome::show)
}
