//! Decodes ids one at a time.

use anyhow::{Error, Result};
use tokenizers::{Tokenizer, step_decode_stream};

/// The state of a text that is decoded as its ids come.
#[derive(Default)]
pub struct DecodeStream {
    /// The recent ids, the text that they have given, and where the next window of ids starts.
    window: (Vec<u32>, String, usize),
    /// The ids that have given no text yet.
    waiting: Vec<u32>,
}

impl DecodeStream {
    /// The text that this id completes, which is empty in the middle of a character.
    pub fn step(&mut self, tokenizer: &impl AsRef<Tokenizer>, id: u32) -> Result<String> {
        self.waiting.push(id);
        let (ids, given, start) = &mut self.window;
        match step_decode_stream(tokenizer.as_ref(), vec![id], false, ids, given, start) {
            Ok(None) => Ok(String::new()),
            Ok(Some(text)) => {
                self.waiting.clear();
                Ok(text)
            }
            // An invalid byte token changes how the preceding bytes decode, but those were already
            // returned, so the stream restarts.
            Err(_) => self.flush(tokenizer),
        }
    }

    /// Ends the text, and returns what was waiting for the rest of a character.
    pub fn flush(&mut self, tokenizer: &impl AsRef<Tokenizer>) -> Result<String> {
        let waiting = std::mem::take(self).waiting;
        (tokenizer.as_ref().decode(&waiting, false)).map_err(Error::from_boxed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stray_byte_does_not_end_the_stream() {
        let json = r#"{
            "decoder": {"type": "ByteFallback"},
            "model": {"type": "BPE", "merges": [], "vocab": {"<0x41>": 0, "<0xFF>": 1, "b": 2}}
        }"#;
        let tokenizer: Tokenizer = json.parse().unwrap();
        let (tokenizer, mut stream) = (Box::new(tokenizer), DecodeStream::default());
        let pieces = [2, 0, 1, 2, 2].map(|id| stream.step(&tokenizer, id));
        let text: Result<String> = pieces.into_iter().collect();
        assert_eq!(text.unwrap(), "bA\u{fffd}bb");
    }
}
