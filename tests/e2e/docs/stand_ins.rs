//! The tiny models and data on which the docs' commands run.

use serde_json::json;

use crate::support::{Sandbox, fixture};

/// Each model that a command names, and its stand-in. A local folder takes precedence over a Hub id.
const MODELS: [(&str, &str); 9] = [
    ("HuggingFaceTB/SmolLM2-135M", "llama"),
    ("HuggingFaceTB/SmolLM2-135M-Instruct", "llama"),
    ("HuggingFaceTB/SmolLM2-360M-Instruct", "qwen3"),
    ("HuggingFaceTB/SmolVLM-256M-Instruct", "idefics3"),
    ("MODEL", "llama"),
    ("Qwen/Qwen3-0.6B", "qwen3"),
    ("Qwen/Qwen3-8B", "qwen3"),
    ("google/paligemma2-3b-pt-224", "paligemma2"),
    ("openai-community/gpt2", "llama"),
];

/// A folder with the stand-in models and `chats.jsonl`.
pub fn with_models_and_chats() -> Sandbox {
    let sandbox = Sandbox::offline();
    for (name, family) in MODELS {
        sandbox.copy(fixture("models").join(family), name);
    }
    let chats = (0..32).map(|n| {
        let chat = json!({"messages": [
            {"role": "user", "content": format!("What follows {n}?")},
            {"role": "assistant", "content": format!("It is {}.", n + 1)},
        ]});
        chat.to_string()
    });
    sandbox.write("chats.jsonl", Vec::from_iter(chats).join("\n"));
    sandbox
}
