//! One value of a row, as each kind of output needs it.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::Regex;
use serde_json::{Value, value::RawValue};

/// A cell's value, and its JSON text on one line. The text keeps the digits that the input had.
#[derive(Clone)]
pub(super) struct Cell {
    pub value: Value,
    pub json: String,
}

/// A row's cells, with their columns' names.
pub(super) type Cells = Vec<(String, Cell)>;

impl Cell {
    pub fn new(value: Value) -> Self {
        let json = value.to_string();
        Self { value, json }
    }

    /// A cell of a JSON file, which was read as `value`.
    pub fn written(value: Value, written: &RawValue) -> Self {
        // JSON has no line end inside a string, so those that there are only separate its tokens.
        let json = String::from_iter(written.get().lines().map(str::trim));
        // The reader gives a number such as `1.50` as text.
        let value = match value.is_string() && !json.starts_with('"') {
            true => serde_json::from_str(&json).unwrap_or(value),
            false => value,
        };
        Self { value, json }
    }

    /// The cell as a CSV file holds it. A list or an object is JSON text.
    pub fn text(&self) -> &str {
        match &self.value {
            Value::Null => "",
            Value::String(text) => text,
            _ => &self.json,
        }
    }
}

/// `text` with an apostrophe before it, if a spreadsheet would run it as a formula.
pub(super) fn inert(text: &str) -> Cow<'_, str> {
    static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"^ *[-+]([$€£]?[.,]?[0-9][0-9.,]*([eE][-+]?[0-9]+)?%?)?\s*$")
            .expect("a valid pattern")
    });
    const SIGNS: [char; 8] = ['=', '+', '-', '@', '＝', '＋', '－', '＠'];
    let is_formula = text.starts_with(['\t', '\r']) || text.trim_start().starts_with(SIGNS);
    match is_formula && !NUMBER.is_match(text) {
        true => format!("'{text}").into(),
        false => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn formulas_are_quoted_and_numbers_are_not() {
        let formulas =
            "=1+1|@SUM(A1)|+A1|-2+3|-1+cmd!A0| =1|\n=1|\tx|＝1|- milk|+44 20 7946|-1\n=1";
        for formula in formulas.split('|') {
            assert_eq!(inert(formula), format!("'{formula}"));
        }
        for text in "-5|+3.25|-1e-9|-1,234.50|-.5|-12%| -7|-$4|-|a=b|007|".split('|') {
            assert_eq!(inert(text), text);
        }
    }
}
