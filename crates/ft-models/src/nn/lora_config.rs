//! PEFT's `LoraConfig`: which modules get LoRA, at what rank and scale, and which train in full.

mod json;
mod keys;
mod model_modules;
mod modules;
#[cfg(test)]
mod tests;
mod token_indices;

use std::collections::BTreeSet;

use anyhow::{Result, ensure};

pub use keys::{adapter_key, parameter_name};
pub use model_modules::ModelModules;
pub use modules::{Modules, Pattern};
use modules::{is_named, lineage};
pub use token_indices::{TOKEN_ROWS, TokenIndices};

use super::layout::{HEAD, ModelPart, ModuleLayout, SCORE};

const MAX_RANK: usize = 1 << 16;

/// A LoRA adapter's structure.
#[derive(Debug, Clone, PartialEq)]
pub struct LoraConfig {
    /// The rank, unless `rank_pattern` gives another.
    pub rank: usize,
    /// `lora_alpha`, the numerator of the adapter's scale, unless `alpha_pattern` gives another.
    pub alpha: f64,
    /// The probability of dropping an element of the adapter's input.
    pub dropout: f64,
    /// Rank-stabilised LoRA: the scale is `alpha / sqrt(rank)` instead of `alpha / rank`.
    pub rslora: bool,
    /// DoRA: each adapted layer also learns the length of each row of its weight.
    pub dora: bool,
    /// The linear layers that get an adapter.
    pub targets: Modules,
    /// The modules that get no adapter, whatever `targets` says.
    pub exclude: Modules,
    /// PEFT's `layers_to_transform`: if not empty, a list of `targets` applies only in these
    /// layers.
    pub layers: Vec<usize>,
    /// Overrides of `rank` for the modules that match a pattern. The first match wins.
    pub rank_pattern: Vec<(Pattern, usize)>,
    /// Overrides of `alpha` for the modules that match a pattern. The first match wins.
    pub alpha_pattern: Vec<(Pattern, f64)>,
    /// Modules that train in full, each as a copy that is saved with the adapter.
    pub modules_to_save: BTreeSet<String>,
    /// Whether a tied embedding and head train as one tensor when either is in `modules_to_save`.
    pub ensure_weight_tying: bool,
    /// The tokens whose rows of the embedding and the head train.
    pub trainable_tokens: TokenIndices,
    /// Whether this was read from `adapter_config.json`, which may list names that match nothing.
    pub from_adapter: bool,
    /// How the model's modules are nested. [`ModelModules::resolve`] sets it.
    pub layout: ModuleLayout,
}

/// The rank and scale of one layer's adapter, which adds `scale * B(A(x))` to the layer's output.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Adaptation {
    pub rank: usize,
    /// `alpha / rank`, or `alpha / sqrt(rank)` with rsLoRA.
    pub scale: f32,
}

impl Default for LoraConfig {
    /// PEFT's defaults, with the targets that it has for most families.
    fn default() -> Self {
        Self {
            rank: 8,
            alpha: 8.0,
            dropout: 0.0,
            rslora: false,
            dora: false,
            targets: Modules::names(["q_proj", "v_proj"]),
            exclude: Modules::Names(BTreeSet::new()),
            layers: Vec::new(),
            rank_pattern: Vec::new(),
            alpha_pattern: Vec::new(),
            modules_to_save: BTreeSet::new(),
            ensure_weight_tying: false,
            trainable_tokens: TokenIndices::default(),
            from_adapter: false,
            layout: ModuleLayout::Text,
        }
    }
}

impl LoraConfig {
    /// The adapter of the linear layer at `module`, if it has one.
    pub fn adapts(&self, module: &str) -> Option<Adaptation> {
        if !self.selects(module) {
            return None;
        }
        let rank = first_match(&self.rank_pattern, module).unwrap_or(self.rank);
        let alpha = first_match(&self.alpha_pattern, module).unwrap_or(self.alpha);
        let divisor = if self.rslora {
            (rank as f64).sqrt()
        } else {
            rank as f64
        };
        Some(Adaptation {
            rank,
            scale: (alpha / divisor) as f32,
        })
    }

