//! The rewards that need no Python. Each scores one completion by itself.

use std::collections::HashSet;

use anyhow::{Context, Result, bail, ensure};
use fancy_regex::RegexBuilder;
use serde::Deserialize;
use serde_json::Value;

use super::{
    call::RewardCall,
    completion::{DecodedCompletion, ReferenceColumn, Row},
    number::Number,
};
use crate::{config::Normalization, normal_form::NormalForm};

/// The steps of backtracking after which a pattern counts as not matching.
const BACKTRACK_LIMIT: usize = 20_000_000;

pub enum Rule {
    ExactMatch {
        column: ReferenceColumn,
        completion: NormalForm,
        /// For a reference in which the pattern finds nothing.
        whole: NormalForm,
    },
    RegexMatch(fancy_regex::Regex),
    NumericAnswer {
        column: ReferenceColumn,
        tolerance: f64,
    },
    ValidJson {
        keys: Vec<String>,
        fenced: bool,
        scalars: bool,
    },
    Length {
        unit: Unit,
        min: usize,
        max: usize,
    },
    ThinkFormat,
    SoftOverlong {
        limit: usize,
        margin: usize,
    },
    Repetition {
        ngram: usize,
        max_penalty: f64,
    },
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Unit {
    Tokens,
    Words,
    Characters,
}

impl Rule {
    pub const NAMES: [&str; 8] = [
        "exact_match",
        "regex_match",
        "numeric_answer",
        "valid_json",
        "length_reward",
        "think_format_reward",
        "get_soft_overlong_punishment",
        "get_repetition_penalty_reward",
    ];

    /// The rule that `call` names, if it names one.
    pub fn of(call: &mut RewardCall) -> Result<Option<Self>> {
        Ok(Some(match call.function.as_str() {
            "exact_match" => {
                let column = ReferenceColumn::new(call.take("column")?, "answer");
                let pattern = call.take::<String>("pattern")?;
                let pattern = pattern.as_deref().map(regex::Regex::new).transpose()?;
                let normalization = match call.take::<String>("normalization")? {
                    Some(name) => name.parse().context("the option `normalization`")?,
                    None => Normalization::Strip,
                };
                Self::ExactMatch {
                    column,
                    completion: NormalForm::with(pattern, normalization),
                    whole: NormalForm::with(None, normalization),
                }
            }
            "regex_match" => {
                let (pattern, full) = (call.take::<String>("pattern")?, call.take("full")?);
                call.finish()?;
                let pattern = pattern.context("it needs the option pattern='...'")?;
                let compile = |pattern: &str| {
                    let built = RegexBuilder::new(pattern)
                        .backtrack_limit(BACKTRACK_LIMIT)
                        .build();
                    built.context("the pattern is not a valid regular expression")
                };
                let anywhere = compile(&pattern)?;
                Self::RegexMatch(match full {
                    Some(true) => compile(&format!(r"\A(?:{pattern})\z"))?,
                    _ => anywhere,
                })
            }
            "numeric_answer" => {
                let column = ReferenceColumn::new(call.take("column")?, "answer");
                let tolerance = call.take("tolerance")?.unwrap_or(0.0);
                ensure!(tolerance >= 0.0, "`tolerance` must be 0 or more");
                Self::NumericAnswer { column, tolerance }
            }
            "valid_json" => Self::ValidJson {
                keys: call.take("keys")?.unwrap_or_default(),
                fenced: call.take("fenced")?.unwrap_or(false),
                scalars: call.take("scalars")?.unwrap_or(false),
            },
            "length_reward" => {
                let unit = call.take("unit")?.unwrap_or(Unit::Tokens);
                let bounds = (call.take("target")?, call.take("min")?, call.take("max")?);
                call.finish()?;
                let (min, max) = match bounds {
                    (Some(target), None, None) => (target, target),
                    (None, None, None) | (Some(_), ..) => bail!(
                        "it needs either a target, as in length_reward(target=40), or bounds, as \
                         in length_reward(min=20, max=60)"
                    ),
                    (None, min, max) => (min.unwrap_or(0), max.unwrap_or(usize::MAX)),
                };
                ensure!(min <= max, "`min` must not be above `max`");
                Self::Length { unit, min, max }
            }
            "think_format_reward" => Self::ThinkFormat,
            // These defaults are those of `trl grpo`.
            "get_soft_overlong_punishment" => Self::SoftOverlong {
                limit: call.take("max_completion_len")?.unwrap_or(1280),
                margin: call.take("soft_punish_cache")?.unwrap_or(256),
            },
            "get_repetition_penalty_reward" => {
                let ngram = call.take("ngram_size")?.unwrap_or(3);
                let max_penalty = call.take("max_penalty")?.unwrap_or(-1.0);
                ensure!(ngram > 0, "`ngram_size` must be 1 or more");
                ensure!(max_penalty <= 0.0, "`max_penalty` must not be positive");
                Self::Repetition { ngram, max_penalty }
            }
            _ => return Ok(None),
        }))
    }

