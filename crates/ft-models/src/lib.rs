//! The models that ft trains. A family in `families/` assembles the shared layers of [`nn`] from a
//! `config.json`, and [`Decoder`] emits its forward pass as a graph.

mod classifiers;
pub mod config;
mod decoder;
mod families;
mod family;
mod fields;
pub mod formats;
pub mod nn;
pub mod optim;
mod rope;
pub mod shapes;
mod unused;
pub mod vision;

pub use config::DecoderConfig;
pub use decoder::Decoder;
pub use families::model_types;
pub use family::{Family, TextModel};
pub use rope::{Mrope, QueryScale, Rope, RopeScaling};
pub use unused::UnusedTensors;
