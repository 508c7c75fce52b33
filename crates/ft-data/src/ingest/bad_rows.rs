//! Collects the rows that cannot be used, to name the first few together or to skip them.

use std::io::{self, ErrorKind};

use anyhow::{Error, Result, anyhow};
use serde::{Deserialize, Serialize};

use crate::counts::AffectedRows;
use crate::row::Origin;
use ft_config::BadConfig;

/// How many bad rows a message names.
const MAX_LISTED: usize = 5;

/// The bad rows of a data set, in file order.
#[derive(Default, Serialize, Deserialize)]
pub struct BadRows {
    count: u64,
    /// The first [`MAX_LISTED`] bad rows, each with its cause.
    first: Vec<(Origin, String)>,
}

impl BadRows {
    /// Records the error of a row, whose outermost context is the row's [`Origin`]. An error that
    /// is not the row's fault is returned instead, because skipping that row would make the data
    /// depend on the network or the machine.
    pub fn add(&mut self, error: Error) -> Result<()> {
        let origin = error.downcast_ref::<Origin>();
        let Some(origin) = origin.filter(|_| !error.chain().any(is_external)) else {
            return Err(error);
        };
        self.count += 1;
        if self.first.len() < MAX_LISTED {
            let causes = Vec::from_iter(error.chain().skip(1).map(ToString::to_string));
            self.first.push((origin.clone(), causes.join(": ")));
        }
        Ok(())
    }

    pub fn extend(&mut self, later: Self) {
        self.count += later.count;
        self.first.extend(later.first);
        self.first.truncate(MAX_LISTED);
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    /// Whether as many bad rows are recorded as an error message lists.
    pub fn is_full(&self) -> bool {
        self.first.len() == MAX_LISTED
    }

    /// The error that stops the run. `good` counts the usable rows, and `is_complete` says whether
    /// the data was read to its end.
    pub fn refuse(&self, good: u64, is_complete: bool) -> Error {
        let remedy = "Correct such rows, or set skip_bad_rows=true to leave them out";
        let at_least = if is_complete { "" } else { "at least " };
        let count = self.count;
        BadConfig::mark(match &self.first[..] {
            // If every row fails in the same way, the settings are the likelier cause, so the
            // message does not suggest skipping rows.
            [(origin, cause), rest @ ..] if good == 0 && rest.iter().all(|it| it.1 == *cause) => {
                anyhow!("{origin}: {cause}")
            }
            [(origin, cause)] => anyhow!("{origin}: {cause}\n{remedy}"),
            _ if good == 0 => anyhow!("{at_least}{count} rows cannot be used:{}", self.list()),
            _ => anyhow!(
                "{at_least}{count} rows cannot be used:{}\n{remedy}",
                self.list()
            ),
        })
    }

    /// Adds the bad rows found so far to an `error` that stopped the reading.
    pub fn before(&self, error: Error) -> Error {
        match self.count {
            0 => error,
            _ => error.context(format!(
                "these rows cannot be used:{}\nThen reading stopped",
                self.list()
            )),
        }
    }

    /// Logs that the bad rows are skipped in the data set `name`, which has `good` usable rows.
    pub fn skip(self, name: &str, good: u64) -> AffectedRows {
        let rows = self.count;
        if rows > 0 {
            let (all, list) = (rows + good, self.list());
            log::warn!("{name}: {rows} of {all} rows are skipped (skip_bad_rows):{list}");
        }
        let first = self.first.into_iter().next().map(|(origin, _)| origin);
        AffectedRows { rows, first }
    }

    fn list(&self) -> String {
        let named = self.first.iter();
        let lines = named.map(|(origin, cause)| format!("\n  {origin}: {cause}"));
        let more = self.count - self.first.len() as u64;
        String::from_iter(lines.chain((more > 0).then(|| format!("\n  and {more} more"))))
    }
}

/// Whether an error comes from the Hub, the machine or the settings, and not from a row.
fn is_external(cause: &(dyn std::error::Error + 'static)) -> bool {
    use ErrorKind::{InvalidFilename, NotADirectory, NotFound, PermissionDenied};
    let is_disk = cause.downcast_ref::<io::Error>().is_some_and(|error| {
        let about_path = [NotFound, NotADirectory, InvalidFilename, PermissionDenied];
        error.raw_os_error().is_some() && !about_path.contains(&error.kind())
    });
    is_disk || cause.is::<ft_hub::HubError>() || cause.is::<BadConfig>()
}
