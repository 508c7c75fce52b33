//! Reads `reward_funcs`, whose entries may have commas of their own, as in `f(a=1, b=2)`.

use anyhow::{Result, ensure};
use serde_json::Value;

use ft_config::value::{SettingValue, is_none};

/// The entries of a list, or of text such as `a,f(x=1, y=2)` with or without brackets around it.
pub(super) fn parse(value: &Value) -> Result<Vec<String>> {
    let items = match value.as_str() {
        _ if is_none(value) => Vec::new(),
        Some(text) => {
            let inner = text.strip_prefix('[').and_then(|it| it.strip_suffix(']'));
            vec![inner.unwrap_or(text).to_owned()]
        }
        None => Vec::<String>::parse(value)?,
    };
    let (mut entries, mut entry, mut depth) = (Vec::new(), String::new(), 0);
    for item in items {
        let (mut quote, mut is_escaped) = (None, false);
        // YAML's `[a, f(x=1, y=2)]` arrives cut at every comma, so an open call goes on in the next item.
        for character in item.chars().chain([',']) {
            match (quote, character) {
                (Some(open), _) if character == open && !is_escaped => quote = None,
                (None, '\'' | '"') => quote = Some(character),
                (None, '(') => depth += 1,
                (None, ')') => depth -= 1,
                (None, ',') if depth == 0 => {
                    entries.push(unquoted(std::mem::take(&mut entry).trim()));
                    continue;
                }
                _ => {}
            }
            is_escaped = character == '\\' && !is_escaped;
            entry.push(character);
        }
        ensure!(
            quote.is_none(),
            "`{item}` has a quote that is not closed. In a YAML list, put each entry on a line of its own"
        );
    }
    entry.pop();
    ensure!(depth == 0, "the parentheses of `{entry}` do not match");
    entries.retain(|entry| !entry.is_empty());
    Ok(entries)
}

fn unquoted(entry: &str) -> String {
    match entry.starts_with(['"', '\'']) {
        true => serde_saphyr::from_str(entry).unwrap_or_else(|_| entry.to_owned()),
        false => entry.to_owned(),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn only_commas_between_entries_separate_them() {
        let call = r"f(p='\d{1,3}\), \'',n=2)";
        for value in [
            json!(format!("a.b,{call}")),
            json!(format!("[a.b, {call}]")),
            json!(json!(["a.b", call]).to_string()),
            json!(["a.b", call]),
            json!(["a.b", r"f(p='\d{1,3}\), \''", "n=2)"]),
        ] {
            assert_eq!(parse(&value).unwrap(), ["a.b", call], "{value}");
        }
        assert!(parse(&json!("[]")).unwrap().is_empty());
        for value in [json!("f(a=1"), json!("f)"), json!(["f(p='a", "b')"])] {
            assert!(parse(&value).is_err(), "{value}");
        }
    }
}
