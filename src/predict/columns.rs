//! The first pass over the input, which counts its rows and decides the output's columns.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Result, anyhow, ensure};
use arrow_schema::SchemaRef;
use serde_json::Value;

use super::cell::{Cell, Cells};
use super::input::{self, InputRow};
use crate::column_type::ColumnType;
use ft_config::BadConfig;
use ft_data::RowSamples;
use ft_data::source::{CsvDialect, DataSource, Fields, Row};

/// The most columns, which is also the limit of a spreadsheet.
const MAX_COLUMNS: usize = 16_384;

/// The columns of the output: the input's in order of appearance, and then those of the answer.
#[derive(Default)]
pub(super) struct Columns {
    pub all: Vec<(String, ColumnType)>,
    /// The place in `all` of each of the input's columns, by its name in the input.
    places: HashMap<String, usize>,
    /// The input's schema, if all its files are Parquet or Arrow and agree. It covers the first columns.
    pub schema: Option<SchemaRef>,
    /// How the first file of the input is written, if it is CSV or TSV.
    pub dialect: CsvDialect,
    /// The columns that have values which only Parquet and Arrow can hold.
    pub binary_only: BTreeSet<String>,
}

/// What the first pass found.
pub(super) struct Survey {
    pub rows: u64,
    /// The first row that is not empty, if any.
    pub first: Option<Row>,
    pub samples: RowSamples,
    pub columns: Columns,
}

impl Survey {
    /// Unless `skips`, a row that cannot be parsed is an error.
    pub fn of(source: &DataSource, skips: bool) -> Result<Self> {
        let (mut rows, mut first, mut columns) = (0, None, Columns::default());
        let mut samples = RowSamples::default();
        for read in input::rows(source) {
            let (row, parsed) = read?;
            rows += 1;
            match parsed {
                Ok(parsed) if !parsed.is_empty() => {
                    samples.add(&parsed.fields);
                    first.get_or_insert(parsed);
                }
                Err(error) if !skips => {
                    let remedy = "Fix the row, or add skip_bad_rows=true";
                    return Err(BadConfig::mark(anyhow!("{error:#}. {remedy}")));
                }
                _ => {}
            }
            columns.add(&row).map_err(BadConfig::mark)?;
        }
        Ok(Self {
            rows,
            first,
            samples,
            columns,
        })
    }
}

impl Columns {
    fn add(&mut self, row: &InputRow) -> Result<()> {
        let batch = row.chunk.batch();
        if row.number == 0 {
            self.schema = batch.map(|batch| batch.schema());
            self.dialect = row.chunk.csv_dialect().unwrap_or_default();
        } else if row.index == 0 {
            let fields = batch.map(|batch| batch.schema_ref().fields());
            self.schema.take_if(|first| Some(first.fields()) != fields);
        }
        for (place, (name, cell)) in row.cells.iter().enumerate() {
            if !self.places.contains_key(name) {
                ensure!(
                    self.all.len() < MAX_COLUMNS,
                    "the rows have over {MAX_COLUMNS} different columns; remove some"
                );
                self.places.insert(name.clone(), self.all.len());
                self.all.push((name.clone(), ColumnType::Null));
            }
            self.all[self.places[name]].1.widen(&cell.value);
            if let Some(array) = batch.map(|batch| batch.column(place))
                && cell.value.is_null()
                && array.is_valid(row.index)
                && !array.data_type().is_null()
            {
                self.binary_only.insert(name.clone());
            }
        }
        Ok(())
    }

    /// The name of the answer's first column.
    pub fn first_added(&self) -> &str {
        &self.all[self.places.len()].0
    }

    /// Adds the columns of `answer`, an example of the cells that each row gains. A column of the
    /// input that has the name of one is renamed.
    pub fn add_answer(&mut self, answer: &Fields) {
        for (name, example) in answer {
            if let Some(&place) = self.places.get(name) {
                let mut new = format!("original_{name}");
                while self.all.iter().any(|(taken, _)| *taken == new) {
                    new.insert_str(0, "original_");
                }
                log::info!("The input's own column `{name}` is kept as `{new}`");
                self.all[place].0 = new;
            }
            self.all.push((name.clone(), ColumnType::of(example)));
        }
    }

    /// The row of the output for a row and its `answer`, in the row's own order. Each cell has its place
    /// in [`Self::all`].
    pub fn joined(&self, cells: Cells, answer: &Fields) -> Result<Vec<(usize, Cell)>> {
        let own = cells.into_iter().map(|(name, cell)| {
            let place = self.places.get(&name).copied();
            let place = place.ok_or_else(|| anyhow!("the input changed while it was being read"));
            Ok((place?, cell))
        });
        let added = (self.places.len()..self.all.len()).map(|place| {
            let value = answer.get(&self.all[place].0).cloned();
            Ok((place, Cell::new(value.unwrap_or(Value::Null))))
        });
        own.chain(added).collect()
    }

    /// A [`Self::joined`] row as a JSON object on one line.
    pub fn json(&self, row: &[(usize, Cell)]) -> String {
        let entry = |(place, cell): &(usize, Cell)| {
            format!("{}:{}", Value::from(self.all[*place].0.as_str()), cell.json)
        };
        format!("{{{}}}", Vec::from_iter(row.iter().map(entry)).join(","))
    }

    /// A [`Self::joined`] row with a cell for every column.
    pub fn filled(&self, row: Vec<(usize, Cell)>) -> Vec<Cell> {
        let mut cells = vec![Cell::new(Value::Null); self.all.len()];
        for (place, cell) in row {
            cells[place] = cell;
        }
        cells
    }
}
