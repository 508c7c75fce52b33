//! Runs a job on Kubernetes, through the user's own `helm` and `kubectl`.
//!
//! A [`Submission`] is a run's settings and files, as values of the chart in `recipes/chart`. That
//! chart writes every manifest but the Secret. A [`Cluster`] installs it, and [`follow_log`]
//! follows the [`ClusterJob`] to its end.

mod chart;
mod cluster;
mod context;
mod files;
mod follow;
mod job;
mod json;
mod model_access;
mod name;
mod python_modules;
mod secret;
mod submission;
mod tool;

pub use cluster::Cluster;
pub use follow::{LogLine, follow_log, mark_result, show_log};
pub use job::ClusterJob;
pub use submission::{JobOptions, Mount, Submission};
