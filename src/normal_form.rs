//! The form in which a generated answer is compared with the expected one.

use std::sync::LazyLock;

use anyhow::Result;
use regex::{Captures, Regex};

use crate::config::{Normalization, Settings};

static ARTICLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\b(a|an|the)\b").expect("the pattern is valid"));
/// A number's sign, whole part and decimals. A dash that follows a word or a digit is no sign.
pub static NUMBER: LazyLock<Regex> = LazyLock::new(|| {
    let whole = r"[0-9]{1,3}(?:,[0-9]{3})+\b|[0-9]+";
    let number = format!(r"(\B[-−]\p{{Sc}}?)?(?:({whole})(\.[0-9]+)?|\B(\.[0-9]+))");
    Regex::new(&number).expect("the pattern is valid")
});

/// Applies `eval_answer_pattern`, and then `eval_answer_normalization`.
pub struct NormalForm {
    pattern: Option<Regex>,
    normalization: Normalization,
}

impl NormalForm {
    pub fn new(settings: &Settings) -> Result<Self> {
        let pattern = settings.answer_pattern()?;
        Ok(Self::with(pattern, settings.eval_answer_normalization))
    }

    pub fn with(pattern: Option<Regex>, normalization: Normalization) -> Self {
        Self {
            pattern,
            normalization,
        }
    }

    /// The normal form of the first group of the pattern's last match, or else of the whole match. It
    /// is `None` if the pattern does not match.
    pub fn of(&self, mut text: &str) -> Option<String> {
        if let Some(pattern) = &self.pattern {
            let last = pattern.captures_iter(text).last()?;
            text = last.get(1).or(last.get(0))?.as_str();
        }
        Some(normalize(text, self.normalization))
    }
}

pub fn normalize(text: &str, normalization: Normalization) -> String {
    let spaced = |text: &str| Vec::from_iter(text.split_whitespace()).join(" ");
    match normalization {
        Normalization::None => text.into(),
        Normalization::Strip => text.trim().into(),
        Normalization::Whitespace => spaced(text),
        Normalization::Case => spaced(&text.to_lowercase()),
        Normalization::Squad => {
            let words = (text.to_lowercase()).replace(|it: char| it.is_ascii_punctuation(), "");
            spaced(&ARTICLE.replace_all(&words, " "))
        }
        // Every number counts, so that 1/2 does not match 3/2.
        Normalization::Numeric if NUMBER.is_match(text) => {
            Vec::from_iter(NUMBER.captures_iter(text).map(shortest)).join(" ")
        }
        Normalization::Numeric => normalize(text, Normalization::Case),
    }
}

/// A number without separators or needless zeros. It stays text, so that no digit is rounded away.
fn shortest(number: Captures) -> String {
    let [sign, whole, decimals, bare] =
        [1, 2, 3, 4].map(|group| number.get(group).map_or("", |it| it.as_str()));
    let whole = whole.replace(',', "");
    let decimals = [decimals, bare].concat();
    let whole = whole.trim_start_matches('0');
    let decimals = decimals.trim_end_matches('0').trim_end_matches('.');
    let is_zero = whole.is_empty() && decimals.is_empty();
    let sign = if sign.is_empty() || is_zero { "" } else { "-" };
    format!("{sign}{whole:0>1}{decimals}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_picks_the_last_matchs_first_group() {
        let part = |pattern: Option<&str>, text| {
            let settings = Settings {
                eval_answer_pattern: pattern.map(Into::into),
                ..Settings::default()
            };
            NormalForm::new(&settings).unwrap().of(text)
        };
        let (marked, text) = (Some("#### (.+)"), " 9 * 2 = 18\n#### 9\n#### 18 \n");
        assert_eq!(part(None, text).unwrap(), text.trim());
        assert_eq!(part(marked, text).unwrap(), "18");
        assert_eq!(part(Some(r"\d+"), "3 x 4 = 12 pens").unwrap(), "12");
        assert_eq!(part(marked, "12"), None);
    }

    #[test]
    fn each_normalization_ignores_more() {
        let text = " The\tÉclair's  «a» theatre.\n";
        let forms = [
            (Normalization::None, text),
            (Normalization::Strip, "The\tÉclair's  «a» theatre."),
            (Normalization::Whitespace, "The Éclair's «a» theatre."),
            (Normalization::Case, "the éclair's «a» theatre."),
            (Normalization::Squad, "éclairs « » theatre"),
            (Normalization::Numeric, "the éclair's «a» theatre."),
        ];
        for (normalization, expected) in forms {
            assert_eq!(normalize(text, normalization), expected);
        }
    }

    #[test]
    fn numbers_are_compared_by_value() {
        let forms = [
            ("It costs $1,200.50.", "1200.5"),
            ("-$007.0 or −.250 or -0.00", "-7 -0.25 0"),
            ("100 10.01 pages 3-5, no.7", "100 10.01 3 5 7"),
            ("1/2 1,2345", "1 2 1 2345"),
            ("9007199254740993", "9007199254740993"),
        ];
        for (text, expected) in forms {
            assert_eq!(normalize(text, Normalization::Numeric), expected);
        }
    }
}
