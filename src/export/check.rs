//! Whether an export is the trained model, judged by its logits on a fixed text.

use std::fmt;

use anyhow::{Result, ensure};
use candle_core::{D, DType, IndexOp, Tensor};
use image::{Rgb, RgbImage};

use super::{Source, WeightType};
use crate::data::{Message, Prompt, Tokenizer};
use crate::hub::ModelFiles;
use crate::models::DecoderConfig;
use crate::train::Loaded;

const TEXT: &str = "A ferry leaves the harbour at 7:45 on 12 March 2031 and takes 95 minutes. When \
    does it arrive, and why might the crossing be slower in winter?\n\ndef arrival(start, minutes):\n    \
    return start + minutes\n\nAnswer briefly, s'il vous plaît.";
const QUESTION: &str = "Which colours does this pattern have, and how often does it repeat?";
const MOST_TOKENS: usize = 128;
/// Two f32 runs that sum in different orders may be this far apart.
const NOISE: f64 = 2e-5;
/// With less of the update than this, an export is nearer to the base than to the trained model.
const LEAST_KEPT: f64 = 0.5;
/// An error of up to this share of the update leaves the update whole.
const SLIGHT: f64 = 0.1;

/// How an export's logits compare with the trained model's.
///
/// Distances are root mean squares, as shares of the trained logits' spread around their mean.
#[derive(Clone, Copy, Debug)]
pub struct Agreement {
    /// The positions compared.
    pub tokens: usize,
    /// The largest difference in any logit.
    pub largest_difference: f64,
    /// The distance from the trained model.
    pub error: f64,
    /// The distance of the base from the trained model, if the base is known and differs.
    pub update: Option<f64>,
    /// How far along that way the export lies: 0 at the base and 1 at the trained model.
    pub kept: Option<f64>,
}

impl Agreement {
    /// Whether rounding is slight, also beside what training changed.
    pub(super) fn is_faithful(&self, weight_type: WeightType) -> bool {
        self.error <= tolerance(weight_type)
            && (self.update).is_none_or(|update| self.error <= (SLIGHT * update).max(NOISE))
    }

