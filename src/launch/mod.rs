//! Starts the ranks of a job, here or on a cluster.

mod environment;
pub mod exit;

pub use environment::{Place, Role, variable};
