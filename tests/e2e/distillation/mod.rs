//! `ft distillation`.

mod parity;
mod teachers;

use serde_json::Value;

use crate::on_policy_parity::sandbox_for;
use crate::support::{Sandbox, fixture, json_lines, read_text};

/// The runs of TRL that `scripts/fixtures/distillation.py` recorded.
fn cases() -> Vec<Value> {
    json_lines(&read_text(fixture("models/distillation.jsonl")))
}

fn case(name: &str) -> Value {
    let name = format!("distillation_{name}");
    cases().into_iter().find(|it| it["name"] == *name).unwrap()
}

fn sandbox(name: &str) -> Sandbox {
    sandbox_for(&case(name))
}
