//! Compiles a model's chat templates, and renders conversations with them.

use anyhow::{Context, Result, bail, ensure};
use minijinja::value::Serde;
use minijinja::{Environment, State, Value};
use regex::Regex;
use serde_json::Map;

use super::flags::LossFlags;
use super::jinja::{BLOCK_EDGE, TEMPLATE_NAME, environment};
use super::message::{Conversation, unknown_role};
use super::placeholder::RenderedChat;
use super::probe::TemplateTraits;
use super::{parts, tools};

/// A model's chat templates.
pub struct Templates {
    pub default: ChatTemplate,
    tool_use: Option<ChatTemplate>,
}

impl Templates {
    /// Compiles the default and the `tool_use` template. `special` holds `bos_token` and the like,
    /// and `stops` the stop tokens of the generation config.
    pub fn new(
        default: String,
        tool_use: Option<String>,
        special: &Map<String, serde_json::Value>,
        stops: &[u32],
        tokenizer: &tokenizers::Tokenizer,
    ) -> Result<Self> {
        let compile = |source| {
            ChatTemplate::new(source, special, stops, tokenizer)
                .context("the chat template is not valid Jinja")
        };
        Ok(Self {
            default: compile(default)?,
            tool_use: tool_use.map(compile).transpose()?,
        })
    }

    /// Gives the templates `variables`, which a conversation's own override.
    pub fn set_variables(&mut self, variables: &Map<String, serde_json::Value>) {
        for template in std::iter::once(&mut self.default).chain(&mut self.tool_use) {
            for (name, value) in variables {
                template.environment.add_global(name.clone(), Serde(value));
            }
        }
    }

    pub fn for_conversation(&self, conversation: &Conversation) -> &ChatTemplate {
        match (&conversation.tools, &self.tool_use) {
            (Some(_), Some(template)) => template,
            _ => &self.default,
        }
    }

    /// The tokens with which any of the templates ends a reply.
    pub fn end_of_turn(&self) -> impl Iterator<Item = u32> {
        let templates = std::iter::once(&self.default).chain(&self.tool_use);
        templates.flat_map(|template| template.traits.end_of_turn.iter().copied())
    }
}

/// A compiled template.
pub struct ChatTemplate {
    source: String,
    environment: Environment<'static>,
    /// Whether the template marks the assistant's text with `{% generation %}`.
    pub(super) has_generation_blocks: bool,
    pub(super) traits: TemplateTraits,
}

