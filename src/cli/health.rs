//! Prints the findings of `ft doctor`, for this machine or from a job's leader.

use anyhow::Result;
use console::Style;

use super::output::{print, print_labelled, print_styled};
use crate::{
    Settings,
    doctor::{Finding, diagnose, measure_links},
    launch::{
        exit::{FAILED, Reported},
        kubernetes::mark_result,
    },
};
use ft_runtime::comm::World;

/// Prints each finding as soon as it is known, and returns how many are faults.
pub(super) fn show(findings: impl IntoIterator<Item = Finding>) -> Result<usize> {
    let mut faults = 0;
    for Finding { subject, result } in findings {
        faults += usize::from(result.is_err());
        print_labelled(&subject, 24, "")?;
        if result.is_err() {
            print_styled(Style::new().red().bold(), "FAILED ")?;
        }
        print(result.unwrap_or_else(|error| format!("{error:#}")) + "\n")?;
    }
    Ok(faults)
}

/// Measures the links as one rank of a job. If there is a fault, every rank fails.
pub(super) fn check_links(settings: &Settings, world: &World) -> Result<()> {
    let findings = diagnose(&measure_links(settings, world)?);
    let is_sound = findings.iter().all(|finding| finding.result.is_ok());
    if world.is_leader() {
        mark_result();
        show(findings)?;
    }
    // A rank that failed now would end the leader before it has printed.
    world.barrier()?;
    is_sound.then_some(()).ok_or(Reported(FAILED).into())
}
