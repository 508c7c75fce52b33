//! The "Use" section of a model card: commands and Python that prompt the model as it was trained.

use super::PromptFormat;

/// The kind of saved model that a model card describes.
#[derive(Clone, Copy)]
pub enum ModelArtifact<'a> {
    /// A PEFT adapter.
    Adapter,
    /// A transformers model.
    Model,
    /// The GGUF file of this name, and the file of its image projector if it has one.
    Gguf(&'a str, Option<&'a str>),
}

const PROMPT: &str = "Your prompt";

// PEFT reads the base's generation config, which may lack the stop token that was trained.
const TEXT_ADAPTER: &str = r#"from peft import AutoPeftModelForCausalLM
from transformers import AutoTokenizer, GenerationConfig

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoPeftModelForCausalLM.from_pretrained("."{options})
model.generation_config = GenerationConfig.from_pretrained(".")  # the trained stop tokens
"#;

const TEXT_MODEL: &str = r#"from transformers import AutoModelForCausalLM, AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(".")
model = AutoModelForCausalLM.from_pretrained(".")
"#;

// PEFT has no auto class for vision-language models, so this snippet loads the base itself.
const VISION_ADAPTER: &str = r#"from peft import PeftConfig, PeftModel
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, AutoTokenizer, GenerationConfig

processor = AutoProcessor.from_pretrained(".")
tokenizer = AutoTokenizer.from_pretrained(".")
adapter = PeftConfig.from_pretrained(".")
base = AutoModelForImageTextToText.from_pretrained(adapter.base_model_name_or_path, revision=adapter.revision{options})
if len(tokenizer) > base.get_input_embeddings().num_embeddings:
    base.resize_token_embeddings(len(tokenizer))
base.generation_config = GenerationConfig.from_pretrained(".")  # the trained stop tokens
model = PeftModel.from_pretrained(base, ".")
"#;

const VISION_MODEL: &str = r#"from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

processor = AutoProcessor.from_pretrained(".")
tokenizer = processor.tokenizer
model = AutoModelForImageTextToText.from_pretrained(".")
"#;

// PEFT does not read this file, and would load the base unquantised.
pub(super) const FOUR_BIT_BASE: &str = r#"import json
from transformers import BitsAndBytesConfig

with open("quantization_config.json") as file:
    quantization = BitsAndBytesConfig.from_dict(json.load(file))

"#;

const TEXT_CHAT: &str = r#"messages = [{"role": "user", "content": prompt}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True, return_tensors="pt")
"#;

const TEXT_PLAIN: &str = r#"inputs = tokenizer(prompt, return_tensors="pt")
"#;

const VISION_CHAT: &str = r#"image = Image.new("RGB", (224, 224))  # or Image.open(FILE)
messages = [{"role": "user", "content": [{"type": "image", "image": image}, {"type": "text", "text": prompt}]}]
inputs = processor.apply_chat_template(
    messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
)
"#;

const VISION_PLAIN: &str = r#"image = Image.new("RGB", (224, 224))  # or Image.open(FILE)
marker = processor.boi_token if model.config.model_type == "gemma3" else processor.image_token
if marker == "<|image_pad|>":  # Qwen
    marker = f"<|vision_start|>{marker}<|vision_end|>"
inputs = processor(text=marker + prompt, images=image, return_tensors="pt")
"#;

const GENERATE: &str = r#"output = model.generate(**inputs, max_new_tokens=256, do_sample=False)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
"#;

/// The Markdown of a model card's "Use" section.
pub(super) fn section(
    artifact: ModelArtifact,
    format: PromptFormat,
    has_vision: bool,
    has_4_bit_base: bool,
) -> String {
    let heading = format!("## Use\n\nGive prompts {format}. From this folder:\n");
    // Rust's `{:?}` writes a newline as `\n` in quotes, which Python and llama.cpp both understand.
    let prompt = format!("{:?}", format.wrap(PROMPT));
    let load = match (artifact, has_vision) {
        (ModelArtifact::Gguf(file, projector), _) => {
            let command = llama_cpp(file, projector, format);
            return format!("{heading}\n```sh\n{command}\n```\n");
        }
        (ModelArtifact::Adapter, false) => TEXT_ADAPTER,
        (ModelArtifact::Adapter, true) => VISION_ADAPTER,
        (ModelArtifact::Model, false) => TEXT_MODEL,
        (ModelArtifact::Model, true) => VISION_MODEL,
    };
    let load = match artifact {
        ModelArtifact::Adapter if has_4_bit_base => {
            FOUR_BIT_BASE.to_owned()
                + &load.replace("{options}", ", quantization_config=quantization")
        }
        _ => load.replace("{options}", ""),
    };
    let encode = match (format == PromptFormat::Chat, has_vision) {
        (true, false) => TEXT_CHAT,
        (true, true) => VISION_CHAT,
        (false, false) => TEXT_PLAIN,
        (false, true) => VISION_PLAIN,
    };
    let image = if has_vision { " --image FILE" } else { "" };
    format!(
        "{heading}\n```sh\nft generate . \"{PROMPT}\"{image}\n```\n\n\
         ```python\n{load}\nprompt = {prompt}\n{encode}{GENERATE}```\n"
    )
}

/// The llama.cpp command that prompts a GGUF file in this format, with its image projector if any.
pub fn llama_cpp(file: &str, projector: Option<&str>, format: PromptFormat) -> String {
    let quote = |path| shlex::try_quote(path).unwrap_or(path.into());
    let file = quote(file);
    match (format, projector.map(quote)) {
        (PromptFormat::Chat, None) => format!("llama-cli -m {file}"),
        (PromptFormat::Chat, Some(projector)) => {
            format!("llama-cli -m {file} --mmproj {projector}")
        }
        // Only the server's `/completion` takes images without applying the chat template.
        (_, Some(projector)) => format!("llama-server -m {file} --mmproj {projector}"),
        // Without `--no-conversation`, llama.cpp applies the file's chat template.
        _ => format!(
            "llama-completion -m {file} --no-conversation -p {:?}",
            format.wrap(PROMPT)
        ),
    }
}
