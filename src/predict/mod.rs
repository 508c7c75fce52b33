//! Answers each row of a data file, for `ft generate --input`.
//!
//! `input` reads the rows twice: once to count them and find their columns, and once to answer them.
//! `trained` finds how the run was prompted, and `task` turns a prompt into requests and their results
//! into cells. `pipeline` keeps the engine busy and puts the answers back in order. `output` keeps each
//! answer in a `journal`, and writes its row through `table`. A job that is run again writes the
//! journal's rows over what the file already has (`overlay`), and then goes on. For a reward model or
//! a classifier, `scoring` makes the inputs and `score_cells` the cells. Both kinds of answer pass
//! through `sink`.

mod cell;
mod columns;
mod fingerprint;
mod input;
mod job;
mod journal;
mod output;
mod overlay;
mod pipeline;
mod score_cells;
mod scoring;
mod sink;
mod table;
mod tally;
mod task;
mod trained;

pub(crate) use input::Input;
pub(crate) use job::FileJob;
pub(crate) use score_cells::score_cells;
pub(crate) use scoring::RowScoring;
pub(crate) use task::{Answer, Task};
pub(crate) use trained::{DATA_KEYS, Prompting};
