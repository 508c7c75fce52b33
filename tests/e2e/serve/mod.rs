//! `ft serve`, driven over HTTP as its clients would.

mod answers;
mod api;
mod clients;
mod refusals;
pub mod server;
#[cfg(target_os = "linux")]
mod soak;
mod tools;
