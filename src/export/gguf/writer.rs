//! Writes a language model as one GGUF file, and its vision tower and projector as another.

use std::collections::HashMap;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use candle_core::{DType, Device, Tensor};

use super::architecture::{Architecture, Description, GgufModel, HeadWeight};
use super::architectures::ARCHITECTURES;
use super::file::GgufBuilder;
use super::metadata::GgufMetadata;
use super::projector::{ProjectorType, VisionSource};
use super::projectors::{BREAK_EMBEDDING, BREAK_TOKEN, PROJECTORS};
use super::tensors::StoredTensor;
use super::vocabulary;
use crate::export::{ExportDtype, ExportSource, merge::MergedWeight};
use crate::load::model_config;
use ft_config::BadConfig;
use ft_models::{
    Decoder,
    nn::{ModelPart, Parameter, layout::HEAD},
};

const TEXT_ONLY: &str = "cannot write the image projector, which --format gguf-text leaves out";

/// The metadata of one file, and how it stores each parameter, by that parameter's name.
struct FilePlan {
    metadata: GgufMetadata,
    tensors: HashMap<String, StoredTensor>,
}

/// Writes a model as GGUF. It is made from the config and the tokenizer, before any weight is read.
pub(in crate::export) struct GgufWriter {
    text: FilePlan,
    projector: Option<FilePlan>,
    description: Description,
    family: &'static str,
    blocks: usize,
    head: HeadWeight,
    embedding: String,
    /// The token whose embedding the projector's file repeats.
    break_token: Option<u32>,
    /// What the user must know to run the files in llama.cpp.
    pub caveats: Vec<String>,
}

impl GgufWriter {
    /// Fails, before any weight is read, on a model or tokenizer that GGUF cannot express.
    pub fn new(source: &ExportSource, with_projector: bool) -> Result<Self> {
        let decoder = Decoder::frozen(model_config(&source.files)?);
        let class = decoder.config.architecture();
        ensure!(
            decoder.config.num_labels.is_none(),
            BadConfig::mark(anyhow!(
                "a reward model or a classifier ({class}) is not supported, since llama.cpp would \
                 not give its scores; use --format hf"
            ))
        );
        ensure!(
            !class.starts_with("PaliGemma"),
            "llama.cpp does not have PaliGemma; use --format hf"
        );
        let mut writer = Self::of_language_model(source, &decoder)?;
        if with_projector && decoder.config.vision.is_some() {
            writer.add_projector(source, &decoder).context(TEXT_ONLY)?;
        }
        Ok(writer)
    }

    fn of_language_model(source: &ExportSource, decoder: &Decoder) -> Result<Self> {
        let (config, architecture) = (&decoder.config, architecture_of(decoder)?);
        let model = GgufModel::new(architecture, decoder)?;
        let description = model.describe()?;

        let mut metadata = GgufMetadata::default();
        metadata.add_section(architecture.name, description.keys.clone());
        metadata.set("general.architecture", architecture.name);
        metadata.set("general.type", "model");
        let usage = format!("Give prompts {}.", source.card.prompt_format);
        metadata.set("general.description", &*usage);
        if let Some(licence) = source.card.licence.get("license") {
            metadata.set("general.license", &**licence);
        }
        vocabulary::describe(source, architecture.name, config.vocab_size, &mut metadata)?;

        let mut tensors = plan(decoder, &[ModelPart::LanguageModel], |it| model.stored(it))?;
        // An adapter on a tied head gives the head a weight that the config does not have.
        tensors.entry(head()).or_insert(StoredTensor {
            names: vec!["output.weight".into()],
            transforms: Vec::new(),
        });
        let caveat = description.context_limit.as_ref().map(|(tokens, reason)| {
            format!("the file's context ends at {tokens} tokens, because {reason}")
        });
        Ok(Self {
            text: FilePlan { metadata, tensors },
            projector: None,
            family: model.family,
            blocks: model.layers.len(),
            head: architecture.head,
            embedding: format!("{}.weight", config.layout().embedding()),
            break_token: None,
            caveats: caveat.into_iter().collect(),
            description,
        })
    }

    fn add_projector(&mut self, source: &ExportSource, decoder: &Decoder) -> Result<()> {
        let kind = projector_of(decoder)?;
        let processor = source.tokenizer.processor()?;
        let input = VisionSource {
            decoder,
            vision: (decoder.config.vision.as_ref()).context("the model has no vision tower")?,
            config: &source.files.config()?,
            tokenizer: &source.tokenizer,
            processor: processor.context("the model has no image processor")?,
        };
        if let Some((tokens, reason)) = &self.description.context_limit {
            bail!("the context would end at {tokens} tokens, because {reason}");
        }
        let mut metadata = kind.metadata(&input)?;
        metadata.set("general.name", source.title());
        let parts = [ModelPart::Tower, ModelPart::Projector];
        let tensors = plan(decoder, &parts, |it| {
            kind.stored(input.vision, &metadata, it)
        })?;
        self.projector = Some(FilePlan { metadata, tensors });
        if kind.markers.contains(&BREAK_TOKEN) {
            self.break_token = Some(input.token(BREAK_TOKEN)?);
        }
        self.caveats.extend((kind.caveats)(&input));
        Ok(())
    }

    pub fn has_projector(&self) -> bool {
        self.projector.is_some()
    }

    /// The most tokens on which the file computes what the model does, if there is a limit.
    pub fn context_limit(&self) -> Option<usize> {
        Some(self.description.context_limit.as_ref()?.0)
    }

