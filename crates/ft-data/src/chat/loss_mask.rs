//! Renders a chat for training, and finds the bytes of it that have a loss.
//!
//! One rule holds under every template: a trained reply is in the loss mask in full, no other
//! message is, and the reply ends in a stop token. Each chat is checked against this rule. Text
//! that the template drops is restored from another rendering, or the chat is refused.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::flags::LossFlags;
use super::message::Conversation;
use super::placeholder::RenderedChat;
use super::plain::PlainChat;
use super::template::{ChatTemplate, PreparedChat};
use super::tools::calls_tools;
use super::trace::{Segment, SegmentKind, Trace, Tracer};
use crate::row::cell::is_filled;

const TOOLS_REMEDY: &str = "set chat_template_path to one that does, or \
                            drop_unwritten_tools=true to train without them";

/// Which parts of a chat have a loss, and what its template may leave out.
#[derive(Clone, Copy, Default)]
pub struct LossTargets {
    /// The number of leading messages that are the prompt, and have no loss.
    pub prompt: usize,
    pub assistant_only: bool,
    /// Whether the template may leave out reasoning.
    pub drop_reasoning: bool,
    /// Whether the template may leave out tools, tool calls and their results.
    pub drop_tools: bool,
}

/// A chat's text and its loss mask.
pub struct MaskedChat {
    pub rendered: RenderedChat,
    /// The byte ranges that have a loss, in order. `None` means the whole text.
    pub spans: Option<Vec<Range<usize>>>,
}

/// Renders `conversation` with `template`, and finds the bytes that have a loss.
pub fn render_with_loss_mask(
    template: &ChatTemplate,
    mut conversation: Conversation,
    mut targets: LossTargets,
) -> Result<MaskedChat> {
    let has_calls = conversation.messages.iter().any(calls_tools);
    let loses_calls = has_calls && !template.traits.calls.is_written();
    if loses_calls && targets.drop_tools {
        let is_kept = |message: &Value| match calls_tools(message) {
            true => is_filled(&message["content"]),
            false => message["role"] != "tool",
        };
        let prompt = conversation.messages[..targets.prompt].iter();
        targets.prompt = prompt.filter(|message| is_kept(message)).count();
        conversation.retain(is_kept);
    }
    let has_tools = conversation.tools.is_some();
    let chat = template.open(conversation)?;
    let text = match chat.render(chat.messages.len(), false) {
        Err(error) if loses_calls && !targets.drop_tools => Err(error.context(format!(
            "the chat template does not write tool calls; {TOOLS_REMEDY}"
        ))),
        text => text,
    }?;
    if has_tools && !targets.drop_tools {
        let without = chat.render_with(&chat.values, false, Some(("tools", ().into())));
        ensure!(
            without.ok().as_ref() != Some(&text),
            "the chat template does not write the row's tools; {TOOLS_REMEDY}"
        );
    }

    // If any message has a flag, the loss is chosen by turn: replies by default, and otherwise as
    // each flag says.
    let has_flags = chat.flags[targets.prompt..].iter().any(LossFlags::is_set);
    let plain = PlainChat::find(&chat, &text).filter(|_| !has_flags);
    let quick = plain.and_then(|plain| match (targets.assistant_only, targets.prompt) {
        (true, prompt) => plain.replies(prompt).map(Some),
        (false, 0) => Some(None),
        (false, prompt) if prompt == chat.messages.len() => Some(Some(Vec::new())),
        (false, prompt) => plain.completion(prompt).map(|span| Some(vec![span])),
    });
    let (text, mut spans) = match quick {
        Some(spans) => (text, spans),
        None => {
            MaskBuilder::new(&chat, &text, targets)?.finish(targets.assistant_only || has_flags)?
        }
    };
    let rendered = (template.traits.markers).resolve(text, spans.as_deref_mut().unwrap_or(&mut []));
    Ok(MaskedChat { rendered, spans })
}

/// Restores what the template dropped from one chat's [`Trace`], and reads the loss mask from that
/// trace.
struct MaskBuilder<'c> {
    chat: &'c PreparedChat<'c>,
    targets: LossTargets,
    tracer: Tracer<'c>,
    trace: Trace,
    /// The generation prompt that last followed a user's text. It seldom varies within a chat, so
    /// caching it saves a rendering for each reply.
    header: Option<String>,
}

impl<'c> MaskBuilder<'c> {
    fn new(chat: &'c PreparedChat<'c>, text: &str, targets: LossTargets) -> Result<Self> {
        let (tracer, trace) = Tracer::new(chat, text)?;
        Ok(Self {
            chat,
            targets,
            tracer,
            trace,
            header: None,
        })
    }

