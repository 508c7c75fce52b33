//! Verifies an export by comparing its logits with the trained model's on a fixed prompt.

use std::fmt;

use anyhow::{Result, ensure};
use candle_core::Tensor;
use image::{Rgb, RgbImage};
use rayon::prelude::*;

use super::{ExportDtype, ExportSource, merge::CpuModel};
use ft_data::{Message, Prompt, Tokenizer};
use ft_hub::ModelFiles;
use ft_models::DecoderConfig;

const TEXT: &str = "A ferry leaves the harbour at 7:45 on 12 March 2031 and takes 95 minutes. When \
    does it arrive, and why might the crossing be slower in winter?\n\ndef arrival(start, minutes):\n    \
    return start + minutes\n\nAnswer briefly, s'il vous plaît.";
const QUESTION: &str = "Which colours does this pattern have, and how often does it repeat?";
const MAX_TOKENS: usize = 128;
/// The relative distance that a different order of f32 sums can cause by itself.
const NOISE: f64 = 2e-5;
/// An export that keeps less than this share of training's change is nearer to the base model than
/// to the trained one.
const MIN_KEPT: f64 = 0.5;
/// A rounding error up to this share of training's change is negligible.
const NEGLIGIBLE_ERROR: f64 = 0.1;

/// The logits of a prompt, with a row for each position.
type Logits = Vec<Vec<f32>>;

/// How an export's logits compare with the trained model's.
///
/// Distances are root mean squares, as shares of the trained logits' spread around their mean.
#[derive(Clone, Copy, Debug)]
pub struct Agreement {
    /// The number of positions compared.
    pub tokens: usize,
    /// The export's distance from the trained model.
    pub error: f64,
    /// The distance of the base from the trained model, if the base is known and differs.
    pub update: Option<f64>,
    /// The share of training's change that the export keeps: 0 at the base, 1 at the trained model.
    pub kept: Option<f64>,
}

impl Agreement {
    /// Whether the error is within the dtype's tolerance, and negligible beside what training
    /// changed.
    pub(super) fn is_faithful(&self, export_dtype: ExportDtype) -> bool {
        self.error <= tolerance(export_dtype)
            && (self.update)
                .is_none_or(|update| self.error <= (NEGLIGIBLE_ERROR * update).max(NOISE))
    }

    /// The statement about an accepted export that the CLI and the model card print.
    pub fn verdict(export_dtype: ExportDtype) -> String {
        let limit = 100.0 * tolerance(export_dtype);
        format!("matches the trained model, within the {limit}% allowed for {export_dtype}")
    }

    /// Fails if the export is not the trained model, or cannot be told from the base.
    pub(super) fn accept(&self, export_dtype: ExportDtype) -> Result<()> {
        let remedy = match export_dtype {
            ExportDtype::F32 => "This is a fault in ft: please report it",
            _ => "Use a wider --dtype, or leave it out",
        };
        ensure!(
            self.error <= tolerance(export_dtype),
            "in {export_dtype} the export is not the trained model, so nothing was written: {self}, \
             but the limit is {}%. {remedy}",
            100.0 * tolerance(export_dtype)
        );
        ensure!(
            self.kept.is_none_or(|kept| kept > MIN_KEPT),
            "{export_dtype} rounds the training away, and the export is nearer to the base than to \
             the trained model, so nothing was written: {self}. {remedy}"
        );
        if !self.is_faithful(export_dtype) {
            log::warn!(
                "rounding to {export_dtype} moves the logits by over a tenth of what training did; \
                 without --dtype it would not"
            );
        }
        Ok(())
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(
            formatter,
            "on {} tokens, its logits differ from the trained model's by {:.4}%",
            self.tokens,
            100.0 * self.error
        )?;
        if let (Some(update), Some(kept)) = (self.update, self.kept) {
            write!(
                formatter,
                "; the base's differ by {:.4}%, and it keeps {:.1}% of that change",
                100.0 * update,
                100.0 * kept
            )?;
        }
        Ok(())
    }
}

