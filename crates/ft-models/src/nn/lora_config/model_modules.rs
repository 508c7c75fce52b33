//! Matches a LoRA config against a model's modules, and refuses one that does not fit.

use std::collections::BTreeSet;

use anyhow::{Result, bail, ensure};

use super::{LoraConfig, Modules, is_named, lineage};
use crate::nn::{
    ModuleLayout, Parameter, ParameterRole,
    layout::{HEAD, SCORE},
};
use ft_config::spelling::did_you_mean;

/// The paths of a model's modules that hold parameters.
pub struct ModelModules {
    /// The linear layers, the head included.
    pub(super) linears: BTreeSet<String>,
    /// The embeddings, norms and other layers that LoRA cannot adapt.
    pub(super) others: BTreeSet<String>,
    /// Whether the base model ties its head to its embedding.
    pub(super) tied: bool,
}

impl ModelModules {
    /// The modules that hold `parameters`, which are those of a model with no adapter.
    pub fn of(parameters: &[Parameter], tied: bool) -> Self {
        let (mut linears, mut others) = (BTreeSet::from([HEAD.into()]), BTreeSet::new());
        for parameter in parameters {
            match parameter.role {
                ParameterRole::Bias => false,
                ParameterRole::Linear => linears.insert(parameter.module().into()),
                _ => others.insert(parameter.module().into()),
            };
        }
        if others.contains(SCORE) {
            linears.remove(HEAD);
        }
        Self {
            linears,
            others,
            tied,
        }
    }

    /// The layers that get LoRA if none are named: the query and value projections, as in PEFT, or
    /// the fused projection that holds them.
    pub fn default_targets(&self) -> Modules {
        let names = ["q_proj", "v_proj", "qkv_proj", "in_proj_qkv"].into_iter();
        Modules::names(names.filter(|name| self.linears.iter().any(|it| is_named(it, name))))
    }

    /// Whether two configs adapt the same modules, and train the same modules in full.
    pub fn are_selected_alike(&self, one: &LoraConfig, other: &LoraConfig) -> bool {
        let mut all = self.linears.iter().chain(&self.others);
        (self.linears.iter()).all(|path| one.selects(path) == other.selects(path))
            && all.all(|path| one.saves(path) == other.saves(path))
    }

    /// Checks `lora` against the model, and spells `all-linear` out as PEFT does on saving.
    pub fn resolve(&self, mut lora: LoraConfig) -> Result<LoraConfig> {
        let (linears, tied) = (
            BTreeSet::from_iter(self.linears.iter().map(String::as_str)),
            self.tied,
        );
        if self.others.contains(SCORE) {
            lora = lora.for_score_head();
        }
        let leaves = self.linears.iter().chain(&self.others);
        let modules: BTreeSet<&str> = leaves.flat_map(|path| lineage(path)).collect();
        lora.layout = ModuleLayout::of(modules.iter().copied());
        let embedding = lora.layout.embedding();
        if lora.from_adapter && lora.layout != ModuleLayout::Text {
            respell(&mut lora, &modules);
        }
        if !lora.from_adapter {
            lora.exclude_unadaptable()?;
        }
        if lora.targets == Modules::AllLinear {
            let is_other = |it: &&str| !linears.contains(it) && !lora.exclude.contains(it);
            let others = Vec::from_iter(modules.iter().copied().filter(is_other));
            let adapted = linears.iter().filter(|&&path| path != HEAD);
            lora.targets = Modules::names(adapted.map(|path| shortest_name(path, &others)));
        }
        lora.ensure_weight_tying &=
            tied && (lora.saves(embedding) || lora.saves(HEAD) || lora.selects(HEAD));
        lora.check_numbers()?;
        let (targets, to_save) = (lora.key("target_modules"), lora.key("modules_to_save"));
        if !lora.from_adapter {
            if let Modules::Names(names) = &lora.targets {
                check_names(&targets, names, &modules, &linears)?;
            }
            check_names(&to_save, &lora.modules_to_save, &modules, &modules)?;
        }
        for &module in &modules {
            if lora.selects(module) && !linears.contains(module) {
                let what = if module == embedding {
                    "an embedding"
                } else {
                    "not a linear layer"
                };
                bail!(
                    "{targets} selects `{module}`, which is {what}; LoRA adapts linear layers only, and {to_save} trains a module in full"
                );
            }
            ensure!(
                !(modules.contains(&*format!("{module}.0"))
                    && lora
                        .modules_to_save
                        .iter()
                        .any(|name| is_named(module, name))),
                "{to_save} selects `{module}`, a list that PEFT cannot save; name its members, as in `{module}.0`"
            );
        }
        ensure!(
            linears.iter().any(|module| lora.selects(module)),
            "{targets} ({}) leaves no layer to adapt; this model's linear layers have paths like `{}`",
            lora.targets,
            linears.last().unwrap_or(&HEAD)
        );
        if tied && lora.selects(HEAD) && !lora.saves(embedding) {
            ensure!(
                !lora.ensure_weight_tying,
                "`ensure_weight_tying` with LoRA on `{HEAD}` adapts the embedding too, which is not supported"
            );
            log::warn!(
                "`{HEAD}` has LoRA and is tied to the embedding: PEFT loads such an adapter \
                 correctly, but its merge changes the embedding too; {to_save} has no such fault"
            );
        }
        Ok(lora)
    }
}

