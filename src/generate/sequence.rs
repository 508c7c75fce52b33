//! A request as the scheduler holds it: its tokens so far, and how many of them are cached.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

use super::{
    block_pool::{RowTable, TokenKey},
    params::SamplingParams,
    request::{Completion, FinishReason, Request, RequestId, TokenLogprob, unsplit_spans},
    state_pool::StateRow,
};
use ft_data::{Prompt, Tokenizer};

/// What a model's tokenizer says about the tokens that may be generated.
#[derive(Clone, Debug)]
pub struct TokenRules {
    /// A model's vocabulary may be padded with ids from here on, which must not be sampled.
    pub vocabulary: usize,
    pub stop: Vec<u32>,
    pub suppressed: Vec<u32>,
    /// The stop tokens are suppressed until an answer has this many tokens.
    pub min_new_tokens: usize,
}

impl TokenRules {
    pub fn of(tokenizer: &Tokenizer) -> Self {
        Self {
            vocabulary: tokenizer.vocabulary(),
            stop: tokenizer.stop_tokens(),
            suppressed: tokenizer.suppressed_tokens().to_vec(),
            min_new_tokens: 0,
        }
    }
}

pub struct Sequence {
    pub id: RequestId,
    pub model: usize,
    pub params: SamplingParams,
    pub rules: Arc<TokenRules>,
    /// The prompt, followed by the answer so far.
    pub tokens: Prompt,
    pub prompt_length: usize,
    /// The length at which the sequence ends.
    pub limit: usize,
    /// The index of the next token to be scored or sampled.
    next_output: usize,
    /// For each token that a penalty applies to, the times that it is in the answer.
    pub counts: BTreeMap<u32, u32>,
    /// What the sequence has produced since it was last reported.
    pub unreported: Completion,
    /// Why the sequence cannot go on, if it has failed.
    pub failure: Option<String>,
    /// Whether it has run before, in which case it was preempted.
    pub has_started: bool,

    /// Each token's key in the prefix cache.
    pub keys: Vec<TokenKey>,
    /// What is added to each position, which selects LongRoPE's factors.
    pub position_offset: usize,
    pub table: RowTable,
    /// The recurrent state after the tokens in `table`.
    pub state: Option<StateRow>,
    /// The lengths at which to keep a checkpoint of that state.
    pub checkpoints: Vec<usize>,
}

impl Sequence {
    /// A sequence that ends at `longest` tokens, or sooner if the request says so.
    pub fn new(id: RequestId, request: Request, rules: Arc<TokenRules>, longest: usize) -> Self {
        let (prompt, params) = (request.prompt, request.params);
        let length = prompt.input_ids.len();
        let repeated = (prompt.input_ids.iter()).filter(|_| params.repetition_penalty != 1.0);
        let mut sequence = Self {
            id,
            model: request.model,
            rules,
            prompt_length: length,
            limit: length.saturating_add(params.max_new_tokens).min(longest),
            next_output: length - request.scored,
            counts: repeated.map(|&token| (token, 0)).collect(),
            params,
            tokens: prompt,
            unreported: Completion::default(),
            failure: None,
            has_started: false,
            keys: Vec::new(),
            position_offset: 0,
            table: RowTable::default(),
            state: None,
            checkpoints: Vec::new(),
        };
        sequence.finish_at_limit();
        sequence
    }

    pub fn has_ended(&self) -> bool {
        self.unreported.finish.is_some() || self.failure.is_some()
    }

    pub fn len(&self) -> usize {
        self.tokens.input_ids.len()
    }

    /// The number of leading tokens that are in the cache, or scheduled to be.
    pub fn cached(&self) -> usize {
        self.table.rows().len()
    }

    /// The number of tokens that must go through the model. A sequence's last token predicts nothing.
    pub fn needed(&self) -> usize {
        self.len().min(self.limit - 1)
    }

    /// The most tokens that may come from the cache, which has no logits.
    pub fn reusable(&self) -> usize {
        self.next_output - 1
    }

    /// Computes [`Self::keys`], unless they are those for this offset.
    pub fn key_tokens(&mut self, position_offset: usize) {
        if self.keys.is_empty() || self.position_offset != position_offset {
            self.position_offset = position_offset;
            self.keys = token_keys(&self.tokens, [self.model, position_offset]);
        }
    }

