//! Starts the ranks of a job: on this machine, under torchrun or Slurm, or on Kubernetes.

mod consistency;
mod environment;
pub mod exit;
pub mod kubernetes;
mod local;
mod rank;
mod secret;
mod signals;
pub mod slurm;
mod supervisor;
pub mod variable;
mod work;

pub use environment::ClusterEnv;
pub use local::{Nodes, check_mesh, run};
pub use signals::{StopSignal, clean_up_on_signal};
pub use supervisor::{RANK_COMMAND, supervised_rank};
pub use work::{Work, train};