    /// The name that TRL's metrics give the reward, where it is not the one that is called.
    pub fn metric_name(&self) -> Option<&'static str> {
        match self {
            Self::SoftOverlong { .. } => Some("soft_overlong_punishment_reward"),
            Self::Repetition { .. } => Some("repetition_penalty_reward"),
            _ => None,
        }
    }

    /// Refuses rows of which the rule could score none.
    pub fn check(&self, rows: &[Row]) -> Result<()> {
        let (Self::ExactMatch { column, .. } | Self::NumericAnswer { column, .. }) = self else {
            return Ok(());
        };
        column.check(rows)?;
        let answers = Vec::from_iter(rows.iter().flat_map(|row| column.answers(row)));
        if let (Self::NumericAnswer { .. }, Some(first)) = (self, answers.first()) {
            ensure!(
                answers.iter().any(|it| Number::reference_in(it).is_some()),
                "no right answer in the first rows is a number, or marks one with #### or \
                 \\boxed{{}}; the first is {:?}. Name another column with column='NAME', or use \
                 exact_match",
                String::from_iter(first.chars().take(80))
            );
        }
        Ok(())
    }

    /// The reward, or `None` if the row has no right answer to compare with.
    pub fn score(&self, it: &DecodedCompletion) -> Option<f64> {
        Some(match self {
            Self::ExactMatch {
                column,
                completion,
                whole,
            } => {
                let given = completion.of(it.answer());
                let answers = column.answers(&it.row);
                let right = (answers.iter()).map(|it| completion.of(it).or_else(|| whole.of(it)));
                any(right.map(|right| right == given))?
            }
            Self::RegexMatch(pattern) => f64::from(pattern.is_match(&it.text).unwrap_or(false)),
            Self::NumericAnswer { column, tolerance } => {
                let given = Number::answer_in(it.answer());
                let answers = column.answers(&it.row);
                let right = answers.iter().filter_map(|it| Number::reference_in(it));
                any(right.map(|right| given.iter().any(|it| it.is_within(*tolerance, &right))))?
            }
            Self::ValidJson {
                keys,
                fenced,
                scalars,
            } => {
                let text = it.answer().trim();
                let json = unfenced(text).filter(|_| *fenced).unwrap_or(text);
                f64::from(serde_json::from_str(json).is_ok_and(|value: Value| {
                    let has_shape = *scalars || value.is_object() || value.is_array();
                    has_shape && keys.iter().all(|key| value.get(key).is_some())
                }))
            }
            &Self::Length { unit, min, max } => {
                let length = match unit {
                    Unit::Tokens => it.ids.len(),
                    Unit::Words => it.text.split_whitespace().count(),
                    Unit::Characters => it.text.chars().count(),
                };
                // The reward never flattens, so a group that is far from the bounds still learns.
                let nearest = length.clamp(min, max);
                let scale = nearest.max(1) as f64;
                scale / (scale + length.abs_diff(nearest) as f64)
            }
            Self::ThinkFormat => {
                let rest = it.content().strip_prefix("<think>");
                f64::from(rest.is_some_and(|it| it.contains("</think>") && !it.contains("<think>")))
            }
            &Self::SoftOverlong { limit, margin } => match limit.checked_sub(it.ids.len()) {
                None => -1.0,
                Some(left) if left >= margin => 0.0,
                Some(left) => -((margin - left) as f64) / margin as f64,
            },
            &Self::Repetition { ngram, max_penalty } => {
                let all = it.ids.windows(ngram).len();
                match HashSet::<&[u32]>::from_iter(it.ids.windows(ngram)).len() {
                    distinct if distinct == all => 0.0,
                    distinct => (1.0 - distinct as f64 / all as f64) * max_penalty,
                }
            }
        })
    }
}

/// 1 if any comparison holds, 0 if none does, and `None` if there are none.
fn any(comparisons: impl Iterator<Item = bool>) -> Option<f64> {
    comparisons.max().map(f64::from)
}

/// What a Markdown code block holds, if the text is just that block.
fn unfenced(text: &str) -> Option<&str> {
    let inside = text.strip_prefix("```")?.strip_suffix("```")?;
    Some(inside.strip_prefix("json").unwrap_or(inside))
}
