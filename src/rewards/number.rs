//! Finds the number that a text gives as its answer.

use std::sync::LazyLock;

use regex::{Captures, Regex};

use crate::{
    config::Normalization,
    normal_form::{NUMBER, normalize},
};

/// A fraction in LaTeX or with a slash, perhaps after a whole number, or a decimal with an exponent.
static QUANTITY: LazyLock<Regex> = LazyLock::new(|| {
    let number = NUMBER.as_str();
    let latex = format!(
        r"(?:(?<whole>{number}) ?|(?<minus>\B-))?\\frac(?:\{{ *(?<top>{number}) *\}}|(?<t>[0-9]))(?:\{{ *(?<bottom>{number}) *\}}|(?<b>[0-9]))"
    );
    let slash = format!(r"(?:(?<mixed>{number}) )?(?<over>{number}) ?/ ?(?<under>{number})");
    let decimal = format!(r"(?<decimal>{number})(?:[eE](?<exponent>[-+]?[0-9]+))?");
    Regex::new(&format!("{latex}|{slash}|{decimal}")).expect("the pattern is valid")
});

/// What makes a formula more than a number: a command such as `\pi`, or a power.
static FORMULA: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\[a-zA-Z]|\^").expect("the pattern is valid"));

/// LaTeX that does not change a number's value, and what is read in its place.
const SPELLINGS: [(&str, &str); 14] = [
    (r"\dfrac", r"\frac"),
    (r"\tfrac", r"\frac"),
    ("{,}", ","),
    (r"\!", ""),
    (r"\,", ""),
    (r"\$", "$"),
    (r"^\circ", ""),
    (r"^{\circ}", ""),
    (r"\textbf", ""),
    (r"\text", ""),
    (r"\mathbf", ""),
    (r"\mathrm", ""),
    (r"\mbox", ""),
    ("−", "-"),
];

#[derive(Debug)]
pub struct Number {
    value: f64,
    /// A plain decimal's digits, which stay exact however many there are.
    digits: Option<String>,
}

impl Number {
    /// A completion's answer: the marked one, or else its last number.
    pub fn answer_in(text: &str) -> Option<Self> {
        let text = respell(text);
        marked(&text).unwrap_or_else(|| last(&text))
    }

    /// A reference answer: the marked one, or else its only number.
    pub fn reference_in(text: &str) -> Option<Self> {
        let text = respell(text);
        marked(&text).unwrap_or_else(|| only(&text))
    }

    pub fn is_within(&self, tolerance: f64, other: &Self) -> bool {
        if let (Some(own), Some(other), 0.0) = (&self.digits, &other.digits, tolerance) {
            return own == other;
        }
        let rounding = 4.0 * f64::EPSILON * other.value.abs();
        (self.value - other.value).abs() <= tolerance + rounding
    }

    fn of(found: Captures) -> Option<Self> {
        let digits = |names: &[&str]| {
            let part = names.iter().find_map(|name| found.name(name))?;
            Some(normalize(part.as_str(), Normalization::Numeric))
        };
        let value = |names: &[&str]| digits(names)?.parse::<f64>().ok();
        let (value, digits) = match (digits(&["decimal"]), found.name("exponent")) {
            (Some(digits), None) => (digits.parse().ok()?, Some(digits)),
            (Some(digits), Some(it)) => (format!("{digits}e{}", it.as_str()).parse().ok()?, None),
            (None, _) => {
                let fraction = value(&["top", "t", "over"])? / value(&["bottom", "b", "under"])?;
                let signed = match value(&["whole", "mixed"]) {
                    Some(whole) if (0.0..1.0).contains(&fraction) => {
                        whole + fraction.copysign(whole)
                    }
                    _ if found.name("minus").is_some() => -fraction,
                    _ => fraction,
                };
                (signed, None)
            }
        };
        f64::is_finite(value).then_some(Self { value, digits })
    }
}

fn respell(text: &str) -> String {
    (SPELLINGS.iter()).fold(text.into(), |text, (from, to)| text.replace(from, to))
}

/// The number in the last `<answer>` tags, the last box or after the last `####`. The outer `None`
/// means that the text has no such mark.
fn marked(text: &str) -> Option<Option<Number>> {
    let tagged = (text.rsplit_once("<answer>")).and_then(|(_, it)| it.split_once("</answer>"));
    if let Some((inside, _)) = tagged {
        return Some(boxed(inside).map_or_else(|| last(inside), only));
    }
    if let Some(inside) = boxed(text) {
        return Some(only(inside));
    }
    // `#### Step 2` is a heading in Markdown, so the number must come first.
    text.rmatch_indices("####").find_map(|(at, mark)| {
        let after = &text[at + mark.len()..];
        let found = QUANTITY.captures(after)?;
        let before = &after[..found.get_match().start()];
        (!before.contains(char::is_alphabetic)).then(|| Number::of(found))
    })
}

/// What the last `\boxed{...}` holds. A box that is not closed holds nothing.
fn boxed(text: &str) -> Option<&str> {
    let (_, after) = text.rsplit_once(r"\boxed{")?;
    let mut depth = 1;
    let end = after.find(|it| {
        depth += i32::from(it == '{') - i32::from(it == '}');
        depth == 0
    });
    Some(&after[..end.unwrap_or(0)])
}

fn last(text: &str) -> Option<Number> {
    Number::of(QUANTITY.captures_iter(text).last()?)
}

/// The text's number if it has just one, so that listing several answers earns nothing.
fn only(text: &str) -> Option<Number> {
    let mut all = QUANTITY.captures_iter(text);
    let found = all.next().filter(|_| all.next().is_none())?;
    let range = found.get_match().range();
    let around = [&text[..range.start], &text[range.end..]];
    (!around.iter().any(|it| FORMULA.is_match(it))).then(|| Number::of(found))?
}
