//! `ft doctor`.

use anyhow::{Result, ensure};
use console::style;

use super::print;
use crate::train::{Finding, doctor};

pub(super) fn run() -> Result<()> {
    let mut faults = 0;
    for Finding { subject, result } in doctor()? {
        faults += usize::from(result.is_err());
        let text =
            result.unwrap_or_else(|error| format!("{} {error:#}", style("FAILED").red().bold()));
        print(format_args!("{:24}{text}\n", style(subject).bold()))?;
    }
    ensure!(
        faults == 0,
        "{faults} tuned kernels are wrong on this machine: train with backend=reference, and report this output"
    );
    Ok(())
}