impl ChatTemplate {
    fn new(
        source: String,
        special: &Map<String, serde_json::Value>,
        stops: &[u32],
        tokenizer: &tokenizers::Tokenizer,
    ) -> Result<Self> {
        // Jinja reads every line ending as a newline. A filter block stands in for the generation
        // tag, with the same handling of white space.
        let text = source.replace("\r\n", "\n").replace('\r', "\n");
        let opening = Regex::new(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})")?;
        let closing = Regex::new(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})")?;
        let has_generation_blocks = opening.is_match(&text);
        let text = opening.replace_all(&text, "${1}filter generation$2");
        let text = closing.replace_all(&text, "${1}endfilter$2").into_owned();

        let mut environment = environment()?;
        environment.add_filter("generation", |state: &State, text: String| {
            match state.lookup(BLOCK_EDGE) {
                Some(_) => [BLOCK_EDGE, &text, BLOCK_EDGE].concat(),
                None => text,
            }
        });
        for (role, token) in special {
            environment.add_global(role.clone(), Serde(token));
        }
        environment.add_template_owned(TEMPLATE_NAME, text)?;
        Ok(Self {
            traits: TemplateTraits::probe(&environment, special, stops, tokenizer)?,
            source,
            environment,
            has_generation_blocks,
        })
    }

    pub fn source(&self) -> &str {
        &self.source
    }

    /// Renders `conversation` with a generation prompt, from which the model writes the next reply.
    pub fn prompt(&self, conversation: Conversation) -> Result<RenderedChat> {
        let chat = self.open(conversation)?;
        let text = chat.render(chat.messages.len(), true)?;
        Ok(self.traits.markers.resolve(text, &mut []))
    }

    /// Renders `conversation` as it is, with no generation prompt.
    pub fn transcript(&self, conversation: Conversation) -> Result<RenderedChat> {
        let chat = self.open(conversation)?;
        let text = chat.render(chat.messages.len(), false)?;
        Ok(self.traits.markers.resolve(text, &mut []))
    }

    /// Like [`Self::prompt`], but a reply that ends `conversation` is left open for the model to
    /// continue, as with transformers' `continue_final_message`.
    pub fn continuation(&self, mut conversation: Conversation) -> Result<RenderedChat> {
        const END: &str = "~7306520~ ";
        const REMEDY: &str = "end the prompt with a user's message";
        let last = conversation.messages.last_mut();
        let Some(reply) = last.filter(|last| last["role"] == "assistant") else {
            return self.prompt(conversation);
        };
        let text = match &mut reply["content"] {
            serde_json::Value::Array(parts) => parts.last_mut().map(|part| &mut part["text"]),
            content => Some(content),
        };
        let Some(serde_json::Value::String(text)) = text else {
            bail!("the prompt's last message is a reply with no text to continue; {REMEDY}");
        };
        text.push_str(END);
        let chat = self.open(conversation)?;
        let mut text = chat.render(chat.messages.len(), false)?;
        let end = text.rfind(END.trim_end()).with_context(|| {
            format!("the chat template leaves out the reply that ends the prompt; {REMEDY}")
        })?;
        // A template that trims a reply would also have trimmed the end of its start.
        let keeps_spaces = text[end..].starts_with(END);
        text.truncate(if keeps_spaces {
            end
        } else {
            text[..end].trim_end().len()
        });
        Ok(self.traits.markers.resolve(text, &mut []))
    }

    /// Converts `conversation` to the form that this template reads, and escapes the markers in its
    /// text.
    pub(super) fn open(&self, mut conversation: Conversation) -> Result<PreparedChat<'_>> {
        ensure!(
            !conversation.messages.is_empty(),
            "the chat has no messages"
        );
        let (traits, has_images) = (&self.traits, conversation.images > 0);
        ensure!(
            !has_images || self.source.contains("image"),
            "the chat has images, which this chat template does not write; set chat_template_path \
             to one that does"
        );
        let messages = conversation.messages.iter_mut();
        for (index, (message, flags)) in messages.zip(&mut conversation.flags).enumerate() {
            self.adapt(message, flags, has_images)
                .with_context(|| format!("message {}", index + 1))?;
        }
        if has_images || traits.needs_parts {
            parts::expand(&mut conversation.messages, conversation.images);
        }

        let mut variables = conversation.variables;
        let is_global = |name| self.environment.globals().any(|(key, _)| key == name);
        for (name, own) in [("documents", None), ("tools", conversation.tools)] {
            if own.is_some() || !is_global(name) {
                variables.entry(name).or_insert(own.into());
            }
        }
        let variables = variables.into_iter().map(|(name, mut value)| {
            traits.markers.escape_all(&mut value);
            (name.into(), Serde(&value).into())
        });
        Ok(PreparedChat {
            template: self,
            values: (conversation.messages.iter())
                .map(|message| Serde(message).into())
                .collect(),
            messages: conversation.messages,
            flags: conversation.flags,
            variables: variables.collect(),
        })
    }

    fn adapt(
        &self,
        message: &mut serde_json::Value,
        flags: &mut LossFlags,
        has_images: bool,
    ) -> Result<()> {
        let traits = &self.traits;
        if let Some(role @ ("developer" | "ipython")) = message["role"].as_str() {
            ensure!(self.source.contains(role), unknown_role(role));
        }
        if !has_images {
            parts::join(message, traits.reads_parts);
        }
        tools::adapt(message, &traits.calls, &self.source)?;
        for (field, masked) in &mut flags.masked {
            let text = message[*field].as_str().unwrap_or_default();
            let escaped = |at| traits.markers.escape(&text[..at]).len();
            *masked = escaped(masked.start)..escaped(masked.end);
        }
        traits.markers.escape_all(message);
        Ok(())
    }
}

/// A conversation that is ready for its template. Markers in its text are escaped.
pub(super) struct PreparedChat<'t> {
    pub(super) template: &'t ChatTemplate,
    pub(super) messages: Vec<serde_json::Value>,
    pub(super) flags: Vec<LossFlags>,
    /// The messages as Jinja reads them.
    pub(super) values: Vec<Value>,
    variables: Vec<(Value, Value)>,
}

impl PreparedChat<'_> {
    pub(super) fn is_reply(&self, index: usize) -> bool {
        self.messages[index]["role"] == "assistant"
    }

    /// Renders the first `count` messages, followed by the start of a reply if `generation_prompt`
    /// is set.
    pub(super) fn render(&self, count: usize, generation_prompt: bool) -> Result<String> {
        self.render_with(&self.values[..count], generation_prompt, None)
    }

    /// Renders `messages` in place of the chat's own, with an optional extra Jinja `variable`.
    pub(super) fn render_with(
        &self,
        messages: &[Value],
        generation_prompt: bool,
        variable: Option<(&str, Value)>,
    ) -> Result<String> {
        let own = [
            ("messages", messages.iter().cloned().collect()),
            ("add_generation_prompt", generation_prompt.into()),
        ];
        let own = (own.into_iter().chain(variable)).map(|(name, value)| (name.into(), value));
        let variables = Value::from_pairs(self.variables.iter().cloned().chain(own));
        let template = self.template.environment.get_template(TEMPLATE_NAME)?;
        template
            .render(variables)
            .context("the chat template refuses this chat")
    }
}
