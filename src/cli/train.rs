//! `ft train`.

use std::num::NonZeroUsize;

use anyhow::{Result, bail, ensure};

use super::settings::SettingsArgs;
use super::signals::run_until_signal;
use super::{outcome, print};
use crate::{Trainer, launch::Place, settings::BadConfig, train::devices};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    settings: SettingsArgs,

    #[command(flatten)]
    launch: Launch,
}

impl Args {
    pub fn run(self) -> Result<()> {
        self.launch.run(&self.settings)
    }
}

/// Where to run, and whether to.
#[derive(clap::Args)]
pub(super) struct Launch {
    /// Check the settings, print them all, and stop
    #[arg(long, alias = "dry_run")]
    dry_run: bool,

    /// Devices on each node; on the CPU, processes. The default is every accelerator, or one process
    #[arg(long, value_name = "N")]
    devices: Option<NonZeroUsize>,

    /// Nodes to run on
    #[arg(long, value_name = "N")]
    nodes: Option<NonZeroUsize>,

    /// The container image for a cluster
    #[arg(long, hide = true)]
    image: Option<String>,
}

impl Launch {
    pub fn run(&self, settings: &SettingsArgs) -> Result<()> {
        let settings = settings.resolve()?;
        let [devices_asked, nodes] = [self.devices, self.nodes].map(|n| n.map(NonZeroUsize::get));
        let place = Place::detect(nodes).map_err(BadConfig::mark)?;
        if place.is_none() && (nodes > Some(1) || self.image.is_some()) {
            bail!("submitting to a cluster (--nodes 2, --image) is not built");
        }
        if self.dry_run {
            return print(settings.to_yaml()?);
        }
        let count = devices(&settings, devices_asked)?.count;
        ensure!(
            count == 1 && place.is_none(),
            "--devices {count} is not built"
        );
        settings.mesh(count).map_err(BadConfig::mark)?;
        outcome::show(&run_until_signal(Trainer::new(settings)?)?)
    }
}
