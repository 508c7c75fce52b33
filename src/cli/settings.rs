//! The arguments that give settings, which several commands share.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::Result;
use clap::{Arg, Command};

use crate::config::{Recipe, Settings, Sources};
use ft_config::BadConfig;

/// The arguments that set a run's settings. A command that flattens this struct accepts settings
/// in any order among its flags.
#[derive(clap::Args, Default)]
pub(super) struct SettingsArgs {
    /// A YAML file of settings, such as TRL takes. May be repeated; later files override earlier ones
    #[arg(long, value_name = "FILE")]
    pub config: Vec<PathBuf>,

    /// Start from a built-in recipe
    #[arg(long, value_name = "NAME")]
    pub recipe: Option<String>,

    /// Run the recipe with a tiny random model and bundled data, offline
    #[arg(long, requires = "recipe")]
    pub debug: bool,

    /// `key=value` or `--key value`. These override any file or recipe
    pub settings: Vec<String>,
}

impl SettingsArgs {
    /// Merges the recipe, its environment variables, the config files and the command line, in
    /// that order, so that later sources override earlier ones.
    pub fn resolve(&self) -> Result<Settings> {
        self.resolve_over(Sources::new())
    }

    /// Like [`Self::resolve`], with `earlier` as the source of the lowest priority.
    pub fn resolve_over(&self, earlier: Sources) -> Result<Settings> {
        self.resolve_with(earlier, Sources::resolve)
    }

    /// Like [`Self::resolve`], for a command that needs a model and no data.
    pub fn resolve_without_data(&self) -> Result<Settings> {
        self.resolve_with(Sources::new(), Sources::resolve_without_data)
    }

    /// Whether the command line gives any source of settings.
    pub fn is_given(&self) -> bool {
        self.recipe.is_some() || !self.config.is_empty() || !self.settings.is_empty()
    }

    /// Adds the sources to `earlier`, and resolves them with the given method.
    pub fn resolve_with(
        &self,
        earlier: Sources,
        resolve: fn(&Sources) -> Result<Settings>,
    ) -> Result<Settings> {
        (self.add_to(earlier).and_then(|sources| resolve(&sources))).map_err(BadConfig::mark)
    }

    fn add_to(&self, mut sources: Sources) -> Result<Sources> {
        if let Some(recipe) = self.recipe.as_deref().map(Recipe::named).transpose()? {
            sources = match self.debug {
                true => sources.debug_recipe(recipe)?,
                false => sources.recipe(recipe)?,
            };
            sources = sources.environment(recipe, |name| std::env::var_os(name))?;
        }
        for file in &self.config {
            sources = sources.file(file)?;
        }
        sources.overrides(&self.settings)
    }
}

/// Whether a command accepts `key=value` settings as positional arguments.
pub(super) fn takes_settings(command: &Command) -> bool {
    (command.get_positionals()).any(|arg| arg.get_id() == "settings")
}

/// For a command that takes settings, moves its own flags to the front and puts `--` after them.
///
/// Without the `--`, clap would reject a setting such as `--learning_rate` as an unknown flag.
pub(super) fn flags_first(mut cli: Command, arguments: Vec<OsString>) -> Vec<OsString> {
    cli.build();
    let command = arguments.get(1).and_then(|name| cli.find_subcommand(name));
    let Some(command) = command.filter(|command| takes_settings(command)) else {
        return arguments;
    };

    let mut words = arguments.into_iter();
    let mut flags: Vec<OsString> = words.by_ref().take(2).collect();
    let mut others = vec!["--".into()];
    while let Some(word) = words.next() {
        let text = word.to_string_lossy();
        let (name, has_value) = text
            .split_once('=')
            .map_or((&*text, false), |(name, _)| (name, true));
        match command
            .get_arguments()
            .find(|flag| flag_matches(flag, name))
        {
            Some(flag) => {
                flags.push(word);
                if flag.get_action().takes_values() && !has_value {
                    flags.extend(words.next());
                }
            }
            None if word == "--" => {}
            None => others.push(word),
        }
    }
    flags.extend(others);
    flags
}

fn flag_matches(flag: &Arg, name: &str) -> bool {
    match name.strip_prefix("--") {
        Some(long) => {
            flag.get_long() == Some(long)
                || flag
                    .get_all_aliases()
                    .is_some_and(|all| all.contains(&long))
        }
        None => flag
            .get_short()
            .is_some_and(|short| name == format!("-{short}")),
    }
}
