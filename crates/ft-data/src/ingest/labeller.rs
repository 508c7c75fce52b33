//! Tokenises a record and computes its loss mask, as TRL's `SFTTrainer` does.

use std::ops::Range;
use std::sync::Once;

use anyhow::{Context, Result, bail, ensure};

use crate::chat::{Conversation, LossTargets, MaskedChat, render_with_loss_mask, turn};
use crate::format::Record;
use crate::image::{ImageLayout, PlacedImage, Tiling};
use crate::limits::LengthLimit;
use crate::memory::TaskBudget;
use crate::settings::{DataSettings, Packing, Truncation};
use crate::store::LabelledToken;
use crate::tokenizer::{Encoder, Token, Tokenizer};
use ft_config::BadConfig;

const NO_IMAGE: &str = "PaliGemma reads an image with every prompt, and this row has none; give it \
                        a column `image`, or map yours, as in dataset_columns='{image: photo}'";

/// Turns records into tokens with a loss mask. Each worker thread has its own.
pub struct Labeller<'t> {
    tokenizer: &'t Tokenizer,
    encoder: Encoder<'t>,
    /// An encoder that also tracks byte offsets. It is slower, so only chats whose loss mask is a
    /// set of byte spans use it.
    offset_encoder: Encoder<'t>,
    settings: &'t DataSettings,
    /// The image layout, if the model reads images and its processor loaded.
    layout: Option<&'t ImageLayout<'t>>,
    completion_only: bool,
    assistant_only: bool,
    vocabulary: usize,
    limit: LengthLimit,
    budget: &'t TaskBudget,
    /// A warning about the row that was labelled last.
    pub warning: Option<String>,
}

impl<'t> Labeller<'t> {
    pub fn new(
        tokenizer: &'t Tokenizer,
        layout: Option<&'t ImageLayout<'t>>,
        settings: &'t DataSettings,
        vocabulary: usize,
        limit: LengthLimit,
        budget: &'t TaskBudget,
    ) -> Self {
        Self {
            tokenizer,
            settings,
            layout,
            encoder: Encoder::new(tokenizer, false),
            offset_encoder: Encoder::new(tokenizer, true),
            completion_only: settings.completion_only_loss != Some(false),
            assistant_only: settings.assistant_only_loss,
            vocabulary: vocabulary.min(LabelledToken::ID_LIMIT),
            limit,
            budget,
            warning: None,
        }
    }

    /// The tokens and loss mask of a row that has this many `images`. A very long row is tokenised
    /// only a little past its length limit. Each image has one placeholder until [`Self::place`].
    pub fn label(&mut self, record: Record, images: usize) -> Result<Vec<LabelledToken>> {
        self.warning = None;
        if images > 0 && self.layout.is_none() {
            self.tokenizer.layout().context("the row has an image")?;
        }
        let (ids, loss_mask) = match self.layout {
            Some(layout) if images > 0 || layout.processor.has_prefix() => {
                self.with_images(record, images, layout)?
            }
            _ => self.text(record)?,
        };
        if let Some(layout) = self.layout {
            layout.check_placeholders(&ids, images)?;
        }
        self.pack(ids.iter().copied().zip(loss_mask.iter().copied()))
    }

    /// Like [`Self::label`], for a plain text about `images` that gets no EOS.
    pub fn label_about(&mut self, text: &str, images: usize) -> Result<Vec<LabelledToken>> {
        let layout = self.tokenizer.layout().context("the row has an image")?;
        self.check_settings(&layout).map_err(BadConfig::mark)?;
        let ids = self.encode_clipped(&layout.prompt_text(text, images)?)?;
        layout.check_placeholders(&ids, images)?;
        self.pack(ids.iter().map(|&id| (id, true)))
    }

    /// The tokens of a prompt with the `ids`, none of which has a loss.
    pub fn label_prompt(&self, ids: &[u32], images: usize) -> Result<Vec<LabelledToken>> {
        if let Some(layout) = self.layout {
            ensure!(images > 0 || !layout.processor.has_prefix(), NO_IMAGE);
            layout.check_placeholders(ids, images)?;
        }
        self.pack(ids.iter().map(|&id| (id, false)))
    }

    /// The ids of as much of `text` as the length limit needs, with no special tokens added.
    pub fn encode_clipped(&mut self, text: &str) -> Result<Vec<u32>> {
        let kept = self.clip(text)?;
        Ok(ids(&self.encoder.encode(&text[kept])?))
    }

    /// Replaces each image's placeholder among `tokens` with all the tokens of its tiling.
    pub fn place(
        &self,
        tokens: Vec<LabelledToken>,
        tilings: Vec<Tiling>,
    ) -> Result<(Vec<LabelledToken>, Vec<PlacedImage>)> {
        let Some(layout) = self.layout.filter(|_| !tilings.is_empty()) else {
            return Ok((tokens, Vec::new()));
        };
        let tokens = tokens.iter().map(|token| (token.id(), token.has_loss()));
        let (tokens, placed) = layout.place(tokens, tilings)?;
        Ok((self.pack(tokens.iter().copied())?, placed))
    }

