//! The "Use" section of a reward model's or a classifier's card: commands and Python that score a
//! text as the model was trained to.

use super::{
    PromptFormat, ScoreConfig,
    usage::{FOUR_BIT_BASE, ModelArtifact},
};
use ft_data::ProblemType;

// PEFT saves neither the labels nor the padding token, and would build a head of two outputs.
const ADAPTER: &str = r#"import json
from peft import AutoPeftModelForSequenceClassification
from transformers import AutoTokenizer

with open("score_config.json") as file:
    head = json.load(file)
head["id2label"] = {int(i): label for i, label in head["id2label"].items()}
pad_token_id = head.pop("pad_token_id")
tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoPeftModelForSequenceClassification.from_pretrained(".", **head{options})
model.config.get_text_config().pad_token_id = pad_token_id
"#;

const MODEL: &str = r#"from transformers import AutoModelForSequenceClassification, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForSequenceClassification.from_pretrained(".")
"#;

const TEXT: &str = r#"inputs = tokenizer("Your text", return_tensors="pt")
"#;

const ANSWERED_TEXT: &str = r#"inputs = tokenizer("Your prompt and its answer" + tokenizer.eos_token, return_tensors="pt")
"#;

const CHAT: &str = r#"messages = [{"role": "user", "content": "Your prompt"}, {"role": "assistant", "content": "Its answer"}]
inputs = tokenizer.apply_chat_template(messages, return_dict=True, return_tensors="pt")
"#;

/// The Markdown of the section.
pub(super) fn section(
    artifact: ModelArtifact,
    head: &ScoreConfig,
    format: PromptFormat,
    has_4_bit_base: bool,
) -> String {
    let load = match artifact {
        ModelArtifact::Adapter if has_4_bit_base => {
            FOUR_BIT_BASE.to_owned()
                + &ADAPTER
                    .replace("import json\n", "")
                    .replace("{options}", ", quantization_config=quantization")
        }
        ModelArtifact::Adapter => ADAPTER.replace("{options}", ""),
        _ => MODEL.into(),
    };
    let encode = match (format, head.is_reward_model()) {
        (PromptFormat::Chat, _) => CHAT,
        (_, true) => ANSWERED_TEXT,
        (_, false) => TEXT,
    };
    let activation = match head.labels().problem_type {
        ProblemType::SingleLabel => ".softmax(-1)",
        ProblemType::MultiLabel => ".sigmoid()",
        ProblemType::Regression => "",
    };
    let shown = match head.is_reward_model() {
        true => "scores.item()",
        false => "{model.config.id2label[i]: score for i, score in enumerate(scores.tolist())}",
    };
    format!(
        "## Use\n\nThis {} scores texts, and writes none. From this folder:\n\n\
         ```sh\nft generate . \"Your text\"\n```\n\n\
         ```python\n{load}\n{encode}scores = model(**inputs).logits[0]{activation}\nprint({shown})\n```\n",
        head.kind()
    )
}
