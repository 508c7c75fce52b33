//! Turns an answer's tokens into text as they come, and ends it at a stop string.

use anyhow::Result;

use super::request::{Completion, FinishReason};
use ft_data::{DecodeStream, Tokenizer};

pub struct Detokenizer {
    stream: DecodeStream,
    stop: Vec<String>,
    /// The end of the text, which is held back because a stop string starts with it.
    held: String,
}

impl Detokenizer {
    pub fn new(stop: Vec<String>) -> Self {
        Self {
            stream: DecodeStream::default(),
            stop,
            held: String::new(),
        }
    }

    /// Gives an answer's next part its text, and finishes it if a stop string is complete.
    pub fn fill(&mut self, tokenizer: &Tokenizer, part: &mut Completion) -> Result<()> {
        for new in &part.tokens {
            self.held += &self.stream.step(tokenizer, new.token)?;
        }
        if part.finish.is_some() {
            self.held += &self.stream.flush(tokenizer)?;
        }
        let held = &self.held;
        let may_stop = |&at: &usize| self.stop.iter().any(|it| it.starts_with(&held[at..]));
        let end = match self.stop.iter().filter_map(|it| held.find(it)).min() {
            Some(stop) => {
                part.finish = Some(FinishReason::Stop);
                Some(stop)
            }
            None if part.finish.is_some() => None,
            None => held.char_indices().map(|(at, _)| at).find(may_stop),
        };
        part.text = self.held.drain(..end.unwrap_or(self.held.len())).collect();
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::generate::TokenLogprob;

    /// The pieces that a text gives, a byte at a time, and how it finishes.
    fn pieces(text: &str, stop: &[&str]) -> (Vec<String>, FinishReason) {
        let tokenizer = Tokenizer::byte_level();
        let mut detokenizer = Detokenizer::new(stop.iter().map(|&it| it.into()).collect());
        let (ids, mut pieces) = (tokenizer.encode(text).unwrap(), Vec::new());
        for (index, &token) in ids.iter().enumerate() {
            let mut part = Completion {
                tokens: vec![TokenLogprob {
                    token,
                    logprob: 0.0,
                    entropy: 0.0,
                    top: Vec::new(),
                }],
                finish: (index + 1 == ids.len()).then_some(FinishReason::Length),
                ..Completion::default()
            };
            detokenizer.fill(&tokenizer, &mut part).unwrap();
            pieces.extend(Some(part.text).filter(|text| !text.is_empty()));
            if let Some(finish) = part.finish {
                return (pieces, finish);
            }
        }
        unreachable!("the last part finishes")
    }

    #[test]
    fn no_part_of_a_stop_string_is_given_out() {
        let (found, finish) = pieces("aébééxy", &["éx", "zz"]);
        assert_eq!(found, ["a", "éb", "é"]);
        assert_eq!(finish, FinishReason::Stop);
    }

    #[test]
    fn the_start_of_a_stop_string_is_given_out_at_the_end() {
        let (found, finish) = pieces("ab##", &["###"]);
        assert_eq!(found, ["a", "b", "##"]);
        assert_eq!(finish, FinishReason::Length);
    }
}
