//! Gives a classifier's rows their labels, and finds the faults that only all the rows together show.

use anyhow::{Context, Result, bail};

use super::notes::{NotedRow, StoredRows};
use crate::counts::AffectedRows;
use crate::dataset::ClassLabels;
use crate::ingest::BadRows;
use crate::labels::{KnownLabels, LabelCell, LabelScheme, SeenLabel};
use crate::task::{Label, ProblemType};

/// A run's labels, with the classes that each distinct cell names.
pub struct Classes {
    pub labels: ClassLabels,
    /// `None` for a cell that has no valid label.
    of_cell: Vec<Option<Vec<usize>>>,
}

impl Classes {
    /// Builds the label map from the training `rows`.
    pub fn new(
        rows: &[NotedRow],
        cells: Vec<LabelCell>,
        known: KnownLabels,
        stored: StoredRows,
    ) -> Result<Self> {
        let (mut seen, mut places) = (Vec::<SeenLabel>::new(), vec![usize::MAX; cells.len()]);
        for (row, cell) in rows.iter().filter_map(|row| Some((row, row.cell()?))) {
            if places[cell] == usize::MAX {
                places[cell] = seen.len();
                let (cell, origin) = (&cells[cell], stored.origin(row)?);
                seen.push(SeenLabel {
                    cell,
                    rows: 0,
                    origin,
                });
            }
            seen[places[cell]].rows += 1;
        }
        let scheme = LabelScheme::new(&seen, known)?;
        let (count, problem) = (scheme.map.names.len(), scheme.map.problem_type);
        let outputs = if count == 1 { "output" } else { "outputs" };
        let source = match known.fixed_problem()? {
            None => ", as the labels suggest (problem_type)",
            Some(_) => "",
        };
        log::info!("The problem is {problem} with {count} {outputs}{source}");
        let classes = |cell| scheme.label(cell).ok().map(|it| scheme.classes(&it));
        Ok(Self {
            of_cell: cells.iter().map(classes).collect(),
            labels: ClassLabels { scheme, cells },
        })
    }

    pub fn label(&self, row: &NotedRow) -> Result<Label> {
        let cell = row.cell().context("the row has no label")?;
        self.labels.scheme.label(&self.labels.cells[cell])
    }

    /// The classes of a row.
    pub fn of(&self, row: &NotedRow) -> &[usize] {
        let classes = row.cell().and_then(|cell| self.of_cell[cell].as_deref());
        classes.unwrap_or_default()
    }

    /// For each class, the index of the first of `rows` that has it.
    pub fn first_rows(&self, rows: &[NotedRow]) -> Vec<Option<usize>> {
        let mut first = vec![None; self.labels.scheme.map.names.len()];
        for (index, row) in rows.iter().enumerate() {
            for &class in self.of(row) {
                first[class].get_or_insert(index);
            }
        }
        first
    }

    /// Refuses the rows whose labels are not valid or, if `skips`, removes and counts them. `trained`
    /// is the result of [`Self::first_rows`] for the training rows, if a class must be among those.
    pub fn check(
        &self,
        rows: &mut Vec<NotedRow>,
        trained: Option<&[Option<usize>]>,
        skips: bool,
        stored: StoredRows,
    ) -> Result<AffectedRows> {
        let untrained = |row: &NotedRow| {
            let is_untrained = |class: &&usize| trained.is_some_and(|it| it[**class].is_none());
            self.of(row).iter().find(is_untrained).copied()
        };
        let is_bad = |row: &mut NotedRow| {
            row.cell().is_some_and(|cell| self.of_cell[cell].is_none()) || untrained(row).is_some()
        };
        let mut bad = BadRows::default();
        for row in rows.extract_if(.., is_bad) {
            let fault = self.label(&row).err().unwrap_or_else(|| {
                anyhow::anyhow!(
                    "the label `{:.60}` is in no training row; correct it, or add training rows that \
                     have it",
                    self.labels.scheme.map.names[untrained(&row).unwrap_or(0)]
                )
            });
            bad.add(fault.context(stored.origin(&row)?))?;
        }
        if bad.count() > 0 && (!skips || rows.is_empty()) {
            return Err(bad.refuse(rows.len() as u64, true));
        }
        Ok(bad.skip("the labels", rows.len() as u64))
    }

    /// Refuses training rows that all have the same label.
    pub fn check_varied(&self, rows: &[NotedRow], stored: StoredRows) -> Result<()> {
        let first = self.label(&rows[0])?;
        let differs = |row: &NotedRow| {
            row.cell() != rows[0].cell() && self.label(row).is_ok_and(|label| label != first)
        };
        if rows.iter().any(differs) {
            return Ok(());
        }
        let map = &self.labels.scheme.map;
        let what = match (&first, map.problem_type) {
            (Label::Class(class), _) => {
                format!("one class only, `{:.60}`", map.names[*class as usize])
            }
            (_, ProblemType::Regression) => "the same value".into(),
            _ => "the same labels".into(),
        };
        bail!(
            "{}: all {} training rows have {what}, so there is nothing to tell apart; add rows with \
             other labels, or if the file is sorted by label, train on more of it",
            stored.origin(&rows[0])?,
            rows.len()
        )
    }
}
