//! Finds an Arrow type for a column of JSON values, and builds arrays of it.
//!
//! arrow-json does the same, but refuses a column of mixed types and rounds long integers. Here such
//! values are kept as JSON text, with the extension type that `datasets` and the data reader parse.

use std::sync::Arc;

use arrow_array::{
    ArrayRef, BooleanArray, Float64Array, Int64Array, ListArray, StringArray, StructArray,
};
use arrow_buffer::OffsetBuffer;
use arrow_schema::{DataType, Field};
use serde_json::Value;

/// An f64 holds every integer up to this one.
const EXACT_IN_F64: u64 = 1 << 53;
/// Objects with more keys than this between them are maps, which would make too wide a struct.
const MAX_STRUCT_FIELDS: usize = 256;

/// The narrowest type that holds every value of a column exactly.
#[derive(Clone, Debug, Default, PartialEq)]
pub enum ColumnType {
    #[default]
    Null,
    Bool,
    Int,
    /// Integers of which some are too large for an f64.
    LongInt,
    Float,
    Text,
    List(Box<Self>),
    Struct(Vec<(String, Self)>),
    Json,
}

impl ColumnType {
    pub fn of(value: &Value) -> Self {
        let mut found = Self::Null;
        found.widen(value);
        found
    }

    /// Widens the type until it holds `value` too.
    pub fn widen(&mut self, value: &Value) {
        use ColumnType::*;
        let own = match value {
            Value::Null => return,
            Value::Bool(_) => Bool,
            Value::String(_) => Text,
            Value::Number(number) => match (number.as_i64(), number.as_f64()) {
                (Some(int), _) if int.unsigned_abs() <= EXACT_IN_F64 => Int,
                (Some(_), _) => LongInt,
                // An integer that is too long for an i64 has been parsed as a float.
                (_, Some(float)) if float.abs() < i64::MAX as f64 => Float,
                _ => Json,
            },
            Value::Array(_) => List(Box::default()),
            Value::Object(_) => Struct(Vec::new()),
        };
        *self = match (std::mem::take(self), own) {
            (Null, own) => own,
            (Int, wider @ (LongInt | Float)) | (wider @ (LongInt | Float), Int) => wider,
            (known @ List(_), List(_)) | (known @ Struct(_), Struct(_)) => known,
            (known, own) if known == own => known,
            _ => Json,
        };
        match (&mut *self, value) {
            (List(item), Value::Array(items)) => items.iter().for_each(|it| item.widen(it)),
            (Struct(fields), Value::Object(entries)) => {
                for (key, value) in entries {
                    match fields.iter_mut().find(|(name, _)| name == key) {
                        Some((_, field)) => field.widen(value),
                        None => fields.push((key.clone(), Self::of(value))),
                    }
                    if fields.len() > MAX_STRUCT_FIELDS {
                        *self = Json;
                        return;
                    }
                }
            }
            _ => {}
        }
    }

    /// Whether values are stored as JSON text. Parquet has no struct without fields.
    pub fn is_json(&self) -> bool {
        matches!(self, Self::Json) || *self == Self::Struct(Vec::new())
    }

    pub fn field(&self, name: &str) -> Field {
        let data_type = match self {
            Self::Bool => DataType::Boolean,
            Self::Int | Self::LongInt => DataType::Int64,
            Self::Float => DataType::Float64,
            Self::List(item) => DataType::List(item.field("item").into()),
            Self::Struct(fields) if !self.is_json() => {
                DataType::Struct(fields.iter().map(|(name, it)| it.field(name)).collect())
            }
            _ => DataType::Utf8,
        };
        let extension = [("name", "arrow.json"), ("metadata", "")]
            .map(|(key, value)| (format!("ARROW:extension:{key}"), value.to_owned()));
        let metadata = extension.into_iter().filter(|_| self.is_json());
        Field::new(name, data_type, true)
            .with_metadata(std::collections::HashMap::from_iter(metadata))
    }

    /// An array of `values`, each of which the type has been widened for.
    pub fn array(&self, values: &[&Value]) -> ArrayRef {
        let each = || values.iter().copied();
        let nulls = || Some(each().map(|value| !value.is_null()).collect());
        match self {
            Self::Bool => Arc::new(BooleanArray::from_iter(each().map(Value::as_bool))),
            Self::Int | Self::LongInt => Arc::new(Int64Array::from_iter(each().map(Value::as_i64))),
            Self::Float => Arc::new(Float64Array::from_iter(each().map(Value::as_f64))),
            Self::Null | Self::Text => Arc::new(StringArray::from_iter(each().map(Value::as_str))),
            Self::List(item) => {
                let lists = || each().map(|value| value.as_array().map_or(&[][..], Vec::as_slice));
                let offsets = OffsetBuffer::from_lengths(lists().map(<[_]>::len));
                let items = item.array(&Vec::from_iter(lists().flatten()));
                Arc::new(ListArray::new(
                    item.field("item").into(),
                    offsets,
                    items,
                    nulls(),
                ))
            }
            Self::Struct(fields) if !self.is_json() => {
                let arrays = (fields.iter())
                    .map(|(name, it)| it.array(&Vec::from_iter(each().map(|value| &value[name]))));
                let fields = fields.iter().map(|(name, it)| it.field(name));
                Arc::new(StructArray::new(
                    fields.collect(),
                    arrays.collect(),
                    nulls(),
                ))
            }
            Self::Struct(_) | Self::Json => Arc::new(StringArray::from_iter(
                each().map(|value| (!value.is_null()).then(|| value.to_string())),
            )),
        }
    }
}
