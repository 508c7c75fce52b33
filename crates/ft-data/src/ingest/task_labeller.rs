//! Tokenises and truncates a labelled row, as TRL's `DPOTrainer`, `KTOTrainer` and `RewardTrainer`
//! do, and as a transformers tokenizer does for a classifier.

use anyhow::{Result, ensure};

use super::labeller::Labeller;
use crate::format::{Record, TaskInput};
use crate::image::{PlacedImage, Tiling};
use crate::limits::LengthLimit;
use crate::settings::Truncation;
use crate::store::LabelledToken;
use crate::task::DataTask;
use crate::tokenizer::Tokenizer;
use crate::truncation::{TruncatedExample, kept_range};

/// An example whose images have one placeholder each.
pub struct Sequence {
    tokens: Vec<LabelledToken>,
    /// How many tokens are cut from it already.
    cut: usize,
}

impl From<Vec<LabelledToken>> for Sequence {
    fn from(tokens: Vec<LabelledToken>) -> Self {
        Self { tokens, cut: 0 }
    }
}

impl Sequence {
    pub fn into_tokens(self) -> Vec<LabelledToken> {
        self.tokens
    }
}

/// How the rows of one split become examples.
#[derive(Clone, Copy)]
pub struct TaskLabeller<'t> {
    pub task: DataTask,
    pub tokenizer: &'t Tokenizer,
    pub limit: LengthLimit,
    /// The id that pooling passes over.
    pub pad_id: Option<u32>,
}

impl TaskLabeller<'_> {
    /// The limit past which a row need not be tokenised. KTO may use `max_length` tokens of a
    /// completion, however long its own prompt is.
    pub fn reading_limit(self) -> LengthLimit {
        let factor = if self.task == DataTask::Unpaired {
            2
        } else {
            1
        };
        LengthLimit {
            length: self.limit.length.saturating_mul(factor),
            ..self.limit
        }
    }

    pub fn tokenise(
        self,
        labeller: &mut Labeller,
        input: TaskInput,
        images: usize,
    ) -> Result<Vec<Sequence>> {
        let records = match input {
            TaskInput::Texts(texts) if images > 0 => {
                return Ok(vec![
                    labeller.label_about(&texts.join("\n"), images)?.into(),
                ]);
            }
            TaskInput::Texts(texts) => return Ok(vec![self.texts(labeller, &texts)?]),
            TaskInput::Records(records) => records,
        };
        let label = |record| {
            let record = match record {
                // A score head reads a chat as its template writes it, with no reply restored.
                Record::Chat { conversation, .. } if self.task.pools() => Record::Chat {
                    prompt: Some(conversation.messages.len()),
                    conversation,
                },
                plain @ Record::Completion { .. } if self.task.pools() && images == 0 => {
                    Record::Text(plain.text())
                }
                other => other,
            };
            labeller.label(record, images).map(Sequence::from)
        };
        records.into_iter().map(label).collect()
    }

    /// One or two texts with the tokenizer's special tokens, which truncation keeps. Of two texts,
    /// the longer is cut first.
    fn texts(self, labeller: &mut Labeller, texts: &[String]) -> Result<Sequence> {
        let affixes = match texts {
            [text] => <[_; 2]>::from(self.tokenizer.special_affixes(text))
                .map(Vec::from)
                .into(),
            _ => self.tokenizer.pair_affixes().to_vec(),
        };
        let room = (self.limit.length).saturating_sub(affixes.iter().map(Vec::len).sum());
        let parts = texts.iter().map(|text| labeller.encode_clipped(text));
        let parts = parts.collect::<Result<Vec<_>>>()?;
        let lengths = match &parts[..] {
            [first, second] => longest_first([first.len(), second.len()], room),
            _ => [room; 2],
        };
        let (mut ids, mut cut) = (affixes[0].clone(), 0);
        for ((part, length), after) in parts.iter().zip(lengths).zip(&affixes[1..]) {
            let kept = kept_range(
                part.len(),
                &[],
                LengthLimit {
                    length,
                    ..self.limit
                },
            );
            cut += part.len() - kept.len();
            ids.extend(part[kept].iter().chain(after));
        }
        let loss_mask = vec![true; ids.len()];
        let tokens = labeller.label(Record::Tokens { ids, loss_mask }, 0)?;
        Ok(Sequence { tokens, cut })
    }

    /// Places the row's images and truncates its examples. A dropped example has no tokens.
    pub fn truncate(
        self,
        labeller: &Labeller,
        sequences: Vec<Sequence>,
        tilings: &[Tiling],
    ) -> Result<Vec<TruncatedExample>> {
        let mut examples = Vec::new();
        for Sequence { tokens, cut } in sequences {
            let (tokens, placed) = labeller.place(tokens, tilings.to_vec())?;
            ensure!(
                !tokens.is_empty(),
                "the row has no tokens; fill it in or remove it"
            );
            examples.push(TruncatedExample {
                full_len: tokens.len() + cut,
                kept: tokens.len(),
                tokens,
                placed,
            });
        }
        if let (DataTask::Preference, [chosen, rejected]) = (self.task, &mut examples[..]) {
            align_prompts([&mut chosen.tokens, &mut rejected.tokens]);
        }
        for example in &mut examples {
            self.truncate_one(example)?;
        }
        // KTO's two answers become rows of their own, and are dropped separately.
        if self.task != DataTask::Unpaired && examples.iter().any(|it| it.kept == 0) {
            examples.iter_mut().for_each(TruncatedExample::drop_tokens);
        }
        Ok(examples)
    }

    fn truncate_one(self, example: &mut TruncatedExample) -> Result<()> {
        let (tokens, length) = (&mut example.tokens, self.limit.length);
        let prompt = prompt_length(tokens);
        let in_prompt = |image: &PlacedImage| image.tokens.end <= prompt;
        ensure!(
            self.task.pools() || example.placed.iter().all(in_prompt),
            "an answer has an image, which only the prompt can have"
        );
        let kept = kept_range(tokens.len(), &example.placed, self.limit);
        let stored = match self.task {
            DataTask::Unpaired => prompt.saturating_add(length),
            _ => kept.end,
        };
        tokens.truncate(stored);
        tokens.drain(..kept.start);
        example.kept = kept.len();
        if self.task.pools() {
            let pooled = tokens.iter().rposition(|it| Some(it.id()) != self.pad_id);
            for (at, token) in tokens.iter_mut().enumerate() {
                *token = LabelledToken::new(token.id(), at == pooled.unwrap_or(0));
            }
        }
        let is_usable = match self.task {
            DataTask::Ranking => example.full_len <= length,
            DataTask::Classification => true,
            _ => tokens[..example.kept]
                .iter()
                .skip(1)
                .any(|it| it.has_loss()),
        };
        if !is_usable {
            example.drop_tokens();
        }
        Ok(())
    }

    /// Refuses a pair whose two examples the model cannot tell apart. `are_same` says whether they
    /// were the same before truncation.
    pub fn check_differ(self, pair: &[TruncatedExample], are_same: bool) -> Result<()> {
        let [chosen, rejected] = pair else {
            return Ok(());
        };
        let [chosen, rejected] = [chosen, rejected].map(|example| {
            let kept = &example.tokens[..example.kept];
            let read = kept
                .iter()
                .rposition(|it| it.has_loss())
                .map_or(0, |last| last + 1);
            &kept[..read]
        });
        let differ = chosen.is_empty() || !same_ids(chosen, rejected);
        let is_cut = pair.iter().any(|example| example.kept < example.full_len);
        ensure!(
            differ || is_cut && !are_same,
            "the chosen and the rejected answer are identical, so the pair prefers neither"
        );
        let (length, end) = match self.limit.keep {
            Truncation::KeepStart => (self.limit.length, "after the first"),
            Truncation::KeepEnd => (self.limit.length, "before the last"),
        };
        ensure!(
            differ,
            "the chosen and the rejected answer differ only {end} {length} tokens, so truncation \
             makes them identical; raise max_length"
        );
        Ok(())
    }
}

