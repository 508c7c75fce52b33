//! `ft report`.

use std::{
    io::{self, IsTerminal, Write},
    path::PathBuf,
};

use anyhow::Result;

use super::{
    output::{print, print_data},
    table::table,
};
use crate::report::{PAGE, write_report};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The folders of the runs, finished or not
    #[arg(required = true, value_name = "RUN")]
    runs: Vec<PathBuf>,

    /// Where to write the page [default: report.html, in the run's folder if there is just one]
    #[arg(long, short, value_name = "FILE")]
    output: Option<PathBuf>,
}

impl Args {
    pub fn run(self) -> Result<()> {
        let path = self.output.unwrap_or_else(|| match &self.runs[..] {
            [only] => only.join(PAGE),
            _ => PAGE.into(),
        });
        let table = table(&write_report(&self.runs, &path)?) + "\n";
        // A script reads the page's path from standard output, so there the table stays out of its way.
        match io::stdout().is_terminal() {
            true => print(table)?,
            false => drop(io::stderr().write_all(table.as_bytes())),
        }
        print_data(format_args!("{}\n", path.display()))
    }
}
