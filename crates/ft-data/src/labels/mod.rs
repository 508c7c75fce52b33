//! Turns the cells of a label column into a classifier's label map and its examples' labels.
//!
//! `cell` reads one cell, and `number` the ways in which numbers are written. `problem` infers the
//! problem type from all the cells, or names what is ambiguous. `scheme` builds the label map, and
//! gives each cell its label.

mod cell;
pub mod number;
mod problem;
mod scheme;

pub use cell::{LabelCell, SeenLabel};
pub use scheme::{KnownLabels, LabelScheme};