    /// Whether the parameters of `module` train in full.
    pub fn saves(&self, module: &str) -> bool {
        let is_listed = |module| {
            lineage(module).any(|path| self.modules_to_save.iter().any(|name| is_named(path, name)))
        };
        let ends = [self.layout.embedding(), HEAD];
        if self.ensure_weight_tying && ends.contains(&module) {
            return ends.into_iter().any(is_listed);
        }
        is_listed(module)
    }

    /// Whether the adapter is for a model with a score head: PEFT's task type `SEQ_CLS`.
    pub fn has_score_head(&self) -> bool {
        self.modules_to_save.contains(SCORE)
    }

    /// Fits the config to a model with a score head, which trains in full, as in PEFT. An adapter
    /// of a language model loses what it had for the LM head.
    pub fn for_score_head(mut self) -> Self {
        if self.from_adapter {
            if self.ensure_weight_tying && self.saves(HEAD) {
                self.modules_to_save.insert("embed_tokens".into());
            }
            self.modules_to_save.remove(HEAD);
            if let Modules::Names(names) = &mut self.targets {
                names.remove(HEAD);
            }
        }
        self.modules_to_save.insert(SCORE.into());
        self.ensure_weight_tying = false;
        self.trainable_tokens.head.clear();
        self
    }

    /// Whether a tied model's head and embedding become two tensors.
    ///
    /// PEFT trains a copy of each module to save, so saving either one ends the tie. Both start
    /// from the same values, and the one that is not saved stays frozen. A head whose trainable
    /// token rows differ from the embedding's is untied too.
    pub fn unties_head(&self) -> bool {
        let saves_either = self.saves(self.layout.embedding()) || self.saves(HEAD);
        (saves_either && !self.ensure_weight_tying) || self.trainable_tokens.differ()
    }

    /// Keeps adapters off these parts of the model, through an `exclude_modules` that PEFT honours.
    pub fn excluding(self, layout: ModuleLayout, parts: &[ModelPart]) -> Result<Self> {
        let paths = parts.iter().flat_map(|&part| layout.paths(part)).copied();
        let paths = paths.collect::<Vec<_>>().join("|").replace('.', r"\.");
        if paths.is_empty() {
            return Ok(self);
        }
        let exclude = Modules::Matching(Pattern::new(&format!("({paths}).*"), "")?);
        Ok(Self { exclude, ..self })
    }

    /// Adds to `exclude_modules` what Gemma 4's layer names would select by accident: the audio
    /// modules, which are never run, and the wrappers around the tower's linear layers, on which
    /// PEFT fails. So `q_proj` names the language model's, and `q_proj.linear` the tower's.
    fn exclude_unadaptable(&mut self) -> Result<()> {
        const UNADAPTABLE: &str =
            r"model\.(audio_tower|embed_audio)\..*|model\.vision_tower\.encoder\..*_proj";
        if matches!(
            self.layout,
            ModuleLayout::Gemma4 | ModuleLayout::Gemma4Unified
        ) {
            let source = match &self.exclude {
                Modules::Matching(frozen) => format!("{}|{UNADAPTABLE}", frozen.source),
                _ => UNADAPTABLE.into(),
            };
            self.exclude = Modules::Matching(Pattern::new(&source, "")?);
        }
        Ok(())
    }

    /// The tokens with trainable rows in the embedding or the head at `module`.
    pub fn tokens_of(&self, module: &str) -> &[u32] {
        match module {
            HEAD => &self.trainable_tokens.head,
            _ => &self.trainable_tokens.embedding,
        }
    }

    /// Whether PEFT can train single rows of the embedding or the head at `module`. PEFT cannot if
    /// that module, or a head that is `tied` to it, has LoRA or is in `modules_to_save`.
    pub fn allows_token_rows(&self, module: &str, tied: bool) -> bool {
        let is_wrapped = |module| self.saves(module) || self.adapts(module).is_some();
        !(is_wrapped(module) || (tied && is_wrapped(HEAD)))
    }

    /// Adds `ids` to the trainable rows of each table that [allows](Self::allows_token_rows) it.
    pub fn train_tokens(&mut self, ids: &BTreeSet<u32>, tied: bool) {
        let shares_rows = tied && !self.unties_head();
        let allows =
            [self.layout.embedding(), HEAD].map(|module| self.allows_token_rows(module, tied));
        let TokenIndices { embedding, head } = &mut self.trainable_tokens;
        for (listed, _) in ([embedding, head].into_iter().zip(allows)).filter(|(_, it)| *it) {
            let missing = ids - &BTreeSet::from_iter(listed.iter().copied());
            listed.extend(missing);
        }
        if shares_rows || self.has_score_head() {
            self.trainable_tokens.head.clear();
        }
    }

