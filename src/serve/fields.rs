//! Reads the fields of a request's JSON, and names the one at fault in every error.

use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::error::{ApiError, ApiResult};

/// The fields of an object that have not been read yet. A null field counts as absent.
pub struct Fields {
    /// The object's place in the request, such as `messages[2]`. It is empty for the body.
    path: String,
    unread: Map<String, Value>,
}

impl Fields {
    pub fn parse(body: &[u8]) -> ApiResult<Self> {
        let fields = serde_json::from_slice::<Map<String, Value>>(body).map_err(|error| {
            ApiError::bad_request(format!("the body is not a valid JSON object: {error}"))
        })?;
        Self::new(String::new(), fields.into())
    }

    pub fn new(path: String, value: Value) -> ApiResult<Self> {
        let Value::Object(mut unread) = value else {
            return Err(ApiError::invalid(&path, "must be an object"));
        };
        unread.retain(|_, value| !value.is_null());
        Ok(Self { path, unread })
    }

    /// The place of the field `key` in the request.
    pub fn path(&self, key: &str) -> String {
        match self.path.is_empty() {
            true => key.into(),
            false => format!("{}.{key}", self.path),
        }
    }

    pub fn invalid(&self, key: &str, fault: impl std::fmt::Display) -> ApiError {
        ApiError::invalid(&self.path(key), fault)
    }

    pub fn value(&mut self, key: &str) -> Option<Value> {
        self.unread.shift_remove(key)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, key: &str) -> ApiResult<Option<T>> {
        let read = self.value(key).map(serde_json::from_value).transpose();
        read.map_err(|error| self.invalid(key, format!("has an {error}")))
    }

    pub fn required<T: DeserializeOwned>(&mut self, key: &str) -> ApiResult<T> {
        (self.optional(key)?).ok_or_else(|| self.invalid(key, "is missing"))
    }

    pub fn flag(&mut self, key: &str) -> ApiResult<bool> {
        Ok(self.optional(key)?.unwrap_or(false))
    }

    pub fn within<T>(&mut self, key: &str, range: RangeInclusive<T>) -> ApiResult<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + std::fmt::Display,
    {
        match self.optional(key)? {
            Some(number) if !range.contains(&number) => {
                let (least, most) = range.into_inner();
                Err(self.invalid(
                    key,
                    format!("is {number}, but must be from {least} to {most}"),
                ))
            }
            number => Ok(number),
        }
    }

    /// The object under `key`, which is empty if it is absent.
    pub fn object(&mut self, key: &str) -> ApiResult<Self> {
        Self::new(self.path(key), self.value(key).unwrap_or(Map::new().into()))
    }

    /// The list of objects under `key`, which may have up to `limit` items.
    pub fn objects(&mut self, key: &str, limit: usize) -> ApiResult<Vec<Self>> {
        let items = match self.value(key) {
            None => Vec::new(),
            Some(Value::Array(items)) => items,
            Some(_) => return Err(self.invalid(key, "must be a list")),
        };
        self.check_count(key, items.len(), limit)?;
        let read = |(index, item)| Self::new(format!("{}[{index}]", self.path(key)), item);
        items.into_iter().enumerate().map(read).collect()
    }

    pub fn check_count(&self, key: &str, count: usize, limit: usize) -> ApiResult<()> {
        match count <= limit {
            true => Ok(()),
            false => Err(self.invalid(key, format!("has {count} items, and the limit is {limit}"))),
        }
    }

    pub fn peek(&self, key: &str) -> &Value {
        self.unread.get(key).unwrap_or(&Value::Null)
    }

    /// Accepts a field only with the `neutral` value, at which it changes nothing.
    pub fn only(&mut self, key: &str, neutral: Value) -> ApiResult<()> {
        match self.value(key).is_none_or(|value| value == neutral) {
            true => Ok(()),
            false => Err(ApiError::unsupported(
                &self.path(key),
                format!("is supported only as {neutral}"),
            )),
        }
    }

    /// Refuses any unread field but the `harmless` ones, which cannot change the result.
    pub fn finish(self, harmless: &[&str]) -> ApiResult<()> {
        match (self.unread.keys()).find(|key| !harmless.contains(&key.as_str())) {
            Some(key) => Err(ApiError::unsupported(&self.path(key), "is not supported")),
            None => Ok(()),
        }
    }
}