/// The largest distance between logits that rounding the weights to a dtype can explain.
fn tolerance(export_dtype: ExportDtype) -> f64 {
    match export_dtype {
        ExportDtype::F32 => 0.001,
        ExportDtype::F16 => 0.02,
        ExportDtype::Bf16 => 0.08,
        ExportDtype::Q8_0 => 0.15,
        ExportDtype::Q4KM => 0.5,
    }
}

/// The inputs on which an export is meant to compute what the trained model does.
#[derive(Clone, Copy)]
pub(super) struct CheckedInputs {
    pub with_image: bool,
    pub max_tokens: usize,
}

impl CheckedInputs {
    pub const ALL: Self = Self {
        with_image: true,
        max_tokens: usize::MAX,
    };
}

/// The prompt on which logits are compared: a chat if the model has a chat template, and with an
/// image if it has a vision tower.
fn test_prompt(tokenizer: &Tokenizer, files: &ModelFiles, inputs: CheckedInputs) -> Result<Prompt> {
    let config = DecoderConfig::from_json(&files.config()?)?;
    if !inputs.with_image || config.vision.is_none() || tokenizer.processor()?.is_none() {
        let chat = tokenizer.chat_prompt(&[Message::new("user", TEXT)]);
        let mut ids = chat.or_else(|_| tokenizer.text_prompt(TEXT))?;
        ids.truncate(MAX_TOKENS.min(config.context).min(inputs.max_tokens));
        return Ok(ids.into());
    }
    let prompt = prompt_about_pattern(tokenizer, 256)?;
    match prompt.input_ids.len() <= config.context {
        true => Ok(prompt),
        false => prompt_about_pattern(tokenizer, 16),
    }
}

/// A question about a generated image that is `width` pixels wide.
fn prompt_about_pattern(tokenizer: &Tokenizer, width: u32) -> Result<Prompt> {
    let file = tempfile::Builder::new().suffix(".png").tempfile()?;
    let pattern = |x, y| Rgb([x, y, x ^ y].map(|level: u32| (level * 256 / width) as u8));
    // The image is not square, so that rows cannot be taken for columns.
    RgbImage::from_fn(width, width * 3 / 4, pattern).save(&file)?;
    let images = vec![file.path().to_owned()];
    let turn = (Message::new("user", QUESTION), images.clone());
    // A model that was tuned on text may have a chat template that writes no images.
    let chat = (tokenizer.prompts_are_chats()).then(|| tokenizer.chat_prompt_about(&[turn]).ok());
    let mut prompt = match chat.flatten() {
        Some(chat) => chat,
        None => tokenizer.text_prompt_about(QUESTION, &images)?,
    };
    keep_last_tile(&mut prompt);
    Ok(prompt)
}

/// Drops all tiles of an image but the last. SmolVLM cuts even a small image into many, each of
/// which runs the same weights.
fn keep_last_tile(prompt: &mut Prompt) {
    if let [first, .., last] = &mut prompt.images[..] {
        let start = first.tokens.start;
        prompt.input_ids.drain(start..last.tokens.start);
        last.tokens = start..start + last.tokens.len();
        prompt.images.drain(..prompt.images.len() - 1);
    }
}

/// The logits of the prompt's last tokens, a row for each.
fn last_rows(logits: Tensor) -> Result<Logits> {
    let first = logits.dim(0)?.saturating_sub(MAX_TOKENS);
    let row = |row| Ok(logits.get(row)?.to_vec1()?);
    (first..logits.dim(0)?).into_par_iter().map(row).collect()
}

/// The trained model's logits, with its adapter not merged. One model is in memory at a time.
pub(super) struct TrainedLogits<'a> {
    source: &'a ExportSource,
    prompt: Prompt,
    trained: Logits,
    base: Option<Logits>,
    /// The sum of the squares of the trained logits, centred at each position. Distances are
    /// relative to it.
    spread: f64,
}

