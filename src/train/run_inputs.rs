//! The parts of a run that never change while it trains.

use crate::{checkpoint::PromptFormat, config::Settings};
use ft_data::{Data, Tokenizer};

pub struct RunInputs {
    /// The settings, with batch sizes for the whole job and not for one device.
    pub settings: Settings,
    pub tokenizer: Tokenizer,
    pub prompt_format: PromptFormat,
    pub data: Data,
}
