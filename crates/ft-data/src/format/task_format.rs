//! The row formats of the preference trainers and of classifiers, and the columns of each.

use crate::row::{Fields, cell};
use crate::task::DataTask;

/// What TRL, LLaMA-Factory and OpenAI call the two answers of a preference pair.
pub const ANSWER_PAIRS: [[&str; 2]; 4] = [
    ["chosen", "rejected"],
    ["chosen_messages", "rejected_messages"],
    ["chosen_response", "rejected_response"],
    ["preferred_output", "non_preferred_output"],
];

/// The columns that may hold a prompt to sample from, in order of precedence.
pub const PROMPT_COLUMNS: [&str; 8] = [
    "prompt",
    "messages",
    "conversations",
    "contents",
    "instruction",
    "question",
    "problem",
    "prefix",
];

/// Those of [`PROMPT_COLUMNS`] that hold a bare question, which becomes a user's message.
pub const QUESTION_COLUMNS: [&str; 2] = ["question", "problem"];

const TOKEN_PAIRS: [[&str; 2]; 2] = [
    ["chosen_ids", "rejected_ids"],
    ["chosen_input_ids", "rejected_input_ids"],
];

/// The columns of two texts that are classified together, as transformers and GLUE name them.
const TEXT_PAIRS: [[&str; 2]; 5] = [
    ["text", "text_pair"],
    ["sentence1", "sentence2"],
    ["premise", "hypothesis"],
    ["question", "sentence"],
    ["question1", "question2"],
];