impl<'a> TrainedLogits<'a> {
    pub fn measure(
        source: &'a ExportSource,
        model: CpuModel,
        inputs: CheckedInputs,
    ) -> Result<Self> {
        let prompt = test_prompt(&source.tokenizer, &source.files, inputs)?;
        let (trained, base) = model.logits_and_base(&prompt)?;
        let (trained, base) = (last_rows(trained)?, base.map(last_rows).transpose()?);
        let spread = covariance(source, &trained, None, None);
        ensure!(
            spread.is_finite(),
            "the model's own logits are not finite, so its weights are damaged"
        );
        Ok(Self {
            source,
            prompt,
            trained,
            base,
            spread: spread.max(f64::MIN_POSITIVE),
        })
    }

    pub fn compare_folder(&mut self, export: &ModelFiles) -> Result<Agreement> {
        ensure!(
            test_prompt(
                &Tokenizer::load(export, None, None)?,
                export,
                CheckedInputs::ALL
            )? == self.prompt,
            "the exported tokenizer or processor gives other inputs than the trained model's, so nothing was written"
        );
        // Identical configs and weights give identical logits, so the export need not be run.
        if CpuModel::are_identical(export, &self.source.files)? {
            return Ok(self.agreement(&self.trained));
        }
        self.compare(CpuModel::open(export)?)
    }

    pub fn compare(&mut self, export: CpuModel) -> Result<Agreement> {
        let export = last_rows(export.logits(&self.prompt)?)?;
        let mut agreement = self.agreement(&export);

        // The base might have to be downloaded, so it is skipped for an exact export of a full
        // model.
        let has_adapter = self.source.files.adapter().is_some();
        if self.base.is_none() && (has_adapter || agreement.error > NOISE) {
            self.base = match self.base_logits() {
                Err(error) if !has_adapter => {
                    log::warn!("the export is not compared with the base: {error:#}");
                    None
                }
                logits => logits?,
            };
        }
        if let Some(base) = &self.base {
            let update = covariance(self.source, &self.trained, Some(base), Some(base));
            let distance = (update / self.spread).sqrt();
            if distance > NOISE {
                let lost = covariance(self.source, &self.trained, Some(&export), Some(base));
                (agreement.update, agreement.kept) = (Some(distance), Some(1.0 - lost / update));
            } else {
                log::warn!("the trained model gives the same logits as its base");
            }
        }
        Ok(agreement)
    }

    /// Compares an export with the trained model alone, leaving unset the fields that need the
    /// base.
    fn agreement(&self, export: &Logits) -> Agreement {
        let error = covariance(self.source, &self.trained, Some(export), Some(export));
        Agreement {
            tokens: self.trained.len(),
            error: (error.abs() / self.spread).sqrt(),
            update: None,
            kept: None,
        }
    }

    fn base_logits(&self) -> Result<Option<Logits>> {
        // The base of a model with a score head is a language model, whose logits are not scores.
        if self.source.card.score_head.is_some() {
            return Ok(None);
        }
        let Some(files) = self.source.base()? else {
            return Ok(None);
        };
        let base = CpuModel::open_resized(
            &files,
            self.trained[0].len(),
            self.source.files.adapter_quantization()?,
        )?;
        last_rows(base.logits(&self.prompt)?).map(Some)
    }
}

/// The dot product of `from - a` and `from - b`, where `None` stands for zero. Both are centred at
/// each position, since adding a constant to a position's logits changes no probability. Scores
/// are not centred, since a reward is a number by itself.
fn covariance(source: &ExportSource, from: &Logits, a: Option<&Logits>, b: Option<&Logits>) -> f64 {
    let centring = f64::from(source.card.score_head.is_none());
    let at_position = |(position, from): (usize, &Vec<f32>)| {
        let [a, b] = [a, b].map(|logits| logits.map(|logits| &logits[position]));
        let [mut sum_a, mut sum_b, mut products] = [0.0; 3];
        for (entry, &from) in from.iter().enumerate() {
            let [a, b] = [a, b].map(|row| f64::from(from - row.map_or(0.0, |row| row[entry])));
            (sum_a, sum_b, products) = (sum_a + a, sum_b + b, products + a * b);
        }
        products - centring * sum_a * sum_b / from.len() as f64
    };
    let positions: Vec<f64> = from.par_iter().enumerate().map(at_position).collect();
    positions.iter().sum()
}
