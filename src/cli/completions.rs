//! `ft completions`: a shell's script for commands, flags, recipes, settings and their values.

use anyhow::Result;
use clap::{Arg, Command, ValueHint, builder::PossibleValuesParser};
use clap_complete::Shell;

use super::settings::takes_settings;
use super::{generation_settings, help::all_keys, output::print};
use crate::config::{Description, Preset, Recipe, TrainerKind};

#[derive(clap::Args)]
#[command(after_help = "For bash, add this to ~/.bashrc:  source <(ft completions bash)")]
pub(super) struct Args {
    /// The shell that will read the script
    shell: Shell,
}

impl Args {
    pub fn run(self, cli: Command) -> Result<()> {
        let shown = (cli.get_subcommands()).filter(|command| !command.is_hide_set());
        let mut cli = Command::new("ft")
            .version(env!("CARGO_PKG_VERSION"))
            .subcommands(shown.cloned().map(with_recipes).map(with_settings));
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "ft", &mut script);
        if self.shell == Shell::Bash {
            script.extend(bash_for_settings(&cli).bytes());
        }
        print(String::from_utf8(script)?)
    }
}

/// Bash code that completes `key=value`, since clap's script completes only `--key value`.
fn bash_for_settings(cli: &Command) -> String {
    let commands = cli
        .get_subcommands()
        .filter(|command| takes_settings(command));
    let commands = Vec::from_iter(commands.map(Command::get_name));
    let keys = Vec::from_iter(all_keys().map(|key| key.name).chain(["preset", "extends"]));
    include_str!("completions.bash")
        .replace("@COMMANDS@", &commands.join("|"))
        .replace("@KEYS@", &keys.join("|"))
}

/// Offers the recipes' names as completions. The real parser accepts any name, so that
/// `Recipe::named` can suggest the right spelling.
fn with_recipes(command: Command) -> Command {
    let id = match command.get_name() {
        "recipe" => "name",
        _ => "recipe",
    };
    let names = Recipe::ALL.iter().map(|recipe| recipe.name);
    command.mut_args(|arg| match arg.get_id() == id {
        true => arg.value_parser(PossibleValuesParser::new(names.clone())),
        false => arg,
    })
}

/// Adds a flag for each setting that the command takes.
fn with_settings(command: Command) -> Command {
    if matches!(command.get_name(), "generate" | "serve") {
        let keys = all_keys().filter(|key| generation_settings::KEYS.contains(&key.name));
        return command.args(keys.map(flag));
    }
    if !takes_settings(&command) {
        return command;
    }
    let presets = Preset::all().into_iter().map(|preset| preset.name);
    let presets = PossibleValuesParser::new(presets);
    // A trainer's own command offers only that trainer's keys and losses.
    let trainer = command.get_name().parse::<TrainerKind>().ok();
    let trainers = trainer.map_or(TrainerKind::ALL.to_vec(), |trainer| vec![trainer]);
    let losses = PossibleValuesParser::new(trainers.iter().flat_map(|it| it.losses()));
    let keys = all_keys().filter(|key| trainers.iter().any(|it| it.has_key(key.name)));
    let flags = keys.map(|key| match key.name {
        "loss_type" => Arg::new(key.name)
            .long(key.name)
            .help(key.help)
            .value_parser(losses.clone()),
        _ => flag(key),
    });
    command.args(flags).args([
        Arg::new("preset").long("preset").value_parser(presets),
        Arg::new("extends")
            .long("extends")
            .value_hint(ValueHint::FilePath),
    ])
}

fn flag(key: Description) -> Arg {
    let arg = Arg::new(key.name).long(key.name).help(key.help);
    let endings = ["_path", "_dir", "dataset_name", "_from_checkpoint"];
    if endings.iter().any(|ending| key.name.ends_with(ending)) {
        arg.value_hint(ValueHint::FilePath)
    } else if key.choices.is_empty() {
        arg.value_hint(ValueHint::Other)
    } else {
        arg.value_parser(PossibleValuesParser::new(key.choices))
    }
}
