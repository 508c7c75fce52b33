//! Recognises the format of a data set's rows, and reads each row as a [`Record`].
//!
//! `mapping` applies `dataset_columns`. `reader` picks a `row_format` from the first row's columns
//! and reads the rest through `cells`. `image_column` finds the images, and `ignored_columns`
//! refuses rows that would lose something important. `prompt_reader` reads the same formats for
//! generation. `task_format`, `task_reader` and `pairs` do the same for rows with labels, and
//! `rollout_reader` for prompts to sample from.

mod cells;
mod ignored_columns;
mod image_column;
mod mapped_row;
mod mapping;
mod mapping_hints;
mod pairs;
mod prompt_reader;
mod reader;
mod record;
mod rollout_reader;
mod row_format;
mod stray_columns;
mod task_format;
mod task_reader;

pub use mapping::{ColumnMapping, known_mapping};
pub use prompt_reader::{ColumnSources, PromptReader, PromptRules, TextPrompt};
pub use reader::{ALPACA_INSTRUCTION, ALPACA_RESPONSE, IGNORED_LABEL, RowReader};
pub use record::{Attachment, Record};
pub use rollout_reader::{RolloutPrompt, RolloutReader};
pub use stray_columns::{OPTIONAL_COLUMNS, RowSamples};
pub use task_format::usual_columns;
pub use task_reader::{TaskInput, TaskPurpose, TaskReader};
