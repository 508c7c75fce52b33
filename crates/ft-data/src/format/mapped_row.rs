//! A data set's first row after its column mapping, from which a reader detects the row format.

use anyhow::Result;

use super::mapping::ColumnMapping;
use super::{ignored_columns, image_column};
use crate::row::{Fields, Row, cell, columns};
use crate::tokenizer::Tokenizer;

pub struct MappedRow {
    pub fields: Fields,
    /// The row's own columns, as a message lists them.
    pub found: String,
    pub image_columns: Vec<String>,
    pub reads_images: bool,
    /// Whether the model reads images and the row has one of `image_columns`.
    pub has_images: bool,
}

impl MappedRow {
    pub fn new(row: Row, mapping: &ColumnMapping, tokenizer: &Tokenizer) -> Result<Self> {
        let is_metadata = row.origin.is_in_metadata_file();
        let mut fields = row.fields;
        ignored_columns::check_not_by_column(&fields)?;
        mapping.check(&fields)?;
        let found = columns::list(&fields);
        mapping.apply(&mut fields)?;
        // A processor that failed to load counts as reading images, so that the first row with an
        // image reports its error.
        let reads_images = !matches!(tokenizer.processor(), Ok(None));
        let image_columns = image_column::choose(&fields, mapping, is_metadata, reads_images)?;
        let has_images =
            reads_images && fields.keys().any(|key| cell::is_among(&image_columns, key));
        Ok(Self {
            fields,
            found,
            image_columns,
            reads_images,
            has_images,
        })
    }
}
