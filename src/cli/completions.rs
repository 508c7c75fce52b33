//! `ft completions`: a shell's script for commands, flags, recipes and settings.

use anyhow::Result;
use clap::{Arg, Command, builder::PossibleValuesParser};
use clap_complete::Shell;

use super::print;
use crate::settings::{Recipe, Settings};

#[derive(clap::Args)]
#[command(after_help = "For bash, add this to ~/.bashrc:  source <(ft completions bash)")]
pub(super) struct Args {
    /// The shell that will read the script
    shell: Shell,
}

impl Args {
    pub fn run(self, cli: Command) -> Result<()> {
        let mut script = Vec::new();
        let mut cli = cli.mut_subcommands(with_choices);
        clap_complete::generate(self.shell, &mut cli, "ft", &mut script);
        print(String::from_utf8(script)?)
    }
}

/// The parser itself takes any word here, so that the settings' own errors can name a mistake.
fn with_choices(command: Command) -> Command {
    let is_recipe = command.get_name() == "recipe";
    let recipes = || PossibleValuesParser::new(Recipe::ALL.iter().map(|recipe| recipe.name));
    command.mut_args(|arg: Arg| match arg.get_id().as_str() {
        "recipe" => arg.value_parser(recipes()),
        "name" if is_recipe => arg.value_parser(recipes()),
        "settings" => {
            let keys = Settings::describe().flat_map(|(_, keys)| keys);
            arg.value_parser(PossibleValuesParser::new(keys.map(|key| key.name)))
        }
        _ => arg,
    })
}