/// Whether `sequences` are a pair with the same token ids.
pub fn are_identical(sequences: &[Sequence]) -> bool {
    matches!(sequences, [first, second] if same_ids(&first.tokens, &second.tokens))
}

fn same_ids(first: &[LabelledToken], second: &[LabelledToken]) -> bool {
    first.len() == second.len() && shared_prefix(first, second) == first.len()
}

pub fn shared_prefix(first: &[LabelledToken], second: &[LabelledToken]) -> usize {
    let pairs = first.iter().zip(second);
    pairs.take_while(|(a, b)| a.id() == b.id()).count()
}

pub fn prompt_length(tokens: &[LabelledToken]) -> usize {
    tokens.iter().take_while(|it| !it.has_loss()).count()
}

/// Starts both completions at the same token. One answer may merge with the prompt's last token
/// where the other does not, and both log-probabilities must have the same condition.
fn align_prompts(pair: [&mut Vec<LabelledToken>; 2]) {
    let start = prompt_length(pair[0]).min(prompt_length(pair[1]));
    if shared_prefix(pair[0], pair[1]) < start {
        return;
    }
    for tokens in pair {
        let own = prompt_length(tokens);
        for token in &mut tokens[start..own] {
            *token = LabelledToken::new(token.id(), true);
        }
    }
}

/// The lengths to which the `longest_first` strategy of `tokenizers` cuts two texts. The longer one
/// gets an odd token, or the second if they are equal.
fn longest_first(lengths: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = lengths[0].min(lengths[1]).min(room / 2);
    match lengths[0] > lengths[1] {
        true => [room - shorter, shorter],
        false => [shorter, room - shorter],
    }
}
