//! The recipes that are embedded in the binary.

use anyhow::{Context, Result};

use ft_config::spelling::did_you_mean;

/// A config that ships with `ft`.
pub struct Recipe {
    /// The recipe's name, as `ft recipe` and `--recipe` take it.
    pub name: &'static str,
    /// The config, with its comments.
    pub yaml: &'static str,
    /// The overrides that `--debug` applies to the recipe.
    pub debug_yaml: &'static str,
    /// The environment variables that the recipe reads, as YAML that maps each variable to a
    /// setting.
    pub(super) environment_yaml: Option<&'static str>,
}

macro_rules! recipe {
    ($name:literal) => {
        Recipe {
            name: $name,
            yaml: include_str!(concat!("../../recipes/", $name, ".yaml")),
            debug_yaml: include_str!(concat!("../../recipes/debug/", $name, ".yaml")),
            environment_yaml: None,
        }
    };
    ($name:literal, reads_environment) => {
        Recipe {
            environment_yaml: Some(include_str!(concat!(
                "../../recipes/environment/",
                $name,
                ".yaml"
            ))),
            ..recipe!($name)
        }
    };
}

impl Recipe {
    /// Every built-in recipe.
    pub const ALL: &[Self] = &[
        recipe!("quickstart"),
        recipe!("vqa-quickstart"),
        recipe!("dpo-quickstart"),
        recipe!("classify-quickstart"),
        recipe!("grpo-quickstart"),
        recipe!("gemma-lora"),
        recipe!("gsm8k-grpo"),
        recipe!("paligemma2", reads_environment),
        recipe!("gemma3-lm1b"),
        recipe!("tiny-shakespeare"),
        recipe!("dclm"),
        recipe!("llama-128b"),
    ];

    /// The recipe of that name.
    pub fn named(name: &str) -> Result<&'static Self> {
        Self::ALL
            .iter()
            .find(|recipe| recipe.name == name)
            .with_context(|| {
                let hint = did_you_mean(name, Self::ALL.iter().map(|recipe| recipe.name));
                let hint = hint.unwrap_or(";".into());
                format!("unknown recipe `{name}`{hint} `ft recipe` lists them all")
            })
    }

    /// The recipe's one-line description, from the comment on its first line.
    pub fn summary(&self) -> &'static str {
        summary(self.yaml)
    }
}

pub(super) fn summary(yaml: &str) -> &str {
    let first_line = yaml.lines().next().unwrap_or_default();
    first_line.trim_start_matches("# ")
}