    /// Returns the text, still with placeholders, and the byte ranges that have a loss.
    fn finish(mut self, by_turn: bool) -> Result<(String, Option<Vec<Range<usize>>>)> {
        let count = self.chat.messages.len();
        self.restore_inputs()?;
        for index in 0..count {
            self.check_written(index)
                .with_context(|| format!("message {}", index + 1))?;
        }
        let prompt = self.targets.prompt;
        let spans = if by_turn {
            let mut spans = Vec::new();
            for index in (prompt..count)
                .filter(|&index| self.has_loss(index))
                .collect::<Vec<_>>()
            {
                let own = self.spans_of(index);
                spans.extend(own.with_context(|| format!("message {}", index + 1))?);
            }
            spans.sort_by_key(|span| span.start);
            Some(spans)
        } else if prompt == count {
            Some(Vec::new())
        } else if prompt > 0 {
            let completion = self.start_of(prompt)?..self.trace.text.len();
            Some(vec![completion])
        } else {
            None
        };
        Ok((self.trace.text, spans))
    }

    /// Whether message `index` has a loss, when the loss is chosen by turn.
    fn has_loss(&self, index: usize) -> bool {
        let (is_reply, flag) = (self.chat.is_reply(index), self.chat.flags[index].train);
        let is_allowed = index >= self.targets.prompt && (is_reply || !self.targets.assistant_only);
        is_allowed && flag.unwrap_or(is_reply)
    }

    /// The first segment of message `index` that must be in `trace` and is not.
    fn lost(&self, trace: &Trace, index: usize) -> Option<&Segment> {
        let (is_reply, has_loss) = (self.chat.is_reply(index), self.has_loss(index));
        let is_tool = self.chat.messages[index]["role"] == "tool";
        self.tracer.segments_of(index).find_map(|number| {
            let segment = &self.tracer.segments[number];
            let is_needed = match segment.kind {
                SegmentKind::Reasoning => has_loss && !self.targets.drop_reasoning,
                SegmentKind::Call => !self.targets.drop_tools,
                SegmentKind::Text if is_tool => !self.targets.drop_tools,
                SegmentKind::Text => has_loss || !is_reply,
            };
            let is_same = |bytes: Range<usize>| {
                let [written, given] = [&trace.text[bytes], &segment.text];
                written == given || written.split_whitespace().eq(given.split_whitespace())
            };
            let is_written = (trace.inner(number)).is_some_and(|it| !is_reply || is_same(it));
            (is_needed && !is_written).then_some(segment)
        })
    }

    /// Restores a system message that the template writes only into a generation prompt, as
    /// Mistral's do. The last reply is then trained on the prompt that it would be generated from.
    fn restore_inputs(&mut self) -> Result<()> {
        let (chat, count) = (self.chat, self.chat.messages.len());
        let mut replies = (0..count).rev().filter(|&index| chat.is_reply(index));
        let Some(last) = replies.next() else {
            return Ok(());
        };
        let is_lost = |index| !chat.is_reply(index) && self.lost(&self.trace, index).is_some();
        if (0..last).any(is_lost)
            && let Some(prompt) = self.tracer.prompt_for(last)?
        {
            let earlier = replies
                .next()
                .map(|index| self.tracer.segments_of(index).end);
            let [start, end] = [earlier.unwrap_or(0), self.tracer.segments_of(last).start]
                .map(|segments| self.trace.last_shared(&prompt, segments));
            if let Some(text) = prompt.text.get(start[1]..end[1]) {
                self.trace.replace(start[0]..end[0], text);
            }
        }
        Ok(())
    }

    /// Fails unless all of message `index` is rendered or can be restored and, if it is a trained
    /// reply, it ends in a stop token.
    fn check_written(&mut self, index: usize) -> Result<()> {
        let is_trained_reply = self.chat.is_reply(index) && self.has_loss(index);
        if is_trained_reply && self.lost(&self.trace, index).is_some() {
            self.restore_reply(index)?;
        }
        let role = &self.chat.messages[index]["role"];
        match self.lost(&self.trace, index).map(|segment| segment.kind) {
            None if is_trained_reply => self.end_of(index).map(drop),
            None => Ok(()),
            Some(SegmentKind::Reasoning) => bail!(
                "the chat template does not write its reasoning; set chat_template_path to one that \
                 does, or drop_unwritten_reasoning=true to train without it"
            ),
            Some(SegmentKind::Call) => {
                bail!("the chat template does not write its tool calls; {TOOLS_REMEDY}")
            }
            Some(SegmentKind::Text) if role == "tool" => {
                bail!("the chat template does not write tool results; {TOOLS_REMEDY}")
            }
            Some(SegmentKind::Text) => bail!(
                "the chat template does not write all the text of this {role} turn; set \
                 chat_template_path to one that does, or move the text to a turn that it writes"
            ),
        }
    }