    fn pack(
        &self,
        tokens: impl Iterator<Item = (u32, bool)> + Clone,
    ) -> Result<Vec<LabelledToken>> {
        if let Some((id, _)) = (tokens.clone()).find(|&(id, _)| id as usize >= self.vocabulary) {
            bail!(
                "token id {id} is beyond the model's vocabulary of {}; use the tokenizer that \
                 belongs to the model",
                self.vocabulary
            );
        }
        let labelled = tokens.map(|(id, has_loss)| LabelledToken::new(id, has_loss));
        Ok(labelled.collect())
    }

    fn text(&mut self, record: Record) -> Result<(Vec<u32>, Vec<bool>)> {
        match record {
            Record::Tokens { ids, loss_mask } => Ok((ids, loss_mask)),
            Record::Chat {
                conversation,
                prompt,
            } => self.chat(conversation, prompt),
            Record::Text(text) => self.plain(None, text),
            Record::Completion { prompt, completion } => self.plain(Some(&prompt), completion),
        }
    }

    /// The part of `text` that is worth tokenising, which must fit in memory.
    fn clip(&mut self, text: &str) -> Result<Range<usize>> {
        // Text with images is never clipped, because its placeholders are counted against the row's
        // images.
        let kept = match self.layout.is_some_and(|layout| layout.is_marked(text)) {
            true => 0..text.len(),
            false => self
                .encoder
                .clip(text, self.limit.length, self.limit.keep)?,
        };
        if let Some(bytes) = self.encoder.working_bytes(&text[kept.clone()]) {
            let admitted = self.budget.admit(bytes, "tokenising it", "split the row");
            admitted.map_err(BadConfig::mark)?;
        }
        Ok(kept)
    }

    /// Appends the EOS token to `text`, unless it ends in one already.
    fn with_eos(&self, mut text: String) -> Result<String> {
        let eos = (self.tokenizer.special_token("eos_token")).context(
            "the tokenizer names no EOS token; set eos_token to the one that ends a text",
        )?;
        if !text.ends_with(eos) {
            text.push_str(eos);
        }
        Ok(text)
    }

    fn plain(&mut self, prompt: Option<&str>, completion: String) -> Result<(Vec<u32>, Vec<bool>)> {
        ensure!(
            !self.assistant_only,
            "assistant_only_loss needs chats, and this row is plain text; give `messages`, or use \
             completion_only_loss with `prompt` and `completion`"
        );
        let (start, mut whole) = (prompt.unwrap_or_default(), self.with_eos(completion)?);
        whole.insert_str(0, start);
        let kept = self.clip(&whole)?;
        let kept_prompt = &whole[kept.clone()][..within(&kept, start.len())];
        let [of_prompt, of_whole] = self.encoder.encode_both(kept_prompt, &whole[kept])?;
        let framed = |text, tokens| {
            let (leading, trailing) = self.tokenizer.special_affixes(text);
            [leading, &ids(tokens), trailing].concat()
        };
        let of_prompt = prompt.map_or(Vec::new(), |prompt| framed(prompt, &of_prompt));
        let ids = framed(&whole, &of_whole);
        let loss_mask = self.after_prompt(&of_prompt, &ids)?;
        Ok((ids, loss_mask))
    }

    fn chat(
        &mut self,
        conversation: Conversation,
        prompt: Option<usize>,
    ) -> Result<(Vec<u32>, Vec<bool>)> {
        let targets = LossTargets {
            prompt: prompt.filter(|_| self.completion_only).unwrap_or(0),
            assistant_only: self.assistant_only,
            drop_reasoning: self.settings.drop_unwritten_reasoning,
            drop_tools: self.settings.drop_unwritten_tools,
        };
        let template = self.tokenizer.template(&conversation)?;
        let MaskedChat {
            mut rendered,
            mut spans,
        } = render_with_loss_mask(template, conversation, targets)?;
        if let Some(layout) = self.layout {
            rendered = rendered.with_images(layout, spans.as_deref_mut().unwrap_or(&mut []));
        }
        if !rendered.plain.is_empty() {
            let warning =
                "a message contains a turn marker, BOS or EOS, which is read as plain text";
            self.warning = Some(warning.into());
        }
        let kept = self.clip(&rendered.text)?;
        if kept.len() < rendered.text.len() {
            for span in rendered.plain.iter_mut().chain(spans.iter_mut().flatten()) {
                *span = within(&kept, span.start)..within(&kept, span.end);
            }
            rendered.text = rendered.text[kept].to_owned();
        }
        let encoder = match spans {
            Some(_) => &mut self.offset_encoder,
            None => &mut self.encoder,
        };
        let tokens = encoder.encode_chat(&rendered)?;
        let loss_mask = match spans {
            Some(spans) => overlapping(&tokens, &spans),
            None => vec![true; tokens.len()],
        };
        Ok((ids(&tokens), loss_mask))
    }

