//! A trained model on its way out: merged, as a transformers folder or as GGUF.
//!
//! An export is written under a hidden name, read back and compared with the trained model. Only
//! then does it get its own name.

mod check;
mod gguf;
mod source;
mod staging;

use std::fmt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};
use clap::ValueEnum;

pub use check::Agreement;

use crate::checkpoint::{Card, Companions, Contents, save_model};
use crate::data::Tokenizer;
use crate::hub::ModelFiles;
use crate::train::Loaded;
use check::Reference;
use source::Source;
use staging::Staging;

/// What an export is read by.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Format {
    /// A folder for transformers, vLLM and candle-transformers
    Hf,
    /// One file for llama.cpp and what is built on it
    Gguf,
}

/// The type that an export's matrices are stored in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum WeightType {
    #[value(alias = "float32")]
    F32,
    #[value(alias = "float16")]
    F16,
    #[value(alias = "bfloat16")]
    Bf16,
    /// 8.5 bits a weight; GGUF only
    #[value(name = "q8_0")]
    Q8_0,
}

impl fmt::Display for WeightType {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// An export that has been checked.
#[derive(Debug)]
pub struct Exported {
    /// The folder or the GGUF file.
    pub path: PathBuf,
    /// The type that it was written in.
    pub weight_type: WeightType,
    /// How near its logits are to the trained model's.
    pub agreement: Agreement,
}

/// Writes the model or adapter `run`, a folder or a Hub id, as a standalone model at `out`.
///
/// With no `weight_type`, it takes one that keeps the whole of what training changed. GGUF goes
/// into the file `out`, or with a model card into the folder `out`, if that is one or ends in `/`.
pub fn export(
    run: &str,
    out: &Path,
    format: Format,
    weight_type: Option<WeightType>,
) -> Result<Exported> {
    ensure!(
        (format, weight_type) != (Format::Hf, Some(WeightType::Q8_0)),
        "q8_0 is a type of GGUF alone; add --format gguf"
    );
    let is_folder = format == Format::Hf || out.is_dir() || out.to_string_lossy().ends_with('/');
    let staging = Staging::new(out)?;
    let source = Source::open(run)?;
    let name = source.title();
    let layout = match format {
        Format::Hf => None,
        Format::Gguf => Some(gguf::Layout::new(&source).context("cannot export as GGUF")?),
    };
    let (mut reference, trained) = Reference::measure(&source)?;
    let mut trained = Some(trained);

    let candidates = match (weight_type, format) {
        (Some(chosen), _) => vec![chosen],
        (None, Format::Hf) => vec![lossless_type(&source.files)?],
        (None, Format::Gguf) => vec![WeightType::F16, WeightType::F32],
    };
    for (tried, &weight_type) in (1..).zip(&candidates) {
        let folder = staging.empty_folder()?;
        let file = format!("{name}-{weight_type}.gguf");
        log::info!("Writing {run} in {weight_type}");
        let model = trained
            .take()
            .map_or_else(|| Loaded::open(&source.files), Ok)?;
        let tensors = model.merged()?;
        let (reloaded, contents) = match &layout {
            None => (
                write_folder(&source, tensors, weight_type, &folder)?,
                Contents::Model,
            ),
            Some(layout) => {
                layout.write(tensors, weight_type, &folder.join(&file))?;
                (gguf::read(&folder.join(&file))?, Contents::Gguf(&file))
            }
        };
        log::info!("Comparing it with the trained model");
        let agreement = reference.compare(reloaded)?;
        if tried < candidates.len() && !agreement.is_faithful(weight_type) {
            log::info!("{weight_type} is too coarse for this model: {agreement}");
            continue;
        }
        agreement.accept(weight_type)?;

        let card = Card {
            export: Some(format!("{weight_type}; {agreement}")),
            ..source.card.clone()
        };
        card.write(&folder, contents)?;
        let path = match (is_folder, format) {
            (false, _) => staging.publish_file(&file).map(|()| out.to_owned()),
            (true, Format::Hf) => staging.publish_folder().map(|()| out.to_owned()),
            (true, Format::Gguf) => staging.publish_folder().map(|()| out.join(file)),
        };
        return Ok(Exported {
            path: path.with_context(|| format!("cannot write {}", out.display()))?,
            weight_type,
            agreement,
        });
    }
    bail!("there is no type to export in")
}

/// An adapter's update is often below the step of a 16-bit weight, so a merge stays in f32.
fn lossless_type(files: &ModelFiles) -> Result<WeightType> {
    let weights = files.weights()?;
    let stored = weights.names().next().and_then(|name| weights.dtype(name));
    let is_uniform = weights.names().all(|name| weights.dtype(name) == stored);
    Ok(
        match stored.filter(|_| is_uniform && files.adapter().is_none()) {
            Some(DType::BF16) => WeightType::Bf16,
            Some(DType::F16) => WeightType::F16,
            _ => WeightType::F32,
        },
    )
}

/// Writes a transformers folder, and loads it again.
fn write_folder(
    source: &Source,
    tensors: Vec<(String, Tensor)>,
    weight_type: WeightType,
    folder: &Path,
) -> Result<Loaded> {
    let dtype = match weight_type {
        WeightType::F16 => DType::F16,
        WeightType::Bf16 => DType::BF16,
        _ => DType::F32,
    };
    let companions = Companions {
        base: Some(&source.files),
        stop_tokens: &source.tokenizer.stop_tokens(),
        ..Companions::default()
    };
    save_model(
        folder,
        &source.files.config()?,
        &tensors,
        dtype,
        &companions,
    )?;
    drop(tensors);

    let files = ModelFiles::open(folder.to_str().context("the path is not UTF-8")?, None)?;
    let tokenizer = Tokenizer::load(&files, None, None)?;
    ensure!(
        check::probe(&tokenizer, &files)? == check::probe(&source.tokenizer, &source.files)?,
        "the exported tokenizer or processor gives other inputs than the trained model's, so nothing was written"
    );
    Loaded::open(&files)
}