    /// The next tokens to compute, of which there may be `room`, and `image_room` in images. An image
    /// or a bidirectional span is not split, and exceeds those if `may_exceed`.
    pub fn next_chunk(&self, room: usize, image_room: usize, may_exceed: bool) -> Range<usize> {
        let start = self.cached();
        let stops = self.checkpoints.iter().filter(|&&stop| stop > start);
        let end = stops.fold(self.needed().min(start + room), |end, &stop| end.min(stop));
        let images = self.images_in(start..end).scan(0, |total, image| {
            *total += image.len();
            Some((*total, image))
        });
        let excess = images.filter(|(total, _)| *total > image_room);
        // Ending inside an image leaves it for the next pass, unless it is the one that may exceed.
        let end = excess.fold(end, |end, (_, image)| end.min(image.start.max(start) + 1));
        match unsplit_spans(&self.tokens).find(|span| span.start < end && end < span.end) {
            Some(span) if may_exceed && span.start <= start => start..span.end,
            Some(span) => start..span.start.max(start),
            None => start..end,
        }
    }

    /// The tokens of each image that has one among these.
    pub fn images_in(&self, tokens: Range<usize>) -> impl Iterator<Item = &Range<usize>> {
        let images = self.tokens.images.iter().map(|image| &image.tokens);
        images.filter(move |image| image.start < tokens.end && tokens.start < image.end)
    }

    /// The positions in a chunk whose logits are wanted.
    pub fn outputs_in(&self, chunk: &Range<usize>) -> Range<usize> {
        chunk.start.max(self.reusable())..chunk.end
    }

    /// Takes the next scored or sampled token.
    pub fn accept(&mut self, output: TokenLogprob) {
        let token = output.token;
        self.next_output += 1;
        if self.next_output <= self.prompt_length {
            self.unreported.prompt_logprobs.push(output);
        } else if self.rules.stop.contains(&token) && !self.params.ignore_eos {
            self.unreported.finish = Some(FinishReason::Stop);
            self.unreported.stop_token = Some(output);
            return;
        } else {
            self.tokens.input_ids.push(token);
            self.keys.push(token.into());
            let params = &self.params;
            if (params.repetition_penalty, params.presence_penalty) != (1.0, 0.0)
                || params.frequency_penalty != 0.0
            {
                *self.counts.entry(token).or_default() += 1;
            }
            self.unreported.tokens.push(output);
        }
        self.finish_at_limit();
    }

    fn finish_at_limit(&mut self) {
        if self.next_output >= self.limit {
            self.unreported.finish = Some(FinishReason::Length);
        }
    }
}

/// A text token's key is its id. Any other key is a hash of all that the token's keys and values
/// depend on beside its prefix: an image's pixels, the later tokens of a bidirectional span, and
/// for the first token the `salt`. The hash is cryptographic, since a server's clients share the cache.
fn token_keys(prompt: &Prompt, salt: [usize; 2]) -> Vec<TokenKey> {
    let mut keys = Vec::from_iter(prompt.input_ids.iter().map(|&id| TokenKey::from(id)));
    let mut mix = |span: &Range<usize>, numbers: &[usize], pixels: &[f32]| {
        let mut hasher = blake3::Hasher::new();
        (hasher.update(bytemuck::cast_slice(&[span.len(), numbers.len()])))
            .update(bytemuck::cast_slice(numbers))
            .update(bytemuck::cast_slice(pixels))
            .update(bytemuck::cast_slice(&keys[span.clone()]));
        let hash = bytemuck::pod_read_unaligned(&hasher.finalize().as_bytes()[..16]);
        keys[span.clone()].fill(hash);
    };
    for image in &prompt.images {
        mix(&image.tokens, &[image.height, image.width], &image.pixels);
    }
    (prompt.bidirectional.iter()).for_each(|span| mix(span, &[], &[]));
    mix(&(0..1), &salt, &[]);
    keys
}

#[cfg(test)]
mod tests {
    use ft_data::Image;

    use super::*;

    #[test]
    fn a_chunk_has_whole_images_and_no_more_of_them_than_there_is_room_for() {
        let image = |tokens| Image {
            pixels: [].into(),
            height: 0,
            width: 0,
            tokens,
        };
        let chunk = |first, room, image_room, may_exceed| {
            let prompt = Prompt {
                images: vec![image(first..100), image(110..200)],
                ..vec![7; 300].into()
            };
            let rules = TokenRules::of(&Tokenizer::byte_level()).into();
            let request = Request::new(prompt, SamplingParams::default());
            Sequence::new(RequestId(0), request, rules, 1000)
                .next_chunk(room, image_room, may_exceed)
        };
        assert_eq!(chunk(10, 250, 180, true), 0..250);
        assert_eq!(chunk(10, 150, 180, true), 0..110);
        assert_eq!(chunk(10, 250, 179, true), 0..110);
        assert_eq!(chunk(10, 250, 50, true), 0..10);
        assert_eq!(chunk(0, 50, 50, true), 0..100);
        assert_eq!(chunk(0, 50, 50, false), 0..0);
    }
}
