//! `ft train`, and the commands that fix its trainer, such as `ft dpo`.

use std::num::NonZeroUsize;

use anyhow::Result;

use super::cluster::{ClusterArgs, JobSize};
use super::settings::SettingsArgs;
use super::{
    output::print_data,
    ranks::{RankWork, show},
};
use crate::{
    Settings, Sources, TrainerKind,
    launch::{self, ClusterEnv, Nodes, kubernetes::JobOptions},
    load::check_config_at_hand,
    rewards::Rewards,
};
use ft_config::BadConfig;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    settings: SettingsArgs,

    #[command(flatten)]
    launch: LaunchArgs,
}

impl Args {
    pub fn run(self, trainer: Option<TrainerKind>) -> Result<()> {
        self.launch.run(&self.settings, trainer)
    }
}

/// The flags that choose the devices and nodes of a run, or make it a dry run.
#[derive(clap::Args, Default, PartialEq)]
pub(super) struct LaunchArgs {
    /// Check the settings, print them all, and stop. For a cluster, print the manifests
    #[arg(long, alias = "dry_run")]
    dry_run: bool,

    /// Devices on each node; on the CPU, processes. The default is every accelerator, or one process
    #[arg(long, value_name = "N")]
    devices: Option<NonZeroUsize>,

    /// Nodes to run on. Submits a job to Kubernetes, or starts one with srun in a Slurm allocation
    #[arg(long, value_name = "N")]
    nodes: Option<NonZeroUsize>,

    /// Run all the nodes as processes on this machine
    #[arg(long)]
    local: bool,

    #[command(flatten)]
    cluster: ClusterArgs,
}

impl LaunchArgs {
    pub fn run(&self, settings: &SettingsArgs, trainer: Option<TrainerKind>) -> Result<()> {
        let sources = Sources::for_devices(self.devices.map(NonZeroUsize::get));
        let sources = trainer.into_iter().fold(sources, Sources::trainer);
        let (debug, settings) = (settings.debug, settings.resolve_over(sources)?);
        if self.dry_run {
            settings.check_feedback()?;
            Rewards::check_entries(&settings).map_err(BadConfig::mark)?;
            check_config_at_hand(&settings).map_err(BadConfig::mark)?;
        }
        self.start(RankWork::Train, settings, debug)
    }

    pub fn is_given(&self) -> bool {
        *self != Self::default()
    }

    /// Starts `work` on the devices and nodes that the flags and the environment give.
    pub fn start(&self, work: RankWork, settings: Settings, debug: bool) -> Result<()> {
        let [devices, nodes] = [self.devices, self.nodes].map(|n| n.map(NonZeroUsize::get));
        let place = (!self.local).then(|| ClusterEnv::detect(nodes)).transpose();
        let place = place.map_err(BadConfig::mark)?.flatten();
        let all_nodes = place
            .as_ref()
            .map_or(nodes.unwrap_or(1), |place| place.nodes);
        let devices_asked = match devices {
            Some(_) => devices,
            None => settings
                .devices_on_each(all_nodes)
                .map_err(BadConfig::mark)?,
        };
        let size = JobSize {
            nodes,
            devices: devices_asked,
        };
        if place.is_none() && !self.local && self.cluster.wants_cluster(size, self.dry_run) {
            let options = JobOptions {
                is_debug: debug,
                is_doctor: matches!(work, RankWork::CheckLinks),
                ..self.cluster.options(size)
            };
            return self.cluster.run(&options, settings, self.dry_run);
        }
        let nodes = place.map_or(Nodes::Local(nodes.unwrap_or(1)), Nodes::Launched);
        if self.dry_run {
            launch::check_mesh(&settings, &nodes, devices_asked)?;
            return print_data(settings.to_yaml()?);
        }
        let check = |ranks| settings.mesh(ranks).map(drop);
        show(launch::run(&work, &settings, nodes, devices_asked, check)?)
    }
}