/// An adapter saved with transformers 4 names a vision-language model's modules by their old paths.
/// Replaces each name or pattern that matches only old paths with the paths in transformers 5.
fn respell(lora: &mut LoraConfig, modules: &BTreeSet<&str>) {
    let layout = lora.layout;
    let picked_earlier = |picks: &dyn Fn(&str) -> bool| {
        let was_picked = |module: &&&str| {
            layout
                .paths_in_transformers_4(module)
                .iter()
                .any(|path| picks(path))
        };
        let picked = modules.iter().filter(was_picked);
        let picked: BTreeSet<String> = picked.map(ToString::to_string).collect();
        (!picked.is_empty() && !modules.iter().any(|module| picks(module))).then_some(picked)
    };
    let respelt = |names: &BTreeSet<String>| {
        let paths = |name: &String| {
            picked_earlier(&|path| is_named(path, name)).unwrap_or([name.clone()].into())
        };
        names.iter().flat_map(paths).collect()
    };
    lora.modules_to_save = respelt(&lora.modules_to_save);
    for choice in [&mut lora.targets, &mut lora.exclude] {
        let names = match &*choice {
            Modules::AllLinear => None,
            Modules::Names(names) => Some(respelt(names)),
            Modules::Matching(pattern) => picked_earlier(&|path| pattern.matches(path)),
        };
        if let Some(names) = names {
            *choice = Modules::Names(names);
        }
    }
}

/// The shortest name for the module at `path` that names none of `others`. One word may not do: a
/// tower can have both a linear layer and a convolution called `proj`.
fn shortest_name<'a>(path: &'a str, others: &[&str]) -> &'a str {
    let mut names = path.rmatch_indices('.').map(|(dot, _)| &path[dot + 1..]);
    let is_unique = |name: &&str| !others.iter().any(|other| is_named(other, name));
    names.find(is_unique).unwrap_or(path)
}

fn last_name(module: &str) -> &str {
    module.rsplit('.').next().unwrap_or(module)
}

/// Refuses a name that matches no module. PEFT ignores such a name, so a typo would silently train
/// less than was meant.
fn check_names(
    key: &str,
    names: &BTreeSet<String>,
    modules: &BTreeSet<&str>,
    choices: &BTreeSet<&str>,
) -> Result<()> {
    let Some(unknown) = names
        .iter()
        .find(|name| !modules.iter().any(|module| is_named(module, name)))
    else {
        return Ok(());
    };
    let suffixes = choices.iter().flat_map(|&path| {
        path.match_indices('.')
            .map(|(dot, _)| &path[dot + 1..])
            .chain([path])
    });
    let fused = match unknown.as_str() {
        "q_proj" | "k_proj" | "v_proj" => Some("qkv_proj"),
        "gate_proj" | "up_proj" => Some("gate_up_proj"),
        _ => None,
    };
    let fused = fused.filter(|fused| choices.iter().any(|path| is_named(path, fused)));
    let hint = fused.map(|fused| format!("; it is part of `{fused}`"));
    let hint = hint.or_else(|| did_you_mean(unknown, suffixes));
    let hint = hint.unwrap_or_else(|| {
        let names = BTreeSet::from_iter(choices.iter().map(|path| last_name(path)));
        let names = names
            .into_iter()
            .filter(|name| name.parse::<usize>().is_err());
        format!("; its modules are {}", Vec::from_iter(names).join(", "))
    });
    bail!("{key} names `{unknown}`, which is no module of this model{hint}")
}
