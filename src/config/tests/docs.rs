//! Keeps the tables of `docs/reference/settings.md` true.

use std::fs;
use std::path::Path;

use super::*;
use crate::config::unsupported::{Allowed, HARMLESS, REFUSED};

const MARKER: &str =
    "<!-- What follows is generated: FT_UPDATE_DOCS=1 cargo test --lib the_docs_list -->\n";

fn code<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let names: Vec<_> = names.into_iter().map(|name| format!("`{name}`")).collect();
    names.join(", ")
}

fn tables() -> String {
    let entry_keys = DatasetEntry::keys::<DatasetEntry>();
    let mut sections: Vec<_> = Settings::describe().collect();
    let data = sections.iter().position(|(name, _)| *name == "Data");
    sections.insert(
        data.unwrap() + 1,
        (
            entry_keys[0].section,
            entry_keys.iter().map(Key::describe).collect(),
        ),
    );

    let mut text = "\n## Keys\n".to_owned();
    for (section, keys) in sections {
        text += &format!("\n### {section}\n\n| Key | Default | Meaning |\n|---|---|---|\n");
        for key in keys {
            text += &format!(
                "| `{}` | {} | {}{} |\n",
                key.name,
                code(key.default.as_deref()),
                key.help,
                Settings::trainer_notes(key.name).map_or(String::new(), |it| format!(" {it}"))
            );
        }
    }
    text += "\n## Accepted keys\n\nThese keys of TRL cannot change the result here. They take any value and do nothing.\n";
    text += "\n| About | Keys |\n|---|---|\n";
    for (about, names) in HARMLESS {
        text += &format!("| {about} | {} |\n", code(names.split_whitespace()));
    }
    text += "\n## Refused keys\n\nThese would change the result and are not supported.\n";
    text += "\n| Keys | Accepted when unset, or | Here |\n|---|---|---|\n";
    for refused in REFUSED {
        let allowed = match refused.unless {
            Allowed::Off => "false, 0 or empty".to_owned(),
            Allowed::On => "true".to_owned(),
            Allowed::Words(words) => code(words.iter().copied()),
            Allowed::Without(names) => format!("without {}", code(names.iter().copied())),
        };
        text += &format!(
            "| {} | {allowed} | {} |\n",
            code(refused.names.split_whitespace()),
            refused.remedy
        );
    }
    text
}

#[test]
fn the_docs_list_every_key() {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("docs/reference/settings.md");
    let page = fs::read_to_string(&path).unwrap().replace("\r\n", "\n");
    let (prose, _) = page.split_once(MARKER).unwrap();
    let current = format!("{prose}{MARKER}{}", tables());
    if std::env::var_os("FT_UPDATE_DOCS").is_some() {
        return fs::write(&path, current).unwrap();
    }
    assert!(
        page == current,
        "docs/reference/settings.md is stale: run this test with FT_UPDATE_DOCS=1"
    );
}