    /// Restores reply `index` from a rendering of the chat that ends with it. Many templates strip
    /// reasoning from earlier turns, and some from the last one too, since they are written for
    /// inference.
    fn restore_reply(&mut self, index: usize) -> Result<()> {
        for hides_reasoning in [false, true] {
            let Some(other) = self.tracer.ending_with(index, hides_reasoning)? else {
                continue;
            };
            if self.lost(&other, index).is_some() {
                continue;
            }
            let earlier = self.tracer.segments_of(index).start;
            let [start, other_start] = self.trace.last_shared(&other, earlier);
            let end = self.end_of(index)?.start;
            let other_end = (self.text_end(&other, index))
                .and_then(|from| self.chat.template.traits.stop.find_at(&other.text, from))
                .map_or(other.text.len(), |stop| stop.start());
            if let Some(text) = other
                .text
                .get(other_start..other_end)
                .filter(|_| start <= end)
            {
                self.trace.replace(start..end, text);
                break;
            }
        }
        Ok(())
    }

    /// Where the last segment of message `index` ends in `trace`.
    fn text_end(&self, trace: &Trace, index: usize) -> Option<usize> {
        let places = self
            .tracer
            .segments_of(index)
            .filter_map(|it| trace.outer(it));
        places.map(|place| place.end).max()
    }

    /// Where message `index` starts: after as much of its generation prompt as the trace has.
    ///
    /// Only what follows the previous message is compared, since a template may rewrite the turns
    /// before that once others follow them.
    fn start_of(&mut self, index: usize) -> Result<usize> {
        let previous = index.checked_sub(1);
        let previous_end = previous.and_then(|index| self.text_end(&self.trace, index));
        let follows_user = previous.is_some_and(|it| self.chat.messages[it]["role"] == "user");
        let text = &self.trace.text;
        if let (true, Some(end), Some(header)) = (follows_user, previous_end, &self.header)
            && let Some(rest) = text[end..].trim_start().strip_prefix(header)
        {
            return Ok(text.len() - rest.len());
        }
        let earlier = self.tracer.segments_of(index).start;
        let Some(prompt) = self.tracer.prompt_for(index)? else {
            // Most templates cannot render a chat with no messages.
            let from = previous_end.unwrap_or(0);
            let header = &self.chat.template.traits.header;
            let mut own = self.trace.tags_from(from).filter(|&(_, it)| it >= earlier);
            let limit = own.next().map_or(text.len(), |(start, _)| start);
            let found = text[from..limit]
                .find(header)
                .filter(|_| !header.is_empty());
            return Ok(found.map_or(limit, |at| from + at + header.len()));
        };
        let [from, prompt_from] = self.trace.last_shared(&prompt, earlier);
        let header = &prompt.text[prompt_from..];
        if follows_user && previous_end == Some(from) && !header.trim().is_empty() {
            self.header = Some(header.trim_start().into());
        }
        Ok(from + shared_length(header, &text[from..]))
    }

    /// The stop token of reply `index`. One is added if the template leaves the last reply open.
    fn end_of(&mut self, index: usize) -> Result<Range<usize>> {
        let from = match self.text_end(&self.trace, index) {
            Some(end) => end,
            None => self.start_of(index)?,
        };
        let later = self.tracer.segments_of(index).end;
        let next = self.trace.tags_from(from).find(|&(_, it)| it >= later);
        let (traits, text) = (&self.chat.template.traits, &mut self.trace.text);
        let limit = next.map_or(text.len(), |(start, _)| start);
        if let Some(stop) = traits.stop.find_at(&text[..limit], from) {
            return Ok(stop.range());
        }
        let is_last = index + 1 == self.chat.messages.len();
        let stop = &traits.last_stop[usize::from(calls_tools(&self.chat.messages[index]))];
        let stop = stop.as_ref().filter(|_| is_last).context(
            "the chat template does not end this reply with a stop token, so the model would not \
             learn to stop; set chat_template_path to one that writes {{ eos_token }} after each reply",
        )?;
        text.push_str(stop);
        Ok(text.len() - stop.len()..text.len())
    }

