//! Applies `dataset_columns`, which derives the columns that a row format needs from a data set's
//! own.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, bail, ensure};
use jiff::civil::DateTime;
use minijinja::syntax::SyntaxConfig;
use minijinja::value::{Serde, ValueKind};
use minijinja::{Environment, ErrorKind, UndefinedBehavior};
use serde::Deserialize;
use serde_json::Value;

use super::mapping_hints;
use crate::bundled::BundledData;
use crate::chat::environment;
use crate::row::Fields;
use crate::row::cell::{self, same_name};
use crate::row::columns::{self, LABELLED_TARGETS, TARGETS};
use crate::settings::DataSettings;
use ft_config::spelling::did_you_mean;

/// The bundled mapping for the data set with this Hub id, or an empty mapping if there is none.
pub fn known_mapping(id: &str, bundled: BundledData) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Known {
        ids: Vec<String>,
        dataset_columns: BTreeMap<String, String>,
    }
    for yaml in bundled.column_mappings {
        let known: Known = serde_saphyr::from_str(yaml)?;
        if known.ids.iter().any(|known| known.eq_ignore_ascii_case(id)) {
            return Ok(known.dataset_columns);
        }
    }
    Ok(BTreeMap::new())
}

fn all_targets() -> Vec<&'static str> {
    [&TARGETS[..], &LABELLED_TARGETS].concat()
}

#[derive(Clone)]
enum Rule {
    Column(String),
    /// One column for each of a classifier's outputs, which become an object.
    Columns(Vec<String>),
    /// A Jinja template, stored under the target's name, with the variables that it reads.
    Template(BTreeSet<String>),
}

/// Turns a data set's own columns into those of a supported row format.
#[derive(Clone)]
pub struct ColumnMapping {
    keep: Option<Vec<String>>,
    rules: Vec<(&'static str, Rule)>,
    environment: Environment<'static>,
}

impl ColumnMapping {
    /// `sources` gives each target a column or a Jinja template. Only `keep` is read, if given.
    /// `date` is what `strftime_now` prints.
    pub fn new(
        sources: &BTreeMap<String, String>,
        keep: Option<Vec<String>>,
        date: Option<DateTime>,
    ) -> Result<Self> {
        let mut environment = environment()?;
        if let Some(date) = date {
            environment.add_global(DataSettings::DATE_VARIABLE, date.to_string());
        }
        environment.set_syntax(
            SyntaxConfig::builder()
                .keep_trailing_newline(true)
                .build()?,
        );
        environment.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        environment.set_formatter(|out, state, value| {
            minijinja::escape_formatter(out, state, without_nulls(value)?)
        });
        environment.add_filter(
            "join",
            |list: &minijinja::Value, separator: Option<&str>| {
                let items = without_nulls(list)?
                    .try_iter()?
                    .map(|item| item.to_string());
                Ok::<_, minijinja::Error>(Vec::from_iter(items).join(separator.unwrap_or_default()))
            },
        );
        let mut rules = Vec::new();
        for (target, source) in sources {
            let target = all_targets().into_iter().find(|known| same_name(known, target)).with_context(|| {
                format!(
                    "dataset_columns has the key `{target}`{} Its keys are among {}, and its values \
                     are your columns",
                    did_you_mean(target, all_targets()).unwrap_or(".".into()),
                    all_targets().join(", ")
                )
            })?;
            let rule = if source.contains("{{") || source.contains("{%") {
                environment
                    .add_template_owned(target, source.clone())
                    .with_context(|| {
                        let hint = mapping_hints::for_template(source).unwrap_or_default();
                        format!("dataset_columns: `{target}` is not valid Jinja{hint}")
                    })?;
                let variables = environment
                    .get_template(target)?
                    .undeclared_variables(false);
                Rule::Template(variables.into_iter().collect())
            } else if target == "label" && source.contains(',') {
                Rule::Columns(source.split(',').map(|it| it.trim().into()).collect())
            } else {
                Rule::Column(source.clone())
            };
            rules.push((target, rule));
        }
        Ok(Self {
            keep,
            rules,
            environment,
        })
    }

    /// The columns that the mapping produces.
    pub fn targets(&self) -> impl Iterator<Item = &'static str> {
        self.rules.iter().map(|(target, _)| *target)
    }

    /// The data set's columns that the mapping reads.
    pub fn inputs(&self) -> impl Iterator<Item = &String> {
        self.rules.iter().flat_map(|(_, rule)| match rule {
            Rule::Column(name) => vec![name],
            Rule::Columns(names) => names.iter().collect(),
            Rule::Template(names) => names.iter().collect(),
        })
    }

    /// The distinct [`Self::inputs`], without the names that Jinja itself defines.
    pub fn columns(&self) -> Vec<String> {
        let mut names = BTreeSet::from_iter(self.inputs().cloned());
        for (global, _) in self.environment.globals() {
            let is_named = |(_, rule): &(_, Rule)| matches!(rule, Rule::Column(it) if it == global);
            if !self.rules.iter().any(is_named) {
                names.remove(global);
            }
        }
        Vec::from_iter(names)
    }

    /// Whether no rule is a template.
    pub fn only_renames(&self) -> bool {
        (self.rules.iter()).all(|(_, rule)| matches!(rule, Rule::Column(_)))
    }