    /// Writes the language model at `path`, and any projector at `projector_path`. Each tensor is
    /// dropped once it has been converted.
    pub fn write(
        &self,
        weights: Vec<(String, MergedWeight)>,
        dtype: ExportDtype,
        path: &Path,
        projector_path: &Path,
    ) -> Result<()> {
        let has_head = weights.iter().any(|(name, _)| *name == head());
        ensure!(
            !has_head || self.head != HeadWeight::Ignored,
            "cannot export as GGUF: the model has an `lm_head` of its own, but llama.cpp's {} always \
             ties it to the embedding; use --format hf, or train with the two tied",
            self.family
        );
        let repeats_embedding = !has_head && self.head == HeadWeight::Required;
        let is_tied = !has_head && !repeats_embedding;
        let start = |plan: &FilePlan, dtype| {
            GgufBuilder::new(plan.metadata.clone(), dtype, self.blocks, is_tied)
        };
        let mut text = start(&self.text, dtype);
        // A tower is small beside its language model, and suffers more from quantisation.
        let mut projector = self.projector.as_ref().map(|plan| match dtype {
            ExportDtype::F32 => (plan, start(plan, dtype)),
            _ => (plan, start(plan, ExportDtype::F16)),
        });
        for (name, values) in &self.description.vectors {
            text.add(name, &Tensor::new(&values[..], &Device::Cpu)?)?;
        }
        for (name, weight) in weights {
            if let Some((plan, file)) = &mut projector
                && let Some(stored) = plan.tensors.get(&name)
            {
                stored.write(&weight.whole()?, file)?;
            }
            let Some(stored) = self.text.tensors.get(&name) else {
                continue;
            };
            let tensor = weight.whole()?;
            stored.write(&tensor, &mut text)?;
            if name == self.embedding && repeats_embedding {
                self.text.tensors[&head()].write(&tensor, &mut text)?;
            }
            if let (Some(token), Some((_, file))) = (self.break_token, &mut projector)
                && name == self.embedding
            {
                let row = tensor.get(token as usize)?.to_dtype(DType::F32)?;
                file.add(BREAK_EMBEDDING, &row.force_contiguous()?)?;
            }
        }
        if let Some((_, file)) = projector {
            file.write(projector_path)?;
        }
        text.write(path)
    }
}

fn architecture_of(decoder: &Decoder) -> Result<&'static Architecture> {
    let model_type = decoder.config.family.model_type;
    (ARCHITECTURES.into_iter())
        .find(|it| it.model_types.contains(&model_type))
        .with_context(|| format!("llama.cpp does not have {model_type}; use --format hf"))
}

fn projector_of(decoder: &Decoder) -> Result<&'static ProjectorType> {
    let class = decoder.config.architecture();
    let name = class.trim_end_matches("ForConditionalGeneration");
    (PROJECTORS.into_iter())
        .find(|it| it.classes.contains(&name))
        .with_context(|| format!("the image input of {name} is not supported in GGUF"))
}

fn head() -> String {
    format!("{HEAD}.weight")
}

/// How each parameter in these `parts` of the model is stored.
fn plan(
    decoder: &Decoder,
    parts: &[ModelPart],
    stored: impl Fn(&Parameter) -> Result<StoredTensor>,
) -> Result<HashMap<String, StoredTensor>> {
    (decoder.parameters.iter())
        .filter(|it| parts.contains(&ModelPart::of(&it.name)))
        .map(|it| Ok((it.name.clone(), stored(it)?)))
        .collect()
}

#[cfg(test)]
mod tests {
    use ft_data::Tokenizer;
    use ft_hub::ModelFiles;
    use ft_models::DecoderConfig;
    use serde_json::Value;

    use super::*;

    /// Plans both files of a model, with the processor of its family's fixture.
    fn plan_files(config: &Value) -> Result<()> {
        let decoder = &Decoder::frozen(DecoderConfig::from_json(config)?);
        let model = GgufModel::new(architecture_of(decoder)?, decoder)?;
        let limit = model.describe()?.context_limit;
        plan(decoder, &[ModelPart::LanguageModel], |it| model.stored(it))?;
        let Some(vision) = &decoder.config.vision else {
            return Ok(());
        };
        ensure!(limit.is_none(), "the context is limited: {limit:?}");
        let family = config["model_type"].as_str().unwrap();
        let files = ModelFiles::open(&format!("tests/fixtures/models/{family}"), None)?;
        let tokenizer = &Tokenizer::load(&files, None, None)?;
        let kind = ProjectorType {
            markers: &[],
            ..*projector_of(decoder)?
        };
        let metadata = kind.metadata(&VisionSource {
            decoder,
            vision,
            config,
            tokenizer,
            processor: tokenizer.processor()?.unwrap(),
        })?;
        let parts = [ModelPart::Tower, ModelPart::Projector];
        plan(decoder, &parts, |it| kind.stored(vision, &metadata, it)).map(drop)
    }

    #[test]
    fn no_published_config_is_refused() {
        let lines = std::fs::read_to_string("tests/fixtures/published_configs.jsonl").unwrap();
        let mut refusals = Vec::new();
        for line in lines.lines() {
            let row: Value = serde_json::from_str(line).unwrap();
            let name = row["name"].as_str().unwrap();
            // The other rows hold transformers' defaults, which are no published model.
            if !name.starts_with("default ") {
                let outcome = plan_files(&row["configs"][0]);
                refusals.extend(outcome.err().map(|error| format!("{name}: {error:#}")));
            }
        }
        assert!(refusals.is_empty(), "{refusals:#?}");
    }
}
