//! Decodes a stream of bytes into text, and tracks line numbers.

use std::collections::VecDeque;
use std::io::BufRead;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use encoding_rs::{Decoder, DecoderResult, Encoding, UTF_8};

use crate::row::{MAX_ROW_BYTES, Origin};

const BLOCK_BYTES: usize = 64 << 10;

/// The error for a file that was pasted from a chat or a web page along with its code fence.
pub(super) const FENCE: &str = "a Markdown code fence; remove it and the closing one";

/// Reads UTF-8, or UTF-16 with a byte-order mark, and turns every kind of line ending into `\n`.
///
/// A byte that cannot be decoded becomes U+FFFD, so that the rows after it can still be found.
/// After taking text, the caller must check [`Self::take_fault`].
pub(super) struct TextReader {
    input: Box<dyn BufRead + Send>,
    decoder: Decoder,
    /// Decoded text, of which the first `consumed` bytes have been read.
    buffer: String,
    consumed: usize,
    /// Whether nothing follows `buffer`.
    has_ended: bool,
    /// Where the unread text has an undecodable byte, as offsets into `buffer`.
    undecodable: VecDeque<usize>,
    /// The line of the first undecodable byte that was taken since the last [`Self::take_fault`].
    taken_undecodable: Option<u64>,
    after_carriage_return: bool,
    /// Whether the bytes start with a byte-order mark, once any have been read.
    pub has_mark: Option<bool>,
    /// Where the unread text starts.
    pub position: Origin,
}

impl TextReader {
    pub fn new(input: Box<dyn BufRead + Send>, file: Arc<str>) -> Self {
        Self {
            input,
            decoder: UTF_8.new_decoder(),
            buffer: String::new(),
            consumed: 0,
            has_ended: false,
            undecodable: VecDeque::new(),
            taken_undecodable: None,
            after_carriage_return: false,
            has_mark: None,
            position: Origin::new(file, 1),
        }
    }

    /// At least `bytes` of the unread text, or all that is left, without consuming it.
    pub fn peek(&mut self, bytes: usize) -> Result<&str> {
        while self.buffer.len() - self.consumed < bytes && !self.has_ended {
            self.decode_block()?;
        }
        Ok(&self.buffer[self.consumed..])
    }

    /// Consumes and returns `bytes` of the text that [`Self::peek`] showed.
    pub fn take(&mut self, bytes: usize) -> &str {
        let (start, end) = (self.consumed, self.consumed + bytes);
        let line_at = |at: usize| {
            let line_ends = memchr::memchr_iter(b'\n', &self.buffer.as_bytes()[start..at]);
            self.position.line + line_ends.count() as u64
        };
        while let Some(at) = self.undecodable.pop_front_if(|at| *at < end) {
            self.taken_undecodable.get_or_insert_with(|| line_at(at));
        }
        self.position.line = line_at(end);
        self.consumed = end;
        &self.buffer[start..end]
    }

    /// The line and the cause, if the text taken since the last call had an undecodable byte.
    pub fn take_fault(&mut self) -> Option<(u64, String)> {
        let (line, encoding) = (
            self.taken_undecodable.take()?,
            self.decoder.encoding().name(),
        );
        let cause = format!("a byte that is not valid {encoding}; save the file as UTF-8");
        Some((line, cause))
    }

    /// Fails if the text taken so far had an undecodable byte. This is for text outside any row,
    /// which cannot be skipped.
    pub fn check_taken(&mut self) -> Result<()> {
        match self.take_fault() {
            Some((line, cause)) => bail!("{}:{line}: {cause}", self.position.file),
            None => Ok(()),
        }
    }

    /// Appends the next line to `out`, with its `\n` if it has one.
    pub fn read_line(&mut self, out: &mut String) -> Result<Scanned> {
        let (start, line) = (out.len(), self.position.line);
        // Joining files leaves their byte-order marks at the start of lines.
        if self.peek(1)?.starts_with('\u{feff}') {
            self.take('\u{feff}'.len_utf8());
        }
        loop {
            let ahead = self.peek(1)?;
            let newline = memchr::memchr(b'\n', ahead.as_bytes());
            let bytes = newline.map_or(ahead.len(), |at| at + 1);
            out.push_str(self.take(bytes));
            self.check_size(out.len() - start, line, "each row needs a line of its own")?;
            if newline.is_some() || bytes == 0 {
                break;
            }
        }
        Ok(match &out[start..] {
            "" => Scanned::End,
            text if text.trim_start().is_empty() => Scanned::Blank,
            _ => Scanned::row(line, self.take_fault().map(|(_, cause)| cause)),
        })
    }

    /// Refuses a row that started on `line` and has grown past the limit.
    pub fn check_size(&self, bytes: usize, line: u64, hint: &str) -> Result<()> {
        ensure!(
            bytes <= MAX_ROW_BYTES,
            "{}:{line}: the row is larger than the limit of {} MiB; {hint}",
            self.position.file,
            MAX_ROW_BYTES >> 20
        );
        Ok(())
    }

    fn decode_block(&mut self) -> Result<()> {
        if self.consumed > 0 {
            self.buffer.drain(..self.consumed);
            (self.undecodable.iter_mut()).for_each(|at| *at -= self.consumed);
            self.consumed = 0;
        }
        let start = self.buffer.len();
        self.buffer.reserve(BLOCK_BYTES);

        let bytes = self
            .input
            .fill_buf()
            .with_context(|| format!("{}: the file is damaged or cut short", self.position))?;
        let last = bytes.is_empty();
        (self.has_mark).get_or_insert_with(|| Encoding::for_bom(bytes).is_some());
        let (result, read) =
            self.decoder
                .decode_to_string_without_replacement(bytes, &mut self.buffer, last);
        self.input.consume(read);
        self.has_ended = last && result == DecoderResult::InputEmpty;

        let block = &self.buffer[start..];
        let has_carriage_return = memchr::memchr(b'\r', block.as_bytes()).is_some();
        if !block.is_empty() && (has_carriage_return || self.after_carriage_return) {
            let rest = block
                .strip_prefix('\n')
                .filter(|_| self.after_carriage_return)
                .unwrap_or(block);
            self.after_carriage_return = block.ends_with('\r');
            let unified = rest.replace("\r\n", "\n").replace('\r', "\n");
            self.buffer.replace_range(start.., &unified);
        }
        if let DecoderResult::Malformed(..) = result {
            self.undecodable.push_back(self.buffer.len());
            self.buffer.push(char::REPLACEMENT_CHARACTER);
            self.after_carriage_return = false;
        }
        Ok(())
    }
}

/// What a scanner found next in a text file.
pub(super) enum Scanned {
    Row(RowStart),
    Blank,
    End,
}

/// What is known of a row before it is parsed.
pub(super) struct RowStart {
    pub line: u64,
    pub spreadsheet_row: Option<u64>,
    /// Why the row cannot be parsed, if scanning already showed that. The rows after it can still
    /// be read.
    pub fault: Option<String>,
}

impl Scanned {
    pub fn row(line: u64, fault: Option<String>) -> Self {
        Self::Row(RowStart {
            line,
            spreadsheet_row: None,
            fault,
        })
    }
}