    /// Refuses token rows that do not fit a model with this vocabulary size.
    pub fn check_tokens(&self, vocabulary: usize, tied: bool) -> Result<()> {
        const REMEDY: &str = "merge the adapter with PEFT and use the merged model";
        for module in [self.layout.embedding(), HEAD] {
            let count = self.tokens_of(module).len();
            let has_lora = (module == HEAD || tied) && self.adapts(HEAD).is_some();
            ensure!(
                count == 0 || !(has_lora || self.saves(module)),
                "the adapter's `trainable_token_indices` lists rows of `{module}`, which also has \
                 LoRA or is in `modules_to_save`. That is not supported; {REMEDY}"
            );
            ensure!(
                count < vocabulary,
                "`trainable_token_indices` lists every row of `{module}`, which is not supported; \
                 train it through `modules_to_save`"
            );
        }
        Ok(())
    }

    /// PEFT's name for the frozen embedding or head at `module`. An adapter stores that table when
    /// it differs from the base model's, as it does after the vocabulary is resized.
    pub fn frozen_table_name(&self, module: &str) -> String {
        if !self.tokens_of(module).is_empty() {
            format!("{module}.token_adapter.base_layer.weight")
        } else if self.adapts(module).is_some() {
            format!("{module}.base_layer.weight")
        } else {
            format!("{module}.weight")
        }
    }

    /// Whether `name` is a trainable-rows tensor or a frozen table that this adapter may store.
    pub fn holds_token_parameter(&self, name: &str) -> bool {
        [self.layout.embedding(), HEAD].into_iter().any(|module| {
            let has_rows = !self.tokens_of(module).is_empty();
            (has_rows && name == format!("{module}.{TOKEN_ROWS}"))
                || (self.from_adapter && name == self.frozen_table_name(module))
        })
    }

    /// Refuses a rank, an alpha or a dropout rate with which the adapter could not learn.
    fn check_numbers(&self) -> Result<()> {
        for rank in self
            .rank_pattern
            .iter()
            .map(|&(_, rank)| rank)
            .chain([self.rank])
        {
            ensure!(
                (1..=MAX_RANK).contains(&rank),
                "{} is {rank}, but a rank must be from 1 to {MAX_RANK}",
                self.key("r")
            );
        }
        for alpha in self
            .alpha_pattern
            .iter()
            .map(|&(_, alpha)| alpha)
            .chain([self.alpha])
        {
            ensure!(
                alpha.is_finite() && alpha != 0.0,
                "`lora_alpha` is {alpha}, with which the adapter cannot learn"
            );
        }
        ensure!(
            (0.0..1.0).contains(&self.dropout),
            "`lora_dropout` is {}, but must be at least 0 and below 1",
            self.dropout
        );
        Ok(())
    }

    /// How a message names `field`: as a key of `adapter_config.json`, or as a setting.
    fn key(&self, field: &str) -> String {
        if self.from_adapter {
            format!("the adapter's `{field}`")
        } else {
            format!("`lora_{field}`")
        }
    }

    /// Whether `targets` and the other filters pick `module` for an adapter.
    fn selects(&self, module: &str) -> bool {
        let is_absent = module == HEAD && self.has_score_head();
        if is_absent || self.exclude.contains(module) || self.saves(module) {
            return false;
        }
        match &self.targets {
            // PEFT does not apply `layers_to_transform` to a target that is named by its whole
            // path.
            Modules::Names(names) if !self.layers.is_empty() && !names.contains(module) => {
                let layer = module.split('.').find_map(|part| part.parse().ok());
                self.targets.contains(module)
                    && layer.is_some_and(|layer| self.layers.contains(&layer))
            }
            targets => targets.contains(module),
        }
    }
}

fn first_match<T: Copy>(patterns: &[(Pattern, T)], module: &str) -> Option<T> {
    patterns
        .iter()
        .find(|(pattern, _)| pattern.matches(module))
        .map(|&(_, value)| value)
}
