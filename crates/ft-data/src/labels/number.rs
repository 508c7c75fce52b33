//! Reads numbers as spreadsheets write them, with either decimal mark and with grouped digits.

use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;

fn pattern(text: &str) -> Regex {
    Regex::new(text).expect("a valid pattern")
}

/// A number, and what its spelling shows about the decimal mark of its column.
pub struct WrittenNumber {
    pub value: f64,
    /// The mark that is read as the decimal one.
    mark: Option<char>,
    /// Whether the mark could also group thousands, as in `1,234`.
    is_doubtful: bool,
}

impl WrittenNumber {
    pub fn parse(text: &str) -> Option<Self> {
        static PLAIN: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"^[+-]?([0-9]+[.,]?[0-9]*|[.,][0-9]+)([eE][+-]?[0-9]+)?$"));
        static DOUBTFUL: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"));
        static GROUPED: LazyLock<Regex> = LazyLock::new(|| {
            pattern(r"^([+-]?[1-9][0-9]{0,2}(?:([.,'’\s])[0-9]{3})+)(?:([.,])([0-9]+))?$")
        });
        let text = &text.trim().replace('−', "-");
        if PLAIN.is_match(text) {
            return Some(Self {
                value: text.replace(',', ".").parse().ok()?,
                mark: text.chars().find(|it| ['.', ','].contains(it)),
                is_doubtful: DOUBTFUL.is_match(text),
            });
        }
        let parts = GROUPED.captures(text)?;
        let [mark, fraction] = [3, 4].map(|at| parts.get(at).map_or("", |it| it.as_str()));
        let digits = format!("{}.{fraction}", parts[1].replace(&parts[2], ""));
        Some(Self {
            value: digits.parse().ok().filter(|_| &parts[2] != mark)?,
            mark: mark.chars().next(),
            is_doubtful: false,
        })
    }
}

/// The value and the digits of a whole number, which may be written as `1.0` or as `1.00E+00`.
pub fn whole(text: &str) -> Option<(i64, String)> {
    static WHOLE: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\+?(-?[0-9]+)(\.0*|,00?)?$"));
    let digits = match WHOLE.captures(text) {
        Some(parts) => parts[1].to_owned(),
        None if text.contains(['e', 'E']) => WrittenNumber::parse(text)?.value.to_string(),
        None => return None,
    };
    Some((digits.parse().ok()?, digits))
}

/// The decimal marks that a column's numbers use beyond doubt.
#[derive(Clone, Copy, Default)]
pub struct DecimalMarks {
    point: bool,
    comma: bool,
}

impl DecimalMarks {
    pub fn of<'t>(texts: impl Iterator<Item = &'t str>) -> Self {
        let mut marks = Self::default();
        for number in texts.filter_map(WrittenNumber::parse) {
            marks.point |= !number.is_doubtful && number.mark == Some('.');
            marks.comma |= !number.is_doubtful && number.mark == Some(',');
        }
        marks
    }

    /// The value of one of the column's numbers.
    pub fn read(self, text: &str) -> Result<f32> {
        let number =
            WrittenNumber::parse(text).with_context(|| format!("`{text:.60}` is not a number"))?;
        let has_decimal_commas = self.comma && !self.point;
        if number.is_doubtful && (number.mark == Some(',')) != has_decimal_commas {
            bail!(
                "`{text}` may be {} or {}; write the column's numbers with a decimal point and no \
                 thousands separator",
                number.value,
                text.replace(['.', ','], "")
            );
        }
        let value = number.value as f32;
        ensure!(
            value.is_finite(),
            "`{text:.60}` is too large for a 32-bit float"
        );
        Ok(value)
    }
}
