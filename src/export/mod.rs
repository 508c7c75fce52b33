//! Exports a trained model, with any adapter merged, as a transformers folder or a GGUF file. An
//! export is written to a hidden folder, read back and compared with the trained model. Only then
//! is it moved to its destination.

mod check;
mod dtype;
mod gguf;
mod merge;
mod source;
mod staging;
mod var_builder;

use std::ffi::OsString;
use std::panic::resume_unwind;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail};
use candle_core::DType;
use clap::ValueEnum;

pub use check::Agreement;
pub use dtype::ExportDtype;
pub use var_builder::TrainedModel;

use crate::checkpoint::{ModelArtifact, ModelCard, PromptFormat, Sidecars, save_model};
use check::{CheckedInputs, TrainedLogits};
use ft_hub::ModelFiles;
use gguf::GgufWriter;
use merge::CpuModel;
use source::ExportSource;
use staging::ExportStaging;

/// The file format of an export.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum ExportFormat {
    /// A folder for transformers, vLLM and candle-transformers
    Hf,
    /// One file for llama.cpp and what is built on it, and a second for a vision tower
    Gguf,
    /// The GGUF file of the language model alone, which then reads no images
    GgufText,
}

/// A finished export, which has passed the comparison with the trained model.
#[derive(Debug)]
pub struct Exported {
    /// The folder or the GGUF file.
    pub path: PathBuf,
    /// The GGUF file that holds the vision tower and its projector, if there is one.
    pub projector: Option<PathBuf>,
    /// The dtype that the export was written in.
    pub export_dtype: ExportDtype,
    /// How close the export's logits are to the trained model's.
    pub agreement: Agreement,
    /// The weights that an adapter was merged into, if there was a choice of them.
    pub merged_into: Option<String>,
    /// The format in which the exported model expects prompts.
    pub prompt_format: PromptFormat,
    /// Whether the model is a reward model or a classifier.
    pub has_score_head: bool,
}

/// Writes the model or adapter `run`, a folder or a Hub id, as a standalone model at `out`.
///
/// With no `export_dtype`, it takes one that keeps the whole of what training changed. GGUF goes
/// into the file `out`, or with a model card into the folder `out`, if that is one or ends in `/`.
/// A vision tower goes into a second file beside it, whose name begins with `mmproj-`.
///
/// An adapter is merged into `base` if that is given, such as the 16-bit original of a 4-bit base,
/// and otherwise into the weights that training saw.
pub fn export(
    run: &str,
    base: Option<&str>,
    out: &Path,
    format: ExportFormat,
    export_dtype: Option<ExportDtype>,
) -> Result<Exported> {
    if let (ExportFormat::Hf, Some(dtype @ (ExportDtype::Q8_0 | ExportDtype::Q4KM))) =
        (format, export_dtype)
    {
        bail!("{dtype} is a type of GGUF alone; add --format gguf");
    }
    let is_folder = out.is_dir() || out.to_string_lossy().ends_with('/');
    let staging = ExportStaging::new(out)?;
    let source = ExportSource::open(run, base)?;
    let StagedExport {
        folder,
        file,
        has_projector,
        export_dtype,
        agreement,
    } = match format {
        ExportFormat::Hf => write_folder(&source, export_dtype, &staging)?,
        ExportFormat::Gguf | ExportFormat::GgufText => {
            let writer = GgufWriter::new(&source, format == ExportFormat::Gguf);
            let writer = writer.context("cannot export as GGUF")?;
            if writer.has_projector() && !is_folder {
                ExportStaging::check_absent(&projector_beside(out))?;
            }
            write_gguf(&source, &writer, export_dtype, &staging)?
        }
    };
    agreement.accept(export_dtype)?;

    let card = ModelCard {
        export: Some(format!(
            "{}: {agreement}{}",
            Agreement::verdict(export_dtype),
            source
                .merged_into
                .as_ref()
                .map_or(String::new(), |it| format!(
                    ". The adapter is merged into {it}"
                ))
        )),
        ..source.card.clone()
    };
    let projector = file.as_ref().filter(|_| has_projector);
    let projector = projector.map(|file| format!("{PROJECTOR_PREFIX}{file}"));
    let artifact = |file| ModelArtifact::Gguf(file, projector.as_deref());
    card.write(
        &folder,
        file.as_deref().map_or(ModelArtifact::Model, artifact),
    )?;
    let path = match file {
        Some(file) if is_folder => staging.publish_folder().map(|()| out.join(file)),
        Some(file) => {
            let beside = projector.map(|name| (name, projector_beside(out)));
            staging.publish_file(&file, beside).map(|()| out.to_owned())
        }
        None => staging.publish_folder().map(|()| out.to_owned()),
    };
    let path = path.with_context(|| format!("cannot write {}", out.display()))?;
    Ok(Exported {
        projector: has_projector.then(|| projector_beside(&path)),
        path,
        export_dtype,
        agreement,
        merged_into: source.merged_into,
        prompt_format: card.prompt_format,
        has_score_head: card.score_head.is_some(),
    })
}