    /// The byte ranges of message `index` that have a loss.
    fn spans_of(&mut self, index: usize) -> Result<Vec<Range<usize>>> {
        let mut spans = match self.chat.is_reply(index) {
            true => {
                let whole = self.start_of(index)?..self.end_of(index)?.end;
                self.generation_blocks(index, &whole).unwrap_or(vec![whole])
            }
            false => Vec::from_iter(self.input_span(index)),
        };
        let own = self.tracer.segments_of(index);
        let is_covered = |number: usize| {
            self.is_optional(number)
                || (self.trace.inner(number)).is_none_or(|it| covers(&spans, &it))
        };
        let has_others = |span: &Range<usize>| {
            let mut inside = self
                .trace
                .tags_from(span.start)
                .take_while(|it| it.0 < span.end);
            inside.any(|(_, number)| !own.contains(&number))
        };
        ensure!(
            own.clone().all(is_covered) && !spans.iter().any(has_others),
            "the chat template mixes this turn with another, so it cannot be learnt alone; set \
             chat_template_path to one that keeps them apart, or marks the assistant's text with \
             {{% generation %}}"
        );
        for masked in self.masked(index)? {
            let parts = |span: Range<usize>| {
                [
                    span.start..span.end.min(masked.start),
                    span.start.max(masked.end)..span.end,
                ]
            };
            spans = spans
                .into_iter()
                .flat_map(parts)
                .filter(|it| !it.is_empty())
                .collect();
        }
        Ok(spans)
    }

    /// Whether a segment of a trained reply may stay out of the loss mask.
    fn is_optional(&self, segment: usize) -> bool {
        self.targets.drop_reasoning && self.tracer.segments[segment].kind == SegmentKind::Reasoning
    }

    /// The `{% generation %}` blocks within the `whole` of reply `index`, if they cover all of its
    /// text.
    fn generation_blocks(&self, index: usize, whole: &Range<usize>) -> Option<Vec<Range<usize>>> {
        let blocks = &self.trace.blocks;
        let first = blocks.partition_point(|block| block.end <= whole.start);
        let mut spans: Vec<_> = (blocks[first..].iter())
            .take_while(|block| block.start < whole.end)
            .map(|block| block.start.max(whole.start)..block.end.min(whole.end))
            .collect();
        let mut needed = (self.tracer.segments_of(index))
            .filter(|&number| !self.is_optional(number))
            .filter_map(|number| self.trace.inner(number));
        let holds_all = needed.all(|bytes| covers(&spans, &bytes));
        spans.last_mut().filter(|_| holds_all)?.end = whole.end;
        Some(spans)
    }

    /// The byte range of a user's or a tool's turn that is flagged to have a loss, with its stop
    /// token.
    fn input_span(&self, index: usize) -> Option<Range<usize>> {
        let start = self
            .tracer
            .segments_of(index)
            .find_map(|it| self.trace.outer(it))?
            .start;
        let (text, end) = (&self.trace.text, self.text_end(&self.trace, index)?);
        let stop = self.chat.template.traits.stop.find_at(text, end);
        let stop = stop.filter(|stop| text[end..stop.start()].trim().is_empty());
        Some(start..stop.map_or(end, |stop| stop.end()))
    }

    /// The bytes of message `index` that its flags exclude.
    fn masked(&self, index: usize) -> Result<Vec<Range<usize>>> {
        let (text, mut masked) = (&self.trace.text, Vec::new());
        for (field, bytes) in &self.chat.flags[index].masked {
            for number in self.tracer.segments_of(index) {
                let Segment { bytes: own, .. } = &self.tracer.segments[number];
                let overlaps = bytes.start < own.end && own.start < bytes.end;
                let is_meant = overlaps && self.tracer.segments[number].field == *field;
                let Some((inner, outer)) = (self.trace.inner(number))
                    .zip(self.trace.outer(number))
                    .filter(|_| is_meant)
                else {
                    continue;
                };
                ensure!(
                    inner.len() == own.len(),
                    "the chat template changes its text, so flags on parts of it cannot be followed; \
                     flag the whole message"
                );
                // A space before the segment is part of its first token.
                let start = match bytes.start.checked_sub(own.start + 1) {
                    Some(offset) => inner.start + offset + 1,
                    None => text[..outer.start].trim_end_matches(' ').len(),
                };
                masked.push(start..inner.start + bytes.end.min(own.end) - own.start);
            }
        }
        Ok(masked)
    }
}

fn covers(spans: &[Range<usize>], bytes: &Range<usize>) -> bool {
    (spans.iter()).any(|span| span.start <= bytes.start && bytes.end <= span.end)
}

/// The length of the common prefix of `header` and `text`, shortened so that it does not end inside
/// a `<...>` marker.
fn shared_length(header: &str, text: &str) -> usize {
    let pairs = header.bytes().zip(text.bytes());
    let shared = &header[..header.floor_char_boundary(pairs.take_while(|(a, b)| a == b).count())];
    let open_marker =
        (shared.rfind('<')).filter(|&at| shared != header && !shared[at..].contains('>'));
    open_marker.unwrap_or(shared.len())
}
