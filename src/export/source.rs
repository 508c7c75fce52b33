//! The trained model that is being exported, and the base model that it came from.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};

use crate::{
    checkpoint::{ModelCard, RunFolder, ScoreConfig, check_base},
    generate::trained_format,
};
use ft_data::Tokenizer;
use ft_hub::{ModelFiles, Weights};

pub(super) struct ExportSource {
    pub files: ModelFiles,
    pub tokenizer: Tokenizer,
    pub card: ModelCard,
    /// The weights that an adapter is merged into, if there is a choice of them.
    pub merged_into: Option<String>,
    path: PathBuf,
}

impl ExportSource {
    pub fn open(run: &str, base: Option<&str>) -> Result<Self> {
        let files = base.map_or_else(
            || ModelFiles::open(run, None),
            |base| ModelFiles::open_on_base(run, base),
        );
        let files = files.map_err(|error| match Path::new(run) {
            folder if folder.join(RunFolder::SETTINGS).exists() => error.context(format!(
                "cannot load the result of the run in {run}; if it has not finished, export one \
                 of its checkpoint folders"
            )),
            _ => error,
        })?;
        let path = Path::new(run).canonicalize().unwrap_or(run.into());
        let merged_into = match base {
            Some(base) => {
                check_same_model(run, &files)?;
                Some(format!(
                    "{base}, in place of the base that training saw, and is compared with the adapter on that"
                ))
            }
            None => {
                check_base(&path, &files)?;
                let quantization = files
                    .adapter_quantization()?
                    .or(files.quantization()?)
                    .filter(|_| files.adapter().is_some());
                quantization.map(|it| {
                    format!("the weights that training saw, which are the base's in {it}")
                })
            }
        };
        let tokenizer = Tokenizer::load(&files, None, None)?;
        let mut score_head = ScoreConfig::of(&files)?;
        if let Some(head) = &mut score_head {
            head.pad_token_id = head.pad_token_id.or(tokenizer.pad_id(None)?);
        }
        let card = ModelCard {
            score_head,
            prompt_format: trained_format(run, &files, &tokenizer)?,
            ..ModelCard::read(&path).unwrap_or_else(|| ModelCard::based_on(&files))
        };
        Ok(Self {
            tokenizer,
            card,
            files,
            merged_into,
            path,
        })
    }

    /// A name for the model that is safe to use in a file name.
    pub fn title(&self) -> String {
        let name = self.path.file_name().unwrap_or_default().to_string_lossy();
        let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
        let name = name.replace(|c| !is_plain(c), "_");
        match name.trim_start_matches(['.', '-']) {
            "" => "model".into(),
            name => name.into(),
        }
    }

    /// The model that training began from: an adapter's base, or what its run's settings name.
    pub fn base(&self) -> Result<Option<ModelFiles>> {
        if self.files.adapter().is_some() {
            return ModelFiles::open(&self.files.name(), self.files.commit()).map(Some);
        }
        // A checkpoint's settings are in its parent folder, which is the run's.
        let folders = self.path.ancestors().take(2);
        let mut files = folders.map(|folder| folder.join(RunFolder::SETTINGS));
        let Some(file) = files.find(|file| self.path.is_dir() && file.exists()) else {
            return Ok(None);
        };
        if let Some(own) = file
            .with_file_name(RunFolder::BASE)
            .to_str()
            .filter(|base| Path::new(base).is_dir())
        {
            return ModelFiles::open(own, None).map(Some);
        }
        let settings = RunFolder::settings_of(file.parent().unwrap_or(&self.path))?;
        let name = settings.model_name_or_path;
        let revision = self.card.commit.clone().or(settings.model_revision);
        ModelFiles::open(&name, revision.as_deref())
            .map(Some)
            .with_context(|| format!("cannot open {name}"))
    }
}

/// Fails unless the base in `files` is the adapter's own but for quantisation, as far as the start
/// of each matrix tells.
fn check_same_model(run: &str, files: &ModelFiles) -> Result<()> {
    /// 4-bit weights differ from their originals by about a tenth, and unrelated ones by over one.
    const LIMIT: f32 = 0.3;
    let (given, own) = match ModelFiles::open(run, None).and_then(|own| own.weights()) {
        Ok(own) => (files.weights()?, own),
        Err(error) => {
            log::warn!("--base is not compared with the adapter's own base: {error:#}");
            return Ok(());
        }
    };
    for name in own.names() {
        let Some(dims @ &[rows, columns]) = own
            .shape(name)
            .filter(|&dims| given.shape(name) == Some(dims))
        else {
            continue;
        };
        let start = |weights: &Weights| {
            (weights.var_builder(DType::F32, &Device::Cpu)).get_with_hints(
                dims,
                name,
                Some(0..rows.min(16) * columns),
            )
        };
        let norm = |x: &Tensor| x.sqr()?.sum_all()?.sqrt()?.to_scalar::<f32>();
        let (own, given) = (start(&own)?, start(&given)?);
        ensure!(
            norm(&(&given - &own)?)? <= LIMIT * norm(&own)?,
            "--base {} is another model than the adapter's base: `{name}` differs by more than quantisation would",
            files.name()
        );
    }
    Ok(())
}
