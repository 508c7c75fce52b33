//! `ft eval`.

use std::{num::NonZeroUsize, path::Path};

use anyhow::{Context, Result, ensure};

use super::{evaluation::EvalOptions, ranks::RankWork, settings::SettingsArgs};
use crate::{
    checkpoint::RunFolder,
    config::{Settings, Sources},
    eval::ModelName,
    launch::{self, ClusterEnv, Nodes},
};
use ft_config::BadConfig;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    settings: SettingsArgs,

    #[command(flatten)]
    options: EvalOptions,

    /// Devices on each node; on the CPU, processes. The default is every accelerator, or one process
    #[arg(long, value_name = "N")]
    devices: Option<NonZeroUsize>,

    /// Nodes to run on. A launcher, such as srun, must start the command on each
    #[arg(long, value_name = "N")]
    nodes: Option<NonZeroUsize>,
}

impl Args {
    pub fn run(mut self) -> Result<()> {
        let settings = self.resolve().map_err(BadConfig::mark)?;
        let nodes = self.nodes().map_err(BadConfig::mark)?;
        let (work, devices) = (
            RankWork::Eval(self.options),
            self.devices.map(NonZeroUsize::get),
        );
        launch::run(&work, &settings, nodes, devices, |_| Ok(())).map(drop)
    }

    /// A launcher's variables count only with `--nodes`, so that one node of a job can evaluate alone.
    fn nodes(&self) -> Result<Nodes> {
        let Some(nodes) = self.nodes.map(NonZeroUsize::get) else {
            return Ok(Nodes::Local(1));
        };
        let launched = ClusterEnv::detect(Some(nodes))?.map(Nodes::Launched);
        (launched.or((nodes == 1).then_some(Nodes::Local(1)))).with_context(|| {
            format!(
                "ft eval does not start other nodes: run it on each of the {nodes} with srun or \
                 torchrun, or set FT_NODE_RANK and FT_COORDINATOR on each"
            )
        })
    }

    /// Resolves the settings. If the first word is a run's folder, its settings are the defaults.
    fn resolve(&mut self) -> Result<Settings> {
        let saved = |run: &str| Path::new(run).join(RunFolder::SETTINGS);
        let is_run = |word: &&String| {
            saved(word).is_file() || !(word.contains('=') || word.starts_with('-'))
        };
        let Some(run) = self.settings.settings.first().filter(is_run).cloned() else {
            let settings = self.settings.resolve()?;
            if settings.output_dir.join(RunFolder::SETTINGS).is_file()
                && !Path::new(&settings.model_name_or_path).starts_with(&settings.output_dir)
            {
                let (model, run) = (&settings.model_name_or_path, settings.output_dir.display());
                log::info!("This measures {model}. For what was trained in {run}: ft eval {run}");
            }
            return Ok(settings);
        };
        ensure!(
            saved(&run).is_file(),
            "{run} is not a run's folder, since it has no {}. To evaluate a model, give \
             model_name_or_path={run} and dataset_name",
            RunFolder::SETTINGS
        );
        ensure!(
            self.settings.recipe.is_none(),
            "give a run or --recipe, not both"
        );
        let trained = RunFolder::settings_of(Path::new(&run))?;
        self.settings.settings.remove(0);
        let earlier = Sources::new().yaml(&saved(&run).to_string_lossy(), &trained.to_yaml()?)?;
        let mut settings = self.settings.resolve_over(earlier)?;
        if (trained.trainer.has_reference() || trained.trainer.has_rewards())
            && settings.has_reference()
        {
            (self.options.reference)
                .get_or_insert_with(|| ModelName::start_of(Path::new(&run), &trained));
        }
        if settings.model_name_or_path == trained.model_name_or_path {
            (settings.model_name_or_path, settings.model_revision) = (run, None);
        }
        // The run trained on no row of a different dataset, so all of that one is evaluated.
        let canonical = |name: &String| Path::new(name).canonicalize().unwrap_or(name.into());
        let [evaluated_on, trained_on] = [&settings.data, &trained.data]
            .map(|data| (data.dataset_name.as_ref().map(canonical), &data.datasets));
        self.options.all_rows |= evaluated_on != trained_on;
        Ok(settings)
    }
}
