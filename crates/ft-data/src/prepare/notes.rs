//! Keeps a run's labelled rows while its splits are built: their labels in memory, with each distinct
//! cell once, and the rest of their notes in a temporary file.

use std::collections::HashMap;

use anyhow::{Context, Result};
use bytemuck::{Pod, Zeroable};

use crate::disk::{DiskList, DiskWriter};
use crate::labels::LabelCell;
use crate::row::Origin;
use crate::row_note::{RowLabel, RowNote};
use crate::store::{RowEntry, TokenStore};

/// All that memory holds of a row. A classifier's label cell is an index.
#[derive(Clone, Copy)]
pub struct NotedRow {
    /// The index of the row's [`StoredNote`].
    pub index: u32,
    pub label: RowLabel<u32>,
}

const _: () = assert!(size_of::<NotedRow>() == 12);

impl NotedRow {
    /// The index of a classifier's label cell.
    pub fn cell(&self) -> Option<usize> {
        match self.label {
            RowLabel::Cell(cell) => Some(cell as usize),
            _ => None,
        }
    }
}

/// A [`RowNote`] without its label, and the place of its examples in the store.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StoredNote {
    pub entry: u64,
    examples: u64,
    pub prompt_hash: u64,
    pub prompt_lengths: [u32; 2],
    pub stored_lengths: [u32; 2],
    pub shared_prefix: u32,
    /// Rows count from 1, so 0 stands for none.
    spreadsheet_row: u32,
}

/// Collects the notes of the rows as they are read.
pub struct RowNotes {
    rows: Vec<NotedRow>,
    cells: HashMap<LabelCell, u32>,
    stored: DiskWriter<StoredNote>,
    entries: u64,
}

impl RowNotes {
    pub fn new() -> Result<Self> {
        Ok(Self {
            rows: Vec::new(),
            cells: HashMap::new(),
            stored: DiskWriter::new()?,
            entries: 0,
        })
    }

    pub fn extend(&mut self, notes: Vec<RowNote>) -> Result<()> {
        for note in notes {
            let index = u32::try_from(self.rows.len())
                .context("there are over 4 billion labelled rows; use a part of the data")?;
            self.stored.extend(&[StoredNote {
                entry: self.entries,
                examples: note.examples(),
                prompt_hash: note.prompt_hash,
                prompt_lengths: note.prompt_lengths,
                stored_lengths: note.stored_lengths,
                shared_prefix: note.shared_prefix,
                spreadsheet_row: note.spreadsheet_row.unwrap_or(0),
            }])?;
            self.entries += note.examples();
            let next = self.cells.len() as u32;
            let label = (note.label).map_cell(|cell| *self.cells.entry(cell).or_insert(next));
            self.rows.push(NotedRow { index, label });
        }
        Ok(())
    }

    /// The rows, the cells that their indices stand for, and their notes.
    pub fn finish(self) -> Result<(Vec<NotedRow>, Vec<LabelCell>, DiskList<StoredNote>)> {
        let mut cells = Vec::from_iter(self.cells);
        cells.sort_unstable_by_key(|(_, index)| *index);
        let cells = cells.into_iter().map(|(cell, _)| cell).collect();
        Ok((self.rows, cells, self.stored.finish()?))
    }
}

/// The stored notes and examples that rows refer to.
#[derive(Clone, Copy)]
pub struct StoredRows<'a> {
    pub store: &'a TokenStore,
    pub entries: &'a DiskList<RowEntry>,
    pub notes: &'a DiskList<StoredNote>,
}

impl StoredRows<'_> {
    /// A row's note. For one rated answer of a pair, it is the note of that answer alone.
    pub fn note(self, row: &NotedRow) -> Result<StoredNote> {
        let mut note = self.notes.get(row.index.into())?;
        if let (RowLabel::Rating(is_chosen), 2) = (row.label, note.examples) {
            let side = usize::from(!is_chosen);
            (note.entry, note.examples) = (note.entry + side as u64, 1);
            note.prompt_lengths[0] = note.prompt_lengths[side];
            note.stored_lengths[0] = note.stored_lengths[side];
            note.shared_prefix = 0;
        }
        Ok(note)
    }

    pub fn examples(self, note: &StoredNote) -> Result<Vec<RowEntry>> {
        self.entries.read(note.entry..note.entry + note.examples)
    }

    pub fn origin(self, row: &NotedRow) -> Result<Origin> {
        let note = self.note(row)?;
        Ok(Origin {
            spreadsheet_row: (note.spreadsheet_row > 0).then_some(note.spreadsheet_row.into()),
            ..self.store.origin(self.entries.get(note.entry)?.span)
        })
    }
}
