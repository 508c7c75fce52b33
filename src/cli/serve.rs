//! `ft serve`.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Result, bail, ensure};
use bytesize::ByteSize;

use super::{generation_settings, ranks::RankWork};
use crate::config::{Settings, Sources};
use crate::launch::{self, Nodes};
use crate::serve::{ApiKey, KEY_VARIABLE, ServeConfig};
use ft_config::BadConfig;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A Hub id, a model's folder or an adapter's folder. More adapters of the same base, or the base
    /// itself, may follow. A request picks one by the name that it has here
    model: String,

    #[arg(help = generation_settings::help())]
    settings: Vec<String>,

    /// The port to listen on. With 0 the system picks a free one
    #[arg(long, value_name = "N", default_value_t = 8000)]
    port: u16,

    /// The address to listen on. Any but a loopback address needs an API key
    #[arg(long, value_name = "ADDRESS", default_value = "127.0.0.1")]
    host: String,

    /// The key that clients must send. Prefer the variable FT_API_KEY, since other users can see arguments
    #[arg(
        long,
        alias = "api_key",
        value_name = "KEY",
        allow_hyphen_values = true
    )]
    api_key: Option<String>,

    /// The most sequences that wait for their turn. Further requests get the status 429
    #[arg(long, value_name = "N", default_value_t = 1024)]
    max_queue: usize,

    /// The largest body of a request, images included
    #[arg(long, value_name = "SIZE", default_value = "16MiB")]
    max_body_size: ByteSize,

    /// Devices to use; on the CPU, processes. The default is one
    #[arg(long, value_name = "N")]
    devices: Option<NonZeroUsize>,
}

impl Args {
    pub fn run(mut self) -> Result<()> {
        let config = self.config().map_err(BadConfig::mark)?;
        let settings = generation_settings::resolve(
            "serve",
            &self.model,
            &self.settings,
            &[],
            Sources::new(),
        )?;
        let devices = Some(self.devices.map_or(1, NonZeroUsize::get));
        let work = RankWork::Serve(config);
        launch::run(&work, &settings, Nodes::Local(1), devices, |_| Ok(())).map(drop)
    }

    /// Takes the further models from the front of the settings, where clap has put them.
    fn config(&mut self) -> Result<ServeConfig> {
        ensure!(
            !generation_settings::starts_settings(&self.model),
            "name the model first: ft serve MODEL... [settings]"
        );
        let is_model = |word: &&String| {
            Settings::key_of(word).is_none() && !word.contains('=') || Path::new(word).is_dir()
        };
        let count = self.settings.iter().take_while(is_model).count();
        let other_models = Vec::from_iter(self.settings.drain(..count));
        for (index, name) in other_models.iter().enumerate() {
            if *name == self.model || other_models[..index].contains(name) {
                bail!("{name} is named twice: give each model once");
            }
        }
        let variable = std::env::var_os(KEY_VARIABLE).map(|key| key.to_string_lossy().into_owned());
        let key = self.api_key.take().or(variable);
        let config = ServeConfig {
            other_models,
            host: self.host.clone(),
            port: self.port,
            key: key.as_deref().map(ApiKey::new).transpose()?,
            max_queue: self.max_queue,
            max_body_bytes: self.max_body_size.0 as usize,
        };
        config.address().map(|_| config)
    }
}
