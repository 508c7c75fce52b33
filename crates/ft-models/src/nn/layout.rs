//! The module paths of a model in transformers 5, and the older paths that checkpoints use.

/// The module path of the output head.
pub const HEAD: &str = "lm_head";
/// The module path of the score head, which a classifier or a reward model has in place of [`HEAD`].
pub const SCORE: &str = "score";
/// The name of the score head's only parameter.
pub const SCORE_WEIGHT: &str = "score.weight";
/// The module path of a text model's input embedding.
pub const EMBEDDING: &str = "model.embed_tokens";

const LANGUAGE_MODEL: &str = "model.language_model";
const TOWER: &str = "model.vision_tower";
const PROJECTOR: &str = "model.multi_modal_projector";

/// How a model's modules are nested and named.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ModuleLayout {
    /// A decoder alone.
    #[default]
    Text,
    /// LLaVA's names around a SigLIP tower, which PaliGemma and Gemma 3 use.
    Llava,
    /// LLaVA's names around a Pixtral tower.
    Mistral3,
    Gemma4,
    Gemma4Unified,
    /// Idefics3 and SmolVLM.
    Idefics3,
    Qwen2Vl,
    /// Qwen3-VL and Qwen3.5.
    Qwen3Vl,
}

impl ModuleLayout {
    /// The layout of the model that has these module or tensor names, old or current.
    pub fn of<'a>(names: impl IntoIterator<Item = &'a str>) -> Self {
        // Several layouts share a module's name, so the more specific markers come first.
        const MARKERS: [(&str, ModuleLayout); 10] = [
            ("patch_dense", ModuleLayout::Gemma4Unified),
            ("embed_vision", ModuleLayout::Gemma4),
            ("embed_audio", ModuleLayout::Gemma4),
            ("patch_conv", ModuleLayout::Mistral3),
            ("vision_tower", ModuleLayout::Llava),
            ("connector", ModuleLayout::Idefics3),
            ("merger.ln_q", ModuleLayout::Qwen2Vl),
            ("visual.", ModuleLayout::Qwen3Vl),
            ("model.text_model", ModuleLayout::Idefics3),
            (LANGUAGE_MODEL, ModuleLayout::Gemma4),
        ];
        let marker = |name: &str| MARKERS.iter().position(|(part, _)| name.contains(part));
        let first = names.into_iter().filter_map(marker).min();
        first.map_or(Self::Text, |index| MARKERS[index].1)
    }

    /// The module that holds the decoder's embedding, layers and last norm.
    pub fn decoder(self) -> &'static str {
        let embedding = self.embedding();
        &embedding[..embedding.len() - ".embed_tokens".len()]
    }

    /// The module path of the input embedding.
    pub fn embedding(self) -> &'static str {
        match self {
            Self::Text => EMBEDDING,
            Self::Idefics3 => "model.text_model.embed_tokens",
            _ => "model.language_model.embed_tokens",
        }
    }

    /// The prefixes of the module paths in one part of the model.
    pub fn paths(self, part: ModelPart) -> &'static [&'static str] {
        use ModelPart::{LanguageModel, PoolingHead, Projector, Tower};
        match (self, part) {
            (Self::Text, LanguageModel) => &["model", HEAD],
            (Self::Idefics3, LanguageModel) => &["model.text_model", HEAD],
            (_, LanguageModel) => &[LANGUAGE_MODEL, HEAD],
            (Self::Llava, PoolingHead) => &["model.vision_tower.head"],
            (Self::Text, _) | (_, PoolingHead) => &[],
            (Self::Llava | Self::Mistral3 | Self::Gemma4, Tower) => &[TOWER],
            (Self::Llava | Self::Mistral3, Projector) => &[PROJECTOR],
            (Self::Gemma4, Projector) => &["model.embed_vision.embedding_"],
            (Self::Gemma4Unified, Tower) => {
                &["model.embed_vision.patch_", "model.embed_vision.pos_"]
            }
            (Self::Gemma4Unified, Projector) => &["model.embed_vision.multimodal_embedder"],
            (Self::Idefics3, Tower) => &["model.vision_model"],
            (Self::Idefics3, Projector) => &["model.connector"],
            (Self::Qwen2Vl | Self::Qwen3Vl, Tower) => &[
                "model.visual.patch_embed",
                "model.visual.pos_embed",
                "model.visual.blocks",
            ],
            (Self::Qwen2Vl | Self::Qwen3Vl, Projector) => {
                &["model.visual.merger", "model.visual.deepstack_merger_list"]
            }
        }
    }

    /// Converts the name of a module or tensor to its name in transformers 5. `name` may come from
    /// any version, and from a decoder that was saved alone, headless or inside a multimodal model.
    pub fn current(self, name: &str) -> String {
        const WRAPPERS: [&str; 3] = ["model", "language_model", "text_model"];
        let parts = name.split('.').skip_while(|part| WRAPPERS.contains(part));
        let own = Vec::from_iter(parts).join(".");
        match own.split('.').next().unwrap_or_default() {
            "embed_tokens"
            | "layers"
            | "norm"
            | "embed_tokens_per_layer"
            | "per_layer_model_projection"
            | "per_layer_projection_norm" => format!("{}.{own}", self.decoder()),
            HEAD => own,
            // A SigLIP model that is saved alone has a `vision_model` too.
            "vision_model" if self != Self::Idefics3 => name.into(),
            "vision_tower" => format!("model.{}", own.replacen(".vision_model", "", 1)),
            "vision_embedder" | "embed_vision" if self == Self::Gemma4Unified => {
                let name = format!("model.{own}");
                let pairs = self.renamed().iter().map(|&(now, then)| (then, now));
                replace_prefix(&name, pairs)
            }
            "multi_modal_projector"
            | "vision_model"
            | "connector"
            | "visual"
            | "embed_vision"
            | "embed_audio"
            | "audio_tower" => format!("model.{own}"),
            _ => name.into(),
        }
    }

    /// Converts a transformers 5 name to the one in published checkpoints, which every version
    /// reads. That is also the module path up to transformers 4.51.
    pub fn published(self, name: &str) -> String {
        replace_prefix(name, self.renamed().iter().copied())
    }

    /// Each prefix that published checkpoints spell otherwise, and their spelling of it.
    fn renamed(self) -> &'static [(&'static str, &'static str)] {
        const DECODER: (&str, &str) = (LANGUAGE_MODEL, "language_model.model");
        const LM_HEAD: (&str, &str) = (HEAD, "language_model.lm_head");
        const MULTI_MODAL: (&str, &str) = (PROJECTOR, "multi_modal_projector");
        match self {
            Self::Text | Self::Gemma4 | Self::Idefics3 | Self::Qwen3Vl => &[],
            Self::Llava => &[
                DECODER,
                LM_HEAD,
                MULTI_MODAL,
                (TOWER, "vision_tower.vision_model"),
            ],
            Self::Mistral3 => &[DECODER, LM_HEAD, MULTI_MODAL, (TOWER, "vision_tower")],
            Self::Qwen2Vl => &[(LANGUAGE_MODEL, "model"), ("model.visual", "visual")],
            Self::Gemma4Unified => &[
                ("model.embed_vision.patch_", "model.vision_embedder.patch_"),
                ("model.embed_vision.pos_", "model.vision_embedder.pos_"),
                (
                    "model.embed_vision.multimodal_embedder.embedding_",
                    "model.embed_vision.embedding_",
                ),
            ],
        }
    }

    /// A module's paths in transformers 4: up to 4.51, and after it.
    pub(super) fn paths_in_transformers_4(self, module: &str) -> [String; 2] {
        let nested = (self == Self::Llava).then_some((TOWER, "model.vision_tower.vision_model"));
        [self.published(module), replace_prefix(module, nested)]
    }
}

