//! Tells what each entry of `reward_funcs` stands for. It needs no Python.

use anyhow::{Context, Result, bail};

use super::{accuracy::Accuracy, call::RewardCall, rule::Rule};
use ft_config::{BadConfig, spelling::did_you_mean};

pub struct RewardEntry {
    /// The name in metrics. A Python function's is known once it is imported.
    pub name: Option<String>,
    pub call: RewardCall,
    pub kind: RewardKind,
}

pub enum RewardKind {
    Rule(Rule),
    Accuracy(Accuracy),
    Python,
}

impl RewardEntry {
    pub fn parse_all(entries: &[String]) -> Result<Vec<Self>> {
        let parse = |it: &String| Self::parse(it).with_context(|| format!("reward_funcs: `{it}`"));
        (entries.iter().map(parse).collect::<Result<_>>()).map_err(BadConfig::mark)
    }

    fn parse(entry: &str) -> Result<Self> {
        let mut call = RewardCall::parse(entry)?;
        let built_in = || Rule::NAMES.into_iter().chain(Accuracy::NAMES);
        if let Some(name) = call.function.strip_prefix("trl.rewards.")
            && built_in().any(|it| it == name)
        {
            call.function = name.into();
        }
        let (name, function) = (call.take::<String>("name")?, call.function.clone());
        let (kind, usual) = if let Some(rule) = Rule::of(&mut call)? {
            let usual = rule.metric_name();
            (RewardKind::Rule(rule), usual)
        } else if let Some(accuracy) = Accuracy::of(&mut call)? {
            let usual = accuracy.metric_name();
            (RewardKind::Accuracy(accuracy), usual)
        } else if is_python_path(&function) {
            let kind = RewardKind::Python;
            return Ok(Self { name, call, kind });
        } else if function.contains('/') && !function.contains(".py") {
            bail!("this names a model, and not a function: give it as `reward_model_name_or_path`");
        } else {
            let advice = did_you_mean(&function, built_in()).unwrap_or_else(|| {
                format!(
                    ". Name a Python function as module.function, such as rewards.my_reward for \
                     my_reward in rewards.py, or use one of {}",
                    Vec::from_iter(built_in()).join(", ")
                )
            });
            bail!("there is no such reward{advice}");
        };
        call.finish()?;
        let name = name.or(usual.map(String::from)).or(Some(function));
        Ok(Self { name, call, kind })
    }

    /// The module that holds a Python function.
    pub fn module(&self) -> Option<&str> {
        let (module, _) = self.call.function.rsplit_once('.')?;
        Some(module)
    }
}

fn is_python_path(path: &str) -> bool {
    let is_name = |part: &str| {
        !part.is_empty() && (part.chars()).all(|it| it.is_alphanumeric() || "_-".contains(it))
    };
    path.contains('.') && !path.ends_with(".py") && path.split('.').all(is_name)
}
