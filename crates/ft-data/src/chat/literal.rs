//! Reads the values in a model's tool calls: JSON, and its Python and Gemma 4 dialects.

use serde_json::{Map, Value};

/// The token that Gemma 4 puts on both sides of a string, in which nothing is escaped.
const GEMMA_QUOTE: &str = "<|\"|>";

/// The deepest nesting that is read, so that no reply can overflow the stack.
const MAX_DEPTH: usize = 64;

/// A position in a model's reply. A method that returns `None` may leave it anywhere.
#[derive(Clone, Copy)]
pub struct Cursor<'t> {
    pub rest: &'t str,
}

impl<'t> Cursor<'t> {
    /// Skips white space and `text`, or does not move.
    pub fn eat(&mut self, text: &str) -> Option<()> {
        self.rest = self.rest.trim_start().strip_prefix(text)?;
        Some(())
    }

    /// The text before the next `end`, which is skipped too.
    pub fn until(&mut self, end: &str) -> Option<&'t str> {
        let (text, rest) = self.rest.split_once(end)?;
        self.rest = rest;
        Some(text)
    }

    /// A name or a number, without quotes.
    pub fn word(&mut self) -> Option<&'t str> {
        let text = self.rest.trim_start();
        let is_part = |c: char| c.is_alphanumeric() || "_-.+$".contains(c);
        let word;
        (word, self.rest) = text.split_at(text.find(|c| !is_part(c)).unwrap_or(text.len()));
        (!word.is_empty()).then_some(word)
    }

    pub fn value(&mut self) -> Option<Value> {
        self.nested(0)
    }

    /// Reads `key=value` pairs with commas between them, and the `)` that ends them.
    pub fn keyword_arguments(&mut self) -> Option<Map<String, Value>> {
        self.fields("=", ")", 0)
    }

    fn nested(&mut self, depth: usize) -> Option<Value> {
        if depth > MAX_DEPTH {
            return None;
        }
        if self.eat("{").is_some() {
            return self.fields(":", "}", depth).map(Value::Object);
        }
        for (open, close) in [("[", "]"), ("(", ")")] {
            if self.eat(open).is_some() {
                return self.items(close, |it| it.nested(depth + 1));
            }
        }
        if self.is_at_string() {
            return self.string().map(Value::String);
        }
        match self.word()? {
            "True" => Some(true.into()),
            "False" => Some(false.into()),
            "None" => Some(Value::Null),
            word => serde_json::from_str(word).ok(),
        }
    }

    fn fields(&mut self, assign: &str, close: &str, depth: usize) -> Option<Map<String, Value>> {
        self.items(close, |cursor| {
            let key = match cursor.is_at_string() {
                true => cursor.string().filter(|_| cursor.eat(assign).is_some())?,
                // Gemma 4 writes any key bare, even one with spaces.
                false => cursor.until(assign)?.trim().to_owned(),
            };
            Some((key, cursor.nested(depth + 1)?))
        })
    }

    fn items<T, C: FromIterator<T>>(
        &mut self,
        close: &str,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<C> {
        let mut items = Vec::new();
        while self.eat(close).is_none() {
            items.push(item(self)?);
            if self.eat(",").is_none() {
                self.eat(close)?;
                break;
            }
        }
        Some(C::from_iter(items))
    }

    fn is_at_string(&self) -> bool {
        let text = self.rest.trim_start();
        text.starts_with(['"', '\'']) || text.starts_with(GEMMA_QUOTE)
    }

    fn string(&mut self) -> Option<String> {
        if self.eat(GEMMA_QUOTE).is_some() {
            return self.until(GEMMA_QUOTE).map(String::from);
        }
        // The string is respelt as strict JSON, whose reader then decodes the escapes.
        let mut characters = self.rest.trim_start().chars();
        let (quote, mut json) = (characters.next()?, String::from('"'));
        loop {
            match characters.next()? {
                c if c == quote => break,
                '\\' => match characters.next()? {
                    '\'' => json.push('\''),
                    escaped => json.extend(['\\', escaped]),
                },
                c @ ('"' | ..' ') => json += &format!("\\u{:04x}", c as u32),
                c => json.push(c),
            }
        }
        self.rest = characters.as_str();
        serde_json::from_str(&(json + "\"")).ok()
    }
}
