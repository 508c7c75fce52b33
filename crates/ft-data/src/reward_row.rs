//! A prompt's row as reward functions get it: its `prompt`, its images and every other column.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use anyhow::Result;
use regex::Regex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::image::ImageSource;
use crate::row::Fields;
use crate::source::CsvDialect;

/// A row as it is stored beside its prompt's tokens.
#[derive(Deserialize, Serialize)]
pub struct RewardRow {
    /// The columns as a JSON object. The column of the images, which are stored apart, is null.
    pub json: String,
    /// Whether the row is from a CSV or TSV file, whose cells are all text.
    pub is_untyped: bool,
}

/// What all of a column's CSV cells spell.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
enum CellType {
    /// No CSV cell of the column is filled.
    Unknown,
    Boolean,
    Integer,
    Float,
    Text,
    /// Text, though some cells are numbers or look like them.
    Mixed,
}

impl CellType {
    /// Digits with a leading zero, or too many for an integer, are a code whose spelling matters.
    fn of(cell: &str, dialect: CsvDialect) -> Self {
        static GROUPED: LazyLock<[Regex; 2]> = LazyLock::new(|| {
            [
                r"^-?[\d.]*\d([,\s]\d[\d.]*)+$",
                r"^-?[1-9]\d{0,2}(\.\d{3})+$",
            ]
            .map(|pattern| Regex::new(pattern).expect("a valid pattern"))
        });
        // Spreadsheets write semicolons where the comma is the decimal mark, and the point groups digits.
        let patterns = 1 + usize::from(dialect.separator == Some(b';'));
        match typed(cell) {
            _ if GROUPED[..patterns]
                .iter()
                .any(|it| it.is_match(cell.trim())) =>
            {
                Self::Mixed
            }
            Some(Value::Bool(_)) => Self::Boolean,
            Some(number) if !number.is_f64() => Self::Integer,
            Some(_) if cell.contains(['.', 'e', 'E']) => Self::Float,
            _ => Self::Text,
        }
    }

    fn with(self, other: Self) -> Self {
        match (self, other) {
            (Self::Unknown, only) | (only, Self::Unknown) => only,
            (Self::Integer, Self::Float) | (Self::Float, Self::Integer) => Self::Float,
            _ if self == other => self,
            _ => Self::Mixed,
        }
    }

    fn convert(self, cell: &Value) -> Option<Value> {
        match self {
            Self::Unknown | Self::Text | Self::Mixed => None,
            Self::Boolean | Self::Integer => typed(cell.as_str()?),
            Self::Float => Some(typed(cell.as_str()?)?.as_f64()?.into()),
        }
    }
}

/// The number or the boolean that a cell spells.
fn typed(cell: &str) -> Option<Value> {
    match cell.trim() {
        "true" | "True" | "TRUE" => Some(true.into()),
        "false" | "False" | "FALSE" => Some(false.into()),
        other => other.parse().ok().map(Value::Number),
    }
}

/// The columns of all the rows of a run. As in `datasets`, every row gets
/// every column, and a CSV column whose cells are all numbers or booleans holds such values.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct RewardColumns(BTreeMap<String, CellType>);

impl RewardColumns {
    /// The columns of one row. `dialect` is that of its file, if that is CSV or TSV.
    pub fn of(fields: &Fields, dialect: Option<CsvDialect>) -> Self {
        let column = |(name, cell): (&String, &Value)| {
            let text = cell.as_str().filter(|_| name != "prompt").zip(dialect);
            (
                name.clone(),
                text.map_or(CellType::Unknown, |(text, dialect)| {
                    CellType::of(text, dialect)
                }),
            )
        };
        Self(fields.iter().map(column).collect())
    }

    pub fn extend(&mut self, later: Self) {
        for (name, kind) in later.0 {
            let known = self.0.entry(name).or_insert(kind);
            *known = known.with(kind);
        }
    }

    /// Warns of each column that a reward function may expect to hold numbers.
    pub fn warn_of_mixed(&self) {
        for (name, _) in self.0.iter().filter(|(_, kind)| **kind == CellType::Mixed) {
            log::warn!(
                "the rewards get the column `{}` as text, since only some of its cells, or none, are \
                 plain numbers such as 1200.5 or booleans",
                name.escape_debug()
            );
        }
    }

    /// The JSON text of `row` with all the columns, and with its `images`.
    pub fn complete(&self, row: &RewardRow, images: &[ImageSource]) -> Result<String> {
        let mut own: Fields = serde_json::from_str(&row.json)?;
        let described = images.iter().map(|image| match image {
            ImageSource::File(path) => Ok(json!({"path": std::path::absolute(path)?.to_str()})),
            ImageSource::Inline(base64) => Ok(json!({"bytes": base64})),
        });
        match described.collect::<Result<Vec<_>>>()? {
            none if none.is_empty() => {}
            mut one if one.len() == 1 && own.contains_key("image") => own["image"] = one.remove(0),
            all => drop(own.insert("images".into(), all.into())),
        }
        for (name, kind) in &self.0 {
            let cell = own.entry(name).or_insert(Value::Null);
            if let Some(converted) = kind.convert(cell).filter(|_| row.is_untyped) {
                *cell = converted;
            }
        }
        Ok(serde_json::to_string(&own)?)
    }
}