/// llama.cpp takes a file whose name begins so for an image projector.
const PROJECTOR_PREFIX: &str = "mmproj-";

/// The path of the image projector that belongs to a GGUF file.
fn projector_beside(file: &Path) -> PathBuf {
    let mut name = OsString::from(PROJECTOR_PREFIX);
    name.push(file.file_name().unwrap_or_default());
    file.with_file_name(name)
}

/// An export that has been compared with the trained model, but not yet moved to its destination.
struct StagedExport {
    folder: PathBuf,
    /// The name of the GGUF file in `folder`, for a GGUF export.
    file: Option<String>,
    has_projector: bool,
    export_dtype: ExportDtype,
    agreement: Agreement,
}

fn write_folder(
    source: &ExportSource,
    asked: Option<ExportDtype>,
    staging: &ExportStaging,
) -> Result<StagedExport> {
    let export_dtype = asked.map_or_else(|| lossless_dtype(&source.files), Ok)?;
    let dtype = match export_dtype {
        ExportDtype::F16 => DType::F16,
        ExportDtype::Bf16 => DType::BF16,
        _ => DType::F32,
    };
    let (folder, config) = (staging.empty_folder()?, source.files.config()?);
    let score_head = source.card.score_head.as_ref();
    let pad_token = score_head.and_then(|head| source.tokenizer.token(head.pad_token_id?));
    let sidecars = Sidecars {
        score_head,
        pad_token: pad_token.as_deref(),
        base: Some(&source.files),
        stop_tokens: &source.tokenizer.stop_tokens(),
        prompt_format: Some(source.card.prompt_format),
        ..Sidecars::default()
    };
    let trained = CpuModel::open(&source.files)?;
    let tensors = trained.merged()?;
    log::info!("Writing {} in {export_dtype}", source.title());
    // Compute the trained model's logits while the export is written, to use cores and disk at
    // once.
    let mut expected = thread::scope(|scope| {
        let expected = scope.spawn(|| TrainedLogits::measure(source, trained, CheckedInputs::ALL));
        let saved = save_model(&folder, &config, &tensors, dtype, &sidecars);
        let expected = expected.join().unwrap_or_else(|panic| resume_unwind(panic));
        saved.and(expected)
    })?;
    drop(tensors);

    log::info!("Comparing it with the trained model");
    let files = ModelFiles::open(folder.to_str().context("the path is not UTF-8")?, None)?;
    Ok(StagedExport {
        agreement: expected.compare_folder(&files)?,
        folder,
        file: None,
        has_projector: false,
        export_dtype,
    })
}

/// Writes a GGUF file. If no dtype is asked for, it tries f16, and falls back to f32 if rounding to
/// f16 loses too much of what training changed.
fn write_gguf(
    source: &ExportSource,
    writer: &GgufWriter,
    asked: Option<ExportDtype>,
    staging: &ExportStaging,
) -> Result<StagedExport> {
    for caveat in &writer.caveats {
        log::warn!("{caveat}");
    }
    let trained = CpuModel::open(&source.files)?;
    let image_token = trained.image_token().filter(|_| writer.has_projector());
    let inputs = CheckedInputs {
        with_image: writer.has_projector(),
        max_tokens: writer.context_limit().unwrap_or(usize::MAX),
    };
    let tensors = trained.merged()?;
    let mut expected = TrainedLogits::measure(source, trained, inputs)?;
    let mut write = |tensors, export_dtype| {
        let (folder, name) = (staging.empty_folder()?, source.title());
        let file = format!("{name}-{export_dtype}.gguf");
        log::info!("Writing {name} in {export_dtype}");
        let path = folder.join(&file);
        let projector = projector_beside(&path);
        writer.write(tensors, export_dtype, &path, &projector)?;
        log::info!("Comparing it with the trained model");
        let read = gguf::read(&path, image_token.map(|token| (&*projector, token)))?;
        anyhow::Ok(StagedExport {
            agreement: expected.compare(read)?,
            has_projector: writer.has_projector(),
            folder,
            file: Some(file),
            export_dtype,
        })
    };
    let first = write(tensors, asked.unwrap_or(ExportDtype::F16))?;
    if asked.is_some() || first.agreement.is_faithful(first.export_dtype) {
        return Ok(first);
    }
    log::info!("f16 is too coarse for this model: {}", first.agreement);
    let tensors = CpuModel::open(&source.files)?.merged()?;
    write(tensors, ExportDtype::F32)
}

/// The narrowest dtype that loses nothing: that of the stored weights, or f32 for a merged adapter,
/// whose update is often smaller than a 16-bit weight can resolve.
fn lossless_dtype(files: &ModelFiles) -> Result<ExportDtype> {
    let weights = files.weights()?;
    let stored = weights.names().next().and_then(|name| weights.dtype(name));
    let is_uniform = weights.names().all(|name| weights.dtype(name) == stored);
    Ok(
        match stored.filter(|_| is_uniform && files.adapter().is_none()) {
            Some(DType::BF16) => ExportDtype::Bf16,
            Some(DType::F16) => ExportDtype::F16,
            _ => ExportDtype::F32,
        },
    )
}