/// Where the prompt of a pair is.
#[derive(Clone, Copy, PartialEq)]
pub enum PairPrompt {
    /// Text or messages in `prompt`.
    Column,
    Messages(&'static str),
    Alpaca,
    /// OpenAI's `input`, an object with `messages` and `tools`.
    Request,
    /// The start that the two answers share.
    Implicit,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TaskFormat {
    Pair(PairPrompt, [&'static str; 2]),
    TokenPair([&'static str; 2]),
    Completion,
    Messages(&'static str),
    Alpaca,
    Tokens,
    TextPair([&'static str; 2]),
    /// One text, in the column of this name or else in `dataset_text_field`.
    Text(Option<&'static str>),
    /// Images with no text.
    Images,
}

impl TaskFormat {
    /// The formats that `task` reads, in order of precedence. A reward model that is given rows to
    /// score also reads single texts.
    pub fn all(task: DataTask, is_scoring: bool) -> Vec<Self> {
        use PairPrompt::{Alpaca, Column, Implicit, Messages, Request};
        let chats = ["messages", "conversations", "contents"];
        let prompts = [
            Column,
            Messages(chats[0]),
            Messages(chats[1]),
            Alpaca,
            Request,
            Implicit,
        ];
        let pairs = ANSWER_PAIRS.map(|answers| prompts.map(|it| Self::Pair(it, answers)));
        let pairs = pairs.as_flattened();
        let token_pairs = &TOKEN_PAIRS.map(Self::TokenPair)[..];
        let replies = &[
            &[Self::Completion][..],
            &chats.map(Self::Messages),
            &[Self::Alpaca],
        ]
        .concat();
        let text_pairs = &TEXT_PAIRS.map(Self::TextPair)[..];
        let (tokens, text) = (&[Self::Tokens][..], &[Self::Text(None)][..]);
        let rest = &[Self::Text(Some("sentence")), Self::Images][..];
        match task {
            DataTask::LanguageModeling | DataTask::Prompts => Vec::new(),
            DataTask::Preference => pairs.into(),
            DataTask::Unpaired => [pairs, replies].concat(),
            DataTask::Ranking if is_scoring => [token_pairs, pairs, tokens, replies, text].concat(),
            DataTask::Ranking => [token_pairs, pairs].concat(),
            DataTask::Classification => [tokens, text_pairs, text, replies, rest].concat(),
        }
    }

    pub fn is_pair(self) -> bool {
        matches!(self, Self::Pair(..) | Self::TokenPair(_))
    }

    /// The columns that the format requires beside a label, and the optional ones that a mapping may
    /// also produce for it.
    pub fn columns(self, text_field: &str) -> (Vec<&str>, &'static [&'static str]) {
        const CHAT: &[&str] = &["system", "tools", "margin"];
        const ALPACA: &[&str] = &["input", "system", "tools", "margin"];
        match self {
            Self::Pair(PairPrompt::Column, [a, b]) => (vec!["prompt", a, b], CHAT),
            Self::Pair(PairPrompt::Messages(column), [a, b]) => (vec![column, a, b], CHAT),
            Self::Pair(PairPrompt::Alpaca, [a, b]) => (vec!["instruction", a, b], ALPACA),
            Self::Pair(PairPrompt::Request, [a, b]) => (vec!["input", a, b], CHAT),
            Self::Pair(PairPrompt::Implicit, answers) => (answers.into(), CHAT),
            Self::TokenPair(answers) => (answers.into(), &["margin"]),
            Self::Completion => (vec!["prompt", "completion"], CHAT),
            Self::Messages(column) => (vec![column], CHAT),
            Self::Alpaca => (vec!["instruction", "output"], ALPACA),
            Self::Tokens => (vec!["input_ids"], &[]),
            Self::TextPair(["text", second]) => (vec![text_field, second], &[]),
            Self::TextPair(texts) => (texts.into(), &[]),
            Self::Text(column) => (vec![column.unwrap_or(text_field)], &[]),
            Self::Images => (Vec::new(), &[]),
        }
    }
}

/// The names of the label column of a task whose rows are not pairs.
pub fn label_columns(task: DataTask) -> &'static [&'static str] {
    match task {
        DataTask::Unpaired => &["label", "kto_tag"],
        DataTask::Classification => &["label", "labels"],
        _ => &[],
    }
}

/// The columns that `task` usually reads, which help to find a CSV file's header.
pub fn usual_columns(task: DataTask) -> Vec<String> {
    let formats = TaskFormat::all(task, false).into_iter();
    let mut names = Vec::from_iter(formats.flat_map(|format| format.columns("text").0));
    names.extend(label_columns(task));
    if task == DataTask::Prompts {
        names.extend(PROMPT_COLUMNS);
    }
    names.sort_unstable();
    names.dedup();
    names.into_iter().map(String::from).collect()
}

/// A sentence that names the command for a row, if its columns are those of another task than `task`.
pub fn other_command(row: &Fields, task: DataTask) -> Option<&'static str> {
    let get = |name: &str| row.iter().find(|(key, _)| cell::same_name(key, name));
    let has_any = |names: &[&str]| names.iter().any(|name| get(name).is_some());
    let has_reply = has_any(&["completion", "messages", "conversations", "output"]);
    let is_rating = get("label").is_some_and(|(_, label)| cell::truth(label).is_some());
    let (meant, sentence) = if has_any(&ANSWER_PAIRS.map(|it| it[1])) && !has_any(&["label"]) {
        (
            DataTask::Preference,
            "Pairs of answers are for `ft dpo`, `ft kto` or `ft reward`",
        )
    } else if has_any(&TOKEN_PAIRS.map(|it| it[1])) {
        (DataTask::Ranking, "Pairs of token ids are for `ft reward`")
    } else if has_any(&["kto_tag"]) || has_reply && is_rating {
        (
            DataTask::Unpaired,
            "Answers with a true or false label are for `ft kto`",
        )
    } else if has_any(&["label"]) {
        (
            DataTask::Classification,
            "Texts with a label are for `ft classify`",
        )
    } else if has_reply && task != DataTask::Classification {
        (
            DataTask::LanguageModeling,
            "Answers with no label are for `ft train`",
        )
    } else {
        return None;
    };
    let takes_pairs = matches!(task, DataTask::Unpaired | DataTask::Ranking);
    (meant != task && !(meant == DataTask::Preference && takes_pairs)).then_some(sentence)
}

/// The error for a row of none of the task's formats, whose columns are `found`.
pub fn unknown_format(task: DataTask, is_scoring: bool, found: &str) -> String {
    let (needed, example) = match (task, is_scoring) {
        (DataTask::Classification, true) => ("`text` or `messages`", "text: COLUMN"),
        (_, true) => (
            "`prompt` with `completion`, `messages`, `text`, or `chosen` with `rejected`",
            "prompt: question, completion: answer",
        ),
        (DataTask::Classification, _) => (
            "`label`, beside `text` or `messages`",
            "text: ticket, label: category",
        ),
        (DataTask::Unpaired, _) => (
            "`label` beside `prompt` and `completion`, `messages`, or `instruction` and `output`; \
             or `chosen` and `rejected`",
            "instruction: question, output: answer, label: liked",
        ),
        _ => (
            "`chosen` and `rejected`, with any prompt in `prompt`, `conversations` or `instruction`",
            "instruction: question, chosen: good, rejected: bad",
        ),
    };
    format!(
        "cannot tell what the rows mean for trainer={}: {found}. A row needs {needed}. Map yours, \
         as in dataset_columns='{{{example}}}'",
        task.trainer()
    )
}
