//! Fits a training step in memory, and forecasts what it costs.
//!
//! Training and `ft plan` search for the same [`Plan`]. `ft plan` adds a [`Forecast`] of its FLOPs,
//! collective traffic and time.

mod aot;
mod cost;
mod forecast;
mod hardware;
mod lengths;
mod planner;
mod remedies;
mod sampling;
mod search;
mod target;
mod workload;

pub use forecast::Forecast;
pub use hardware::Chip;
pub use lengths::{Lengths, longest};
pub use search::Plan;
pub use target::Request;
