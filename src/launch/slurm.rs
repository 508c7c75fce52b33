//! Starts the running command on the nodes of a Slurm allocation.

use std::env;
use std::os::unix::process::CommandExt;
use std::process::Command;

use anyhow::{Context, Result};

use super::variable;
use crate::comm::Secret;

/// Whether this process is inside `sbatch` or `salloc`.
pub fn has_allocation() -> bool {
    env::var_os("SLURM_JOB_ID").is_some()
}

/// Becomes an `srun` of the same command, once on each node. It returns only if that fails.
pub fn spread(nodes: usize) -> Result<()> {
    let mut srun = Command::new("srun");
    srun.args([format!("--nodes={nodes}"), format!("--ntasks={nodes}")]);
    srun.args(["--ntasks-per-node=1", "--cpu-bind=none", "--export=ALL"]);
    if env::var_os(variable::SECRET).is_none() {
        srun.env(variable::SECRET, Secret::random_text());
    }
    srun.arg(env::current_exe()?).args(env::args_os().skip(1));
    Err(srun.exec()).context("SLURM_JOB_ID is set, but srun cannot be started")
}