    /// The loss mask of `whole`. The completion starts at the first token that differs from those
    /// of the `prompt` alone.
    fn after_prompt(&self, prompt: &[u32], whole: &[u32]) -> Result<Vec<bool>> {
        static WARNED: Once = Once::new();
        let shared = prompt.iter().zip(whole).take_while(|(a, b)| a == b).count();
        if shared < prompt.len() && !WARNED.is_completed() {
            let end = self.tokenizer.decode(&prompt[shared..])?;
            WARNED.call_once(|| {
                log::warn!(
                    "a prompt's end ({end:?}) is tokenised differently once its completion follows, \
                     so training sees another prompt than generation will; end prompts on a token \
                     boundary, with any space at the start of the completion"
                );
            });
        }
        Ok((0..whole.len())
            .map(|at| !self.completion_only || at >= shared)
            .collect())
    }

    /// The tokens and loss mask of a row with `images`. Each image has a single placeholder token
    /// so far.
    fn with_images(
        &mut self,
        record: Record,
        images: usize,
        layout: &ImageLayout,
    ) -> Result<(Vec<u32>, Vec<bool>)> {
        ensure!(images > 0, NO_IMAGE);
        self.check_settings(layout).map_err(BadConfig::mark)?;
        match record {
            Record::Tokens { .. } => {
                bail!("rows of `input_ids` cannot have images; give the text instead")
            }
            Record::Chat { conversation, .. } if layout.processor.has_prefix() => {
                let [prompt, reply] = conversation.into_exchange().context(
                    "PaliGemma learns one answer to one prompt, so a chat must be a user's turn and \
                     the assistant's, with no reasoning, tool calls or flags; split it into rows",
                )?;
                self.encode_separately(&layout.prompt_text(&prompt, images)?, reply)
            }
            Record::Text(caption) if layout.processor.has_prefix() => {
                self.encode_separately(&layout.prompt_text("", images)?, caption)
            }
            Record::Chat {
                conversation,
                prompt,
            } => self.chat(conversation, prompt),
            Record::Completion { prompt, completion }
                if self.tokenizer.prompts_are_chats() && !layout.is_marked(&prompt) =>
            {
                let turns = [turn("user", &prompt), turn("assistant", &completion)];
                let mut conversation = Conversation::new(turns)?;
                conversation.images = images;
                self.chat(conversation, Some(1))
            }
            Record::Completion { prompt, completion } => self.encode_separately(
                &layout.prompt_text(&prompt, images)?,
                layout.expand(&completion),
            ),
            Record::Text(text) => self.plain(None, layout.prompt_text(&text, images)?),
        }
    }

    /// Tokenises a prompt and its completion separately, as transformers' processors do.
    fn encode_separately(
        &mut self,
        prompt: &str,
        completion: String,
    ) -> Result<(Vec<u32>, Vec<bool>)> {
        let mut tokens = self.encode_clipped(prompt)?;
        let learns_prompt = !self.completion_only && !self.assistant_only;
        let mut loss_mask = vec![learns_prompt; tokens.len()];
        let completion = self.with_eos(completion)?;
        tokens.extend(self.encode_clipped(&completion)?);
        loss_mask.resize(tokens.len(), true);
        Ok((tokens, loss_mask))
    }

    fn check_settings(&self, layout: &ImageLayout) -> Result<()> {
        let settings = self.settings;
        let packs = settings.packing || settings.eval_packing == Some(true);
        ensure!(
            !packs || settings.packing_strategy == Packing::BestFit,
            "this packing_strategy would part an image from its text; set packing_strategy=bfd"
        );
        ensure!(
            settings.truncation_mode == Truncation::KeepStart,
            "truncation_mode=keep_end would cut off a row's images; set it to keep_start"
        );
        ensure!(
            self.completion_only || !layout.processor.has_prefix(),
            "completion_only_loss=false cannot train PaliGemma, whose prompt attends both ways and \
             so would see the tokens that it is to predict; leave it unset"
        );
        Ok(())
    }
}

/// Converts the byte offset `at` of a text to an offset within its `kept` part, clamping it to that
/// part.
fn within(kept: &Range<usize>, at: usize) -> usize {
    at.clamp(kept.start, kept.end) - kept.start
}

/// Whether each token has any byte in one of the `spans`, which are in order.
fn overlapping(tokens: &[Token], mut spans: &[Range<usize>]) -> Vec<bool> {
    let overlaps = |token: &Token| {
        while (spans.first()).is_some_and(|span| span.end <= token.start as usize) {
            spans = &spans[1..];
        }
        (spans.first()).is_some_and(|span| span.start < token.end as usize)
    };
    tokens.iter().map(overlaps).collect()
}

fn ids(tokens: &[Token]) -> Vec<u32> {
    tokens.iter().map(|token| token.id).collect()
}