/// Replaces the first of these prefixes that `name` has with its partner.
fn replace_prefix<'a>(name: &str, pairs: impl IntoIterator<Item = (&'a str, &'a str)>) -> String {
    let respell = |(from, to)| Some(format!("{to}{}", name.strip_prefix(from)?));
    let respelt = pairs.into_iter().find_map(respell);
    respelt.unwrap_or_else(|| name.into())
}

/// A part of a model that can be frozen.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelPart {
    Tower,
    Projector,
    /// The decoder with its head.
    LanguageModel,
    /// SigLIP's attention-pooling head. Some checkpoints carry its weights, but it is never run.
    PoolingHead,
}

impl ModelPart {
    /// The part that holds a module or a parameter. No path is in different parts in two layouts.
    pub fn of(path: &str) -> Self {
        use ModuleLayout::{Gemma4, Gemma4Unified, Idefics3, Llava, Qwen3Vl};
        let holds = |&part: &Self| {
            let layouts = [Llava, Gemma4, Gemma4Unified, Idefics3, Qwen3Vl].into_iter();
            (layouts.flat_map(|layout| layout.paths(part))).any(|prefix| path.starts_with(prefix))
        };
        let parts = [Self::PoolingHead, Self::Projector, Self::Tower];
        // This module holds the unified Gemma 4's position embedding itself.
        let rest = match path {
            "model.embed_vision" => Self::Tower,
            _ => Self::LanguageModel,
        };
        parts.into_iter().find(holds).unwrap_or(rest)
    }
}

#[cfg(test)]
mod tests {
    use super::{ModelPart::*, ModuleLayout::*, *};

    /// The published names are those of each family's checkpoints on the Hub, and the current ones
    /// follow transformers' `conversion_mapping.py`.
    #[test]
    fn published_names_convert_both_ways() {
        #[rustfmt::skip]
        let names = [
            (Llava, "vision_tower.vision_model.head.probe", "model.vision_tower.head.probe", PoolingHead),
            (Llava, "language_model.lm_head.weight", "lm_head.weight", LanguageModel),
            (Mistral3, "vision_tower.patch_conv.weight", "model.vision_tower.patch_conv.weight", Tower),
            (Idefics3, "model.text_model.norm.weight", "model.text_model.norm.weight", LanguageModel),
            (Idefics3, "model.vision_model.post_layernorm.bias", "model.vision_model.post_layernorm.bias", Tower),
            (Qwen2Vl, "model.layers.0.mlp", "model.language_model.layers.0.mlp", LanguageModel),
            (Qwen2Vl, "visual.merger.ln_q.weight", "model.visual.merger.ln_q.weight", Projector),
            (Qwen3Vl, "model.visual.pos_embed.weight", "model.visual.pos_embed.weight", Tower),
            (Gemma4Unified, "model.vision_embedder.pos_embedding", "model.embed_vision.pos_embedding", Tower),
            (Gemma4Unified, "model.embed_vision.embedding_projection", "model.embed_vision.multimodal_embedder.embedding_projection", Projector),
        ];
        for (layout, published, current, part) in names {
            assert_eq!(layout.published(current), published);
            assert_eq!(layout.current(published), current);
            assert_eq!(layout.current(current), current);
            assert_eq!(ModelPart::of(current), part, "{current}");
        }
    }
}
