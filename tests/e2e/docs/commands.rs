//! The `ft` commands in the README and the reference pages work.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use ft::bundled::builtin_dataset;
use regex::Regex;

use super::page::Page;
use super::stand_ins::with_models_and_chats;
use crate::serve::server::Server;
use crate::support::{Sandbox, fixture, repository, run};

/// The arguments of `ft` in shell blocks, after a transcript's prompt, and in the recipes' tables.
fn commands(page: &Page) -> Vec<Vec<String>> {
    let mut lines = Vec::new();
    for (language, text) in &page.blocks {
        for line in text.replace("\\\n", " ").lines() {
            if language == "sh" || line.starts_with("$ ") {
                lines.push(line.to_owned());
            }
        }
    }
    if page.path.ends_with("recipes.md") {
        let cell = Regex::new(r"\| `(ft [^`]+)`").unwrap();
        lines.extend(cell.captures_iter(&page.prose).map(|it| it[1].to_owned()));
    }
    lines.iter().filter_map(|line| arguments(line)).collect()
}

/// What a shell's line passes to `ft`, if it starts it.
fn arguments(line: &str) -> Option<Vec<String>> {
    let words = shlex::split(line).unwrap_or_else(|| panic!("a shell cannot read: {line}"));
    let starters: &[&str] = match line.starts_with("cargo run") {
        true => &["--"],
        false => &["ft", "./ft", "scripts/slurm.sbatch"],
    };
    let start = (words.iter()).position(|word| starters.contains(&word.as_str()))?;
    let rest = words.into_iter().skip(start + 1);
    Some(rest.take_while(|word| word != ">" && word != "|").collect())
}

/// Gives a shell the README's block that writes `run.yaml`, and returns what it prints.
fn follow_the_readme(sandbox: &Sandbox) -> String {
    let readme = Page::read(repository("README.md"));
    let (_, block) = (readme.blocks.iter())
        .find(|(_, text)| text.contains("cat > run.yaml"))
        .expect("the README writes run.yaml");
    let lines = block.lines().filter(|line| !line.starts_with("cargo "));
    let script = Vec::from_iter(lines).join("\n");

    let installed = Path::new(env!("CARGO_BIN_EXE_ft")).parent().unwrap();
    let path = format!("{}:{}", installed.display(), std::env::var("PATH").unwrap());
    let typed = File::open(sandbox.write("typed.txt", "What follows 7?\n")).unwrap();
    let mut shell = sandbox.enter(Command::new("sh"));
    shell.arg("-ec").arg(script).env("PATH", path).stdin(typed);
    run(&mut shell).succeeds().stdout
}

#[test]
fn the_readme_takes_chats_to_a_gguf_file() {
    let sandbox = with_models_and_chats();
    let printed = follow_the_readme(&sandbox);
    for words in ["⟦It is 1.<end>⟧", "Training loss", "Read back"] {
        assert!(printed.contains(words), "no {words:?} in:\n{printed}");
    }
    for file in ["runs/chats/adapter_model.safetensors", "chats.gguf"] {
        assert!(sandbox.path(file).is_file(), "{file} is missing");
    }
}

/// A folder with all that the commands read: models, data and finished runs.
fn stage() -> Sandbox {
    let stage = with_models_and_chats();
    follow_the_readme(&stage);
    fs::remove_file(stage.path("chats.gguf")).unwrap();
    for file in ["new.jsonl", "test.jsonl"] {
        stage.write(file, builtin_dataset("dates", "test").unwrap());
    }
    stage.write("pairs.jsonl", builtin_dataset("replies", "test").unwrap());
    stage.write("corpus/train/a.txt", "The otter hides the acorns.");
    stage.copy(fixture("images/wide.jpg"), "table.jpg");
    for line in [
        "recipe quickstart max_steps=8",
        "recipe quickstart max_steps=1 output_dir=runs/a logging_steps=1 eval_exact_match=false",
        "recipe dpo-quickstart max_steps=1 output_dir=runs/dpo sample_max_new_tokens=2",
        "recipe paligemma2 --debug max_steps=1 output_dir=runs/paligemma2 eval_exact_match=false",
    ] {
        stage.ft(line.split_whitespace()).succeeds();
    }
    stage.copy(stage.path("runs/quickstart"), "runs/b");
    stage.copy(stage.path("runs/a/checkpoint-1"), "runs/a/checkpoint-500");
    stage
}

/// Takes a command as far as it can go in seconds, with no network and no accelerator.
fn try_out(sandbox: &Sandbox, words: &[String]) {
    // A server is stopped as soon as it listens.
    if words[0] == "serve" {
        let mut command = crate::plan::without_accelerators(sandbox);
        Server::of(command.args(words).args(["--port", "0"]));
        return;
    }
    let has = |word: &str| words.iter().any(|given| given == word);
    let ft = |more: &[&str]| {
        // A dry run opens no address. Anything else would, and would look for credentials.
        assert!(
            more.contains(&"--dry-run") || !words.iter().any(|word| word.contains("://")),
            "{words:?} names an address: give it a stand-in"
        );
        let mut command = crate::plan::without_accelerators(sandbox);
        // To train, PJRT needs a plugin.
        command.args(
            words
                .iter()
                .filter(|word| *word != "backend=pjrt" || words[0] == "plan"),
        );
        command.args(more.iter().filter(|flag| !has(flag)));
        // Without kubectl, helm and srun, no cluster can be reached.
        run(command.env("PATH", sandbox.path("no-programs")))
    };
    match words[0].as_str() {
        "train" | "recipe" if !has("--debug") => ft(&["--dry-run", "--local"]).succeeds(),
        // The recipes' own tests train each `--debug` run to its end.
        "train" | "recipe" => ft(&["max_steps=2", "sample_max_new_tokens=2"]).succeeds(),
        "data" if has("--recipe") => ft(&["--debug"]).succeeds(),
        // `ft doctor` is slow, and has a test of its own.
        "doctor" => ft(&["--help"]).succeeds(),
        "jobs" => ft(&[]).fails_with(&["`kubectl` is not on PATH"]),
        "push" => ft(&[]).fails_with(&["HF_HUB_OFFLINE is set"]),
        _ => ft(&[]).succeeds(),
    };
}

#[test]
fn every_command_works() {
    let stage = stage();
    let mut count = 0;
    let folders = ["", "docs", "docs/reference"];
    for page in folders.into_iter().flat_map(Page::in_folder) {
        let commands = commands(&page);
        if commands.is_empty() {
            continue;
        }
        // A page's commands may build on each other, but not on another page's.
        let sandbox = Sandbox::offline();
        sandbox.copy(stage.path(""), "");
        println!("{}", page.path.display());
        for words in commands {
            try_out(&sandbox, &words);
            count += 1;
        }
    }
    assert!(count > 50, "only {count} commands were found");
}

#[test]
fn help_shows_common_settings_and_points_to_the_rest() {
    let sandbox = Sandbox::offline();
    for command in ["train", "recipe", "eval", "data", "tokenize", "plan"] {
        let help = sandbox.ft([command, "--help"]).succeeds().stdout;
        assert!(
            help.contains("_name_or_path") && help.contains("`ft settings`"),
            "{help}"
        );
        assert!(!help.contains("adam_epsilon"), "{help}");
    }
    let listed = sandbox.ft(["settings"]).succeeds().stdout;
    for key in ft::Settings::describe().flat_map(|(_, keys)| keys) {
        assert!(
            listed.contains(&format!("\n  {}", key.name)),
            "no {}",
            key.name
        );
    }
}
