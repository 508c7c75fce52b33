//! Keeps the notes of a run's labelled rows in memory, with each distinct label cell once.

use std::collections::HashMap;

use anyhow::Result;

use crate::disk::DiskList;
use crate::labels::LabelCell;
use crate::row::Origin;
use crate::row_note::{RowLabel, RowNote};
use crate::store::{RowEntry, TokenStore};

/// A row's note, whose label cell is an index, and the index of its first example in the store.
#[derive(Clone, Copy)]
pub struct NotedRow {
    pub note: RowNote<u32>,
    pub entry: u64,
}

impl NotedRow {
    /// The index of a classifier's label cell.
    pub fn cell(&self) -> Option<usize> {
        match self.note.label {
            RowLabel::Cell(cell) => Some(cell as usize),
            _ => None,
        }
    }
}

#[derive(Default)]
pub struct RowNotes {
    pub rows: Vec<NotedRow>,
    cells: HashMap<LabelCell, u32>,
}

impl RowNotes {
    pub fn extend(&mut self, notes: Vec<RowNote>) {
        for note in notes {
            let next = self.cells.len() as u32;
            let note = note.map_cell(|cell| *self.cells.entry(cell).or_insert(next));
            let entry = (self.rows.last()).map_or(0, |last| last.entry + last.note.examples());
            self.rows.push(NotedRow { note, entry });
        }
    }

    /// The rows, and the cells that their indices stand for.
    pub fn finish(self) -> (Vec<NotedRow>, Vec<LabelCell>) {
        let mut cells = Vec::from_iter(self.cells);
        cells.sort_unstable_by_key(|(_, index)| *index);
        (self.rows, cells.into_iter().map(|(cell, _)| cell).collect())
    }
}

/// The stored examples that notes refer to.
#[derive(Clone, Copy)]
pub struct StoredRows<'a> {
    pub store: &'a TokenStore,
    pub entries: &'a DiskList<RowEntry>,
}

impl StoredRows<'_> {
    pub fn examples(self, row: &NotedRow) -> Result<Vec<RowEntry>> {
        self.entries
            .read(row.entry..row.entry + row.note.examples())
    }

    pub fn origin(self, row: &NotedRow) -> Result<Origin> {
        Ok(Origin {
            spreadsheet_row: row.note.spreadsheet_row.map(u64::from),
            ..self.store.origin(self.entries.get(row.entry)?.span)
        })
    }
}
