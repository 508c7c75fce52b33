//! `ft recipe`.

use std::path::PathBuf;

use anyhow::{Result, bail};

use super::output::{print, print_data};
use super::settings::SettingsArgs;
use super::train::LaunchArgs;
use crate::config::{Preset, Recipe};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The recipe to run. Without a name, the recipes are listed
    name: Option<String>,

    /// `key=value` or `--key value`. These override the recipe
    settings: Vec<String>,

    /// A YAML file of settings that override the recipe. May be repeated; later files override earlier ones
    #[arg(long, value_name = "FILE", requires = "name")]
    config: Vec<PathBuf>,

    /// Show the recipe's YAML, to copy and edit
    #[arg(long, requires = "name")]
    print: bool,

    /// List the presets, which `preset=NAME` adds to any recipe or config
    #[arg(long, conflicts_with = "name")]
    presets: bool,

    /// Run it with a tiny random model and bundled data, offline
    #[arg(long, requires = "name")]
    debug: bool,

    #[command(flatten)]
    launch: LaunchArgs,
}

impl Args {
    pub fn run(self) -> Result<()> {
        if self.presets {
            return list_presets();
        }
        if self.name.is_none() {
            return list();
        }
        let mut words: Vec<String> = self.name.into_iter().chain(self.settings).collect();
        let name = match words.iter().position(|word| !word.contains('=')) {
            Some(index) if !words[index].starts_with('-') => words.remove(index),
            _ => bail!("name the recipe first: ft recipe NAME [settings]. `ft recipe` lists them"),
        };
        if self.print && !self.debug && words.is_empty() && self.config.is_empty() {
            return print(Recipe::named(&name)?.yaml);
        }
        let settings = SettingsArgs {
            recipe: Some(name),
            debug: self.debug,
            settings: words,
            config: self.config,
        };
        if self.print {
            return print_data(settings.resolve()?.to_yaml()?);
        }
        self.launch.run(&settings, None)
    }
}

fn list() -> Result<()> {
    let width = Recipe::ALL
        .iter()
        .map(|recipe| recipe.name.len())
        .max()
        .unwrap_or(0);
    Recipe::ALL.iter().try_for_each(|recipe| {
        print(format_args!(
            "{:width$}  {}\n",
            recipe.name,
            recipe.summary()
        ))
    })
}

fn list_presets() -> Result<()> {
    Preset::all().iter().try_for_each(|preset| {
        let (group, name, summary) = (preset.group, preset.name, preset.summary());
        print(format_args!("{group:10}  {name:18}  {summary}\n"))
    })
}
