//! Limits on the length and the token ids of an example.

use crate::settings::Truncation;

/// The tokens in a packed row when `max_length` is unset, as in TRL.
pub const PACKED_WIDTH: usize = 1024;

/// The model's context length and vocabulary size, which examples must fit.
#[derive(Clone, Copy, Debug)]
pub struct ModelLimits {
    /// The most tokens in a sequence.
    pub context: usize,
    /// The number of rows in the model's embedding.
    pub vocabulary: usize,
}

impl ModelLimits {
    /// The tokens in a packed row or a window when `max_length` is unset.
    pub(crate) fn packed_width(self) -> usize {
        PACKED_WIDTH.min(self.context)
    }
}

/// How a row is truncated: the most tokens to keep, and from which end.
#[derive(Clone, Copy)]
pub struct LengthLimit {
    pub length: usize,
    pub keep: Truncation,
}

/// The error of a prompt that is too long for the model's context.
#[derive(Debug)]
pub struct PromptTooLong {
    length: usize,
    limit: usize,
    unit: &'static str,
}

impl PromptTooLong {
    /// Fails if `length` is over `limit`, both of which count `unit`.
    pub fn check(length: usize, limit: usize, unit: &'static str) -> Result<(), Self> {
        match length <= limit {
            true => Ok(()),
            false => Err(Self {
                length,
                limit,
                unit,
            }),
        }
    }
}

impl std::fmt::Display for PromptTooLong {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Self {
            length,
            limit,
            unit,
        } = self;
        write!(
            f,
            "the prompt has {length} {unit}, and this model's maximum context length allows \
             {limit}; shorten it"
        )
    }
}

impl std::error::Error for PromptTooLong {}
