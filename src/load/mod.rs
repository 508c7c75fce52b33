//! Loads a model: its config, which of its parameters train, and their values.

mod debug;
mod dry_run;
mod errors;
mod hashes;
mod head;
mod loader;
mod memory;
mod method;
mod model;
mod open;
mod quantization;
mod ranks;
pub mod scratch;
mod teachers;
mod token_table;
mod untrained;
mod vocabulary;
mod weights;

pub use dry_run::check_config_at_hand;
pub use errors::classify_error;
pub use head::tokenizer;
pub use loader::Loader;
pub use memory::{Memory, MemoryBudget};
pub use method::Precision;
pub use model::{Model, Purpose, Teacher};
pub use open::{open_config, open_model, open_model_on};
pub use ranks::DataRanks;
pub use teachers::{TeacherFiles, teacher_id_of};
pub use vocabulary::{model_config, model_limits};
pub use weights::StoredModel;
