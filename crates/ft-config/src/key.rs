//! The declaration of a setting, from which parsing, printing and the docs all follow.

use anyhow::Result;
use serde_json::Value;

/// One setting of the struct `S`.
pub struct Key<S> {
    pub name: &'static str,
    pub section: &'static str,
    pub help: &'static str,
    pub arity: Arity,
    pub choices: &'static [&'static str],
    pub set: fn(&mut S, &Value) -> Result<()>,
    pub get: fn(&S) -> Value,
    /// Whether the value is an implied default, which must not be written back as if the user had
    /// given it.
    pub is_implied: fn(&S) -> bool,
}

/// A key, as the help and the docs show it.
pub struct Description {
    /// The key's name.
    pub name: &'static str,
    /// The key's default, unless that is unset or empty.
    pub default: Option<String>,
    /// A one-line description of the key.
    pub help: &'static str,
    /// Every value that the key takes, if there are few.
    pub choices: &'static [&'static str],
}

impl<S: Default> Key<S> {
    pub fn describe(&self) -> Description {
        self.describe_in(&S::default())
    }

    /// The key, with its value in `defaults` as its default.
    pub fn describe_in(&self, defaults: &S) -> Description {
        let default = match (self.get)(defaults) {
            Value::String(text) => Some(text).filter(|text| !text.is_empty()),
            Value::Number(number) => Some(number.to_string()),
            Value::Bool(switch) => Some(switch.to_string()),
            _ => None,
        };
        Description {
            name: self.name,
            default,
            help: self.help.trim(),
            choices: self.choices,
        }
    }
}

/// How many words follow `--key` on the command line.
#[derive(Clone, Copy, PartialEq)]
pub enum Arity {
    /// A boolean: no word, or one.
    Switch,
    One,
    Many,
}

/// The numbers that a setting may take.
pub struct ValueRange {
    pub contains: fn(f64) -> bool,
    pub description: &'static str,
}

impl ValueRange {
    pub fn check(&self, value: &Value) -> Result<()> {
        let fits = value.as_f64().is_none_or(self.contains);
        anyhow::ensure!(fits, "must be {}, not {value}", self.description);
        Ok(())
    }
}

const fn range(description: &'static str, contains: fn(f64) -> bool) -> ValueRange {
    ValueRange {
        contains,
        description,
    }
}

/// The largest count. It is far above real use, and low enough that multiplying two counts cannot
/// overflow.
const LARGEST: f64 = 1e9;

pub const COUNT: ValueRange = range("from 1 to 1000000000", |x| (1.0..=LARGEST).contains(&x));
pub const COUNT_OR_UNSET: ValueRange = range("from 1 to 1000000000, or -1", |x| {
    x == -1.0 || (COUNT.contains)(x)
});
pub const POSITIVE: ValueRange = range("above 0", |x| x > 0.0);
pub const NOT_NEGATIVE: ValueRange = range("0 or more", |x| x >= 0.0);
/// Positive numbers that f32 can hold, for the optimiser, which computes in f32.
pub const SINGLE: ValueRange = range("from 1e-37 to 1e37", |x| (1e-37..=1e37).contains(&x));
pub const BELOW_ONE: ValueRange = range("0 or more, and below 1", |x| (0.0..1.0).contains(&x));
pub const UP_TO_ONE: ValueRange = range("from 0 to 1", |x| (0.0..=1.0).contains(&x));
pub const COUNT_OR_SHARE: ValueRange =
    range("a whole number, or a fraction between 0 and 1", |x| {
        (0.0..1.0).contains(&x) || (x.fract() == 0.0 && (COUNT.contains)(x))
    });

/// Declares a struct of settings, its `Default`, and its table of [`Key`]s.
///
/// Each line reads `name: Type = default, RANGE;` under a doc comment, which is also its help.
/// Fields after the sections hold further structs of settings.
#[macro_export]
macro_rules! keys {
    (
        $(#[$attribute:meta])*
        pub struct $name:ident {
            $($section:literal {$(
                $(#[doc = $help:literal])+
                $key:ident: $kind:ty = $default:expr $(, $range:expr)?;
            )+})+
            $(#[doc = $part_help:literal] $part:ident: $part_kind:ty;)*
        }
    ) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, PartialEq)]
        pub struct $name {
            $($($(#[doc = $help])+ pub $key: $kind,)+)+
            $(#[doc = $part_help] pub $part: $part_kind,)*
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($($key: $default,)+)+ $($part: Default::default(),)* }
            }
        }

        keys!(@holds $name, $name);
        $(keys!(@holds $name, $part_kind, $part);)*

        impl $name {
            /// This struct's keys, as accessors on the struct `S` that contains it.
            pub fn keys<S>() -> Vec<$crate::key::Key<S>>
            where
                S: AsRef<Self> + AsMut<Self>,
            {
                use $crate::{key::Key, value::SettingValue};
                vec![$($(Key {
                    name: stringify!($key),
                    section: $section,
                    help: concat!($($help),+),
                    arity: <$kind as SettingValue>::ARITY,
                    choices: <$kind as SettingValue>::CHOICES,
                    set: |settings: &mut S, value| {
                        let parsed = <$kind as SettingValue>::parse(value)?;
                        $($range.check(&parsed.write())?;)?
                        settings.as_mut().$key = parsed;
                        Ok(())
                    },
                    get: |settings: &S| settings.as_ref().$key.write(),
                    is_implied: |settings: &S| settings.as_ref().$key.is_implied(),
                },)+)+]
            }
        }
    };
    (@holds $whole:ty, $part:ty $(, $field:ident)?) => {
        impl AsRef<$part> for $whole {
            fn as_ref(&self) -> &$part {
                &(*self)$(.$field)?
            }
        }

        impl AsMut<$part> for $whole {
            fn as_mut(&mut self) -> &mut $part {
                &mut (*self)$(.$field)?
            }
        }
    };
}
pub use crate::keys;
