//! `ft doctor`.

use anyhow::{Result, ensure};

use super::{health, ranks::RankWork, settings::SettingsArgs, train::LaunchArgs};
use crate::{
    config::{Settings, Sources},
    doctor::check_machine,
};

/// Settings must name a model, and this command opens none.
const NO_MODEL: &str = "unused";

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    settings: SettingsArgs,

    #[command(flatten)]
    launch: LaunchArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if self.launch.is_given() || self.settings.is_given() {
            return self.check_links();
        }
        let faults = health::show(check_machine()?)?;
        ensure!(
            faults == 0,
            "{faults} tuned kernels are wrong on this machine: train with backend=reference, and report this output"
        );
        Ok(())
    }

    fn check_links(&self) -> Result<()> {
        let earlier =
            Sources::new().yaml("ft doctor", &format!("model_name_or_path: {NO_MODEL}"))?;
        let given = self
            .settings
            .resolve_with(earlier, Sources::resolve_without_data)?;
        // A run's config may be given, of which only the keys that find its devices count.
        let settings = Settings {
            model_name_or_path: NO_MODEL.into(),
            backend: given.backend,
            use_cpu: given.use_cpu,
            libtpu_init_args: given.libtpu_init_args,
            compile_cache_dir: given.compile_cache_dir,
            nproc_per_node: given.nproc_per_node,
            num_processes: given.num_processes,
            heartbeat_timeout: given.heartbeat_timeout,
            ddp_timeout: given.ddp_timeout,
            ..Settings::default()
        };
        self.launch
            .start(RankWork::CheckLinks, settings, self.settings.debug)
    }
}