    /// The text before and after a column, if the first rule is a template that prints one column.
    pub fn frame(&self) -> Option<[String; 2]> {
        const CELL: &str = "\u{fffc}";
        let (target, rule) = self.rules.first()?;
        let [column] = <[String; 1]>::try_from(self.columns()).ok()?;
        let made = self.make(target, rule, &Fields::from_iter([(column, CELL.into())]));
        let parts = Vec::from_iter(made.ok()?.as_str()?.split(CELL).map(String::from));
        parts.try_into().ok()
    }

    /// Refuses a mapping that names a column which a data set's first row lacks.
    pub fn check(&self, fields: &Fields) -> Result<()> {
        for (target, rule) in &self.rules {
            if let Rule::Column(name) = rule
                && columns::find(fields, name)?.is_none()
            {
                ensure!(
                    !all_targets().contains(&name.as_str())
                        || columns::find(fields, target)?.is_none(),
                    "dataset_columns has the key `{target}` the wrong way round: write `{name}: \
                     {target}`. Its keys are among {}, and its values are your columns",
                    all_targets().join(", ")
                );
            }
        }
        for name in self.keep.iter().flatten() {
            ensure!(
                columns::find(fields, name)?.is_some(),
                "columns names `{name}`, but {}{}",
                columns::list(fields),
                did_you_mean(name, fields.keys().map(String::as_str)).unwrap_or_default()
            );
        }
        for (target, rule) in &self.rules {
            let names = match rule {
                Rule::Column(name) => std::slice::from_ref(name),
                Rule::Columns(names) => names,
                Rule::Template(_) => &[],
            };
            for name in names {
                ensure!(
                    columns::find(fields, name)?.is_some(),
                    "dataset_columns names `{name}`, but {}{}",
                    columns::list(fields),
                    mapping_hints::for_column(target, name, fields)
                );
            }
        }
        Ok(())
    }

    /// Adds the mapped columns to a row.
    pub fn apply(&self, fields: &mut Fields) -> Result<()> {
        if let Some(keep) = &self.keep {
            fields.retain(|key, _| keep.iter().any(|name| same_name(key, name)));
        }
        let made = self
            .rules
            .iter()
            .map(|(target, rule)| Ok((target.to_string(), self.make(target, rule, fields)?)));
        let made = made.collect::<Result<Vec<_>>>()?;
        fields.extend(made);
        Ok(())
    }

    /// The name of `target` in the user's own data, for error messages.
    pub fn source<'a>(&'a self, target: &'a str) -> &'a str {
        match self.rules.iter().find(|(name, _)| *name == target) {
            Some((_, Rule::Column(name))) => name,
            _ => target,
        }
    }

    fn make(&self, target: &str, rule: &Rule, fields: &Fields) -> Result<Value> {
        let get = |name: &String| {
            anyhow::Ok(
                columns::find(fields, name)?
                    .map(|key| &fields[key])
                    .filter(|v| !v.is_null()),
            )
        };
        let names = match rule {
            Rule::Column(name) => return Ok(get(name)?.cloned().unwrap_or_default()),
            Rule::Columns(names) => {
                let cell =
                    |name| Ok((String::clone(name), get(name)?.cloned().unwrap_or_default()));
                return names
                    .iter()
                    .map(cell)
                    .collect::<Result<Fields>>()
                    .map(Value::from);
            }
            Rule::Template(names) => names,
        };
        // A null is left undefined: a template may test for it, but cannot print it.
        let (mut variables, mut absent) = (Vec::new(), Vec::new());
        for name in names {
            match get(name)? {
                Some(value) if cell::is_bytes(value) => {
                    bail!(
                        "column `{name}`: expected text, found {}",
                        cell::describe(value)
                    )
                }
                Some(value) => variables.push((name, variable(value))),
                None if name == mapping_hints::ROW => {
                    let columns = fields.iter().map(|(key, value)| (key, variable(value)));
                    variables.push((name, minijinja::Value::from_pairs(columns)));
                }
                None => absent.push(format!("`{name}` is null or missing; ")),
            }
        }
        let template = self.environment.get_template(target)?;
        let text = template.render(minijinja::Value::from_pairs(variables));
        let cause = || {
            format!(
                "dataset_columns cannot make `{target}`: {}{}{}",
                absent.concat(),
                columns::list(fields),
                mapping_hints::for_variables(template.source(), fields).unwrap_or_default()
            )
        };
        Ok(text.with_context(cause)?.into())
    }
}

/// A column's value for a template, with the nulls and bytes inside it undefined.
fn variable(value: &Value) -> minijinja::Value {
    match value {
        _ if value.is_null() || cell::is_bytes(value) => minijinja::Value::UNDEFINED,
        Value::Array(items) => items.iter().map(variable).collect(),
        Value::Object(entries) => {
            minijinja::Value::from_pairs(entries.iter().map(|(key, value)| (key, variable(value))))
        }
        other => Serde(other).into(),
    }
}

/// Fails if `value` holds a null at any depth, which Jinja would print as the word `None`.
fn without_nulls(value: &minijinja::Value) -> Result<&minijinja::Value, minijinja::Error> {
    let null = || minijinja::Error::new(ErrorKind::UndefinedError, "a null cannot be printed");
    let is_map = match value.kind() {
        ValueKind::None => return Err(null()),
        ValueKind::Map => true,
        ValueKind::Seq | ValueKind::Iterable => false,
        _ => return Ok(value),
    };
    for item in value.try_iter()? {
        let item = if is_map { value.get_item(&item)? } else { item };
        if without_nulls(&item)?.is_undefined() {
            return Err(null());
        }
    }
    Ok(value)
}