    /// Fails if the export is not the trained model, or cannot be told from the base.
    pub(super) fn accept(&self, weight_type: WeightType) -> Result<()> {
        let remedy = match weight_type {
            WeightType::F32 => "This is a fault in ft: please report it",
            _ => "Use a wider --dtype, or leave it out",
        };
        ensure!(
            self.error <= tolerance(weight_type),
            "in {weight_type} the export is not the trained model, so nothing was written: {self}, \
             but the limit is {}%. {remedy}",
            100.0 * tolerance(weight_type)
        );
        ensure!(
            self.kept.is_none_or(|kept| kept > LEAST_KEPT),
            "{weight_type} rounds the training away, and the export is nearer to the base than to \
             the trained model, so nothing was written: {self}. {remedy}"
        );
        if !self.is_faithful(weight_type) {
            log::warn!(
                "rounding to {weight_type} moves the logits by over a tenth of what training did; \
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
            "on {} tokens, its logits differ from the trained model's by {:.4}% (at most {:.1e})",
            self.tokens,
            100.0 * self.error,
            self.largest_difference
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

/// The largest error that rounding to a type explains.
fn tolerance(weight_type: WeightType) -> f64 {
    match weight_type {
        WeightType::F32 => 0.001,
        WeightType::F16 => 0.02,
        WeightType::Bf16 => 0.08,
        WeightType::Q8_0 => 0.15,
    }
}

/// The text, as a chat if the model has a template that takes one. A model with a vision tower
/// gets a picture too.
pub(super) fn probe(tokenizer: &Tokenizer, files: &ModelFiles) -> Result<Prompt> {
    let config = DecoderConfig::from_json(&files.config()?)?;
    if config.vision.is_none() || tokenizer.processor()?.is_none() {
        let chat = tokenizer.chat_prompt(&[Message::new("user", TEXT)]);
        let mut ids = chat.or_else(|_| tokenizer.text_prompt(TEXT))?;
        ids.truncate(MOST_TOKENS.min(config.context));
        return Ok(ids.into());
    }
    let file = tempfile::Builder::new().suffix(".png").tempfile()?;
    let pattern = |x, y| Rgb([x, y, x ^ y].map(|level: u32| level as u8));
    RgbImage::from_fn(256, 256, pattern).save(&file)?;
    let pictures = vec![file.path().to_owned()];
    match tokenizer.prompts_are_chats() {
        true => tokenizer.chat_prompt_about(&[(Message::new("user", QUESTION), pictures)]),
        false => tokenizer.text_prompt_about(QUESTION, &pictures),
    }
}

/// The logits of the prompt's last tokens, and the model again.
fn logits(model: Loaded, prompt: &Prompt) -> Result<(Tensor, Loaded)> {
    let (logits, model) = model.logits(prompt)?;
    let first = prompt.input_ids.len().saturating_sub(MOST_TOKENS);
    Ok((logits.i(first..)?.force_contiguous()?, model))
}

/// The trained model's logits, with its adapter not merged. One model is in memory at a time.
pub(super) struct Reference<'a> {
    source: &'a Source,
    prompt: Prompt,
    trained: Tensor,
    base: Option<Tensor>,
}

impl<'a> Reference<'a> {
    /// It also gives the model that it loaded.
    pub fn measure(source: &'a Source) -> Result<(Self, Loaded)> {
        let prompt = probe(&source.tokenizer, &source.files)?;
        let (trained, model) = logits(Loaded::open(&source.files)?, &prompt)?;
        ensure!(
            dot(&trained, &trained)?.is_finite(),
            "the model's own logits are not finite, so its weights are damaged"
        );
        let reference = Self {
            source,
            prompt,
            trained,
            base: None,
        };
        Ok((reference, model))
    }

    pub fn compare(&mut self, export: Loaded) -> Result<Agreement> {
        let difference = (logits(export, &self.prompt)?.0 - &self.trained)?;
        let largest = difference.abs()?.max_all()?.to_scalar::<f32>()?;
        let (error, spread) = (centred(&difference)?, centred(&self.trained)?);
        let spread = dot(&spread, &spread)?.max(f64::MIN_POSITIVE);
        let distance = |change| anyhow::Ok((dot(change, change)? / spread).sqrt());
        let mut agreement = Agreement {
            tokens: self.trained.dim(0)?,
            largest_difference: largest.into(),
            error: distance(&error)?,
            update: None,
            kept: None,
        };

        // An exact copy of a whole model needs no base, which might have to be downloaded.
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
            let update = centred(&(&self.trained - base)?)?;
            if distance(&update)? > NOISE {
                agreement.update = Some(distance(&update)?);
                agreement.kept = Some(1.0 + dot(&error, &update)? / dot(&update, &update)?);
            } else {
                log::warn!("the trained model gives the same logits as its base");
            }
        }
        Ok(agreement)
    }

    fn base_logits(&self) -> Result<Option<Tensor>> {
        let Some(files) = self.source.base()? else {
            return Ok(None);
        };
        let logits = logits(Loaded::open(&files)?, &self.prompt)?.0;
        ensure!(
            logits.dims() == self.trained.dims(),
            "{} is another model now",
            files.name()
        );
        Ok(Some(logits))
    }
}

/// Adding one number to all of a position's logits changes no probability.
fn centred(logits: &Tensor) -> Result<Tensor> {
    Ok(logits.broadcast_sub(&logits.mean_keepdim(D::Minus1)?)?)
}

fn dot(a: &Tensor, b: &Tensor) -> Result<f64> {
    let by_position = (a * b)?.sum(D::Minus1)?.to_dtype(DType::F64)?;
    Ok(by_position.sum_all()?.to_scalar()?)
}
