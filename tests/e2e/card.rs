//! Runs the model card's Python snippet as written.

use std::path::Path;

use serde_json::json;

use crate::prompting::{ANSWER, LORA, QUESTION, Rows, memorise};
use crate::support::{Sandbox, python, read_text, run};

/// Runs the Python block of the card in `folder`, from that folder, and returns what it prints.
///
/// `prompt` takes the place of the card's example, and so does `image` if there is one.
pub fn run_snippet(sandbox: &Sandbox, folder: &str, prompt: &str, image: Option<&Path>) -> String {
    let card = read_text(sandbox.path(folder).join("README.md"));
    let (_, rest) = card.split_once("```python\n").expect("the card has Python");
    let (code, _) = rest.split_once("```").expect("the block ends");
    let mut code = code.replace("Your prompt", &prompt.escape_default().to_string());
    if let Some(image) = image {
        let blank = r#"Image.new("RGB", (224, 224))"#;
        code = code.replace(blank, &format!("Image.open({image:?})"));
    }
    if code.contains("BitsAndBytesConfig") {
        // bitsandbytes' AVX-512 kernel takes only widths that 32 divides, which a tiny model's are not.
        let plain_kernel =
            "import bitsandbytes; bitsandbytes.nn.modules.has_avx512bf16 = lambda: False";
        code = format!("{plain_kernel}\n{code}");
    }
    let mut command = sandbox.enter(python());
    command
        .current_dir(sandbox.path(folder))
        .args(["-c", &code]);
    run(&mut command).succeeds().stdout.trim().into()
}

#[test]
#[ignore = "needs Python"]
fn a_text_models_snippet_gives_the_trained_answer_and_stops() {
    let sandbox = Sandbox::offline().with_models();
    // The chat template ends a turn with `<end>`, which is not a stop token in the base model's
    // generation config, so the snippet stops only if the run saved it as one.
    for (folder, rows, method) in [
        ("chat", Rows::Chat, &LORA[..]),
        ("plain", Rows::Completion, &[]),
        ("alpaca", Rows::Alpaca, &LORA),
        (
            "qlora",
            Rows::Chat,
            &[LORA[0], LORA[1], "load_in_4bit=true"],
        ),
    ] {
        memorise(&sandbox, folder, rows, method);
        let printed = run_snippet(&sandbox, folder, QUESTION, None);
        assert_eq!(printed, ANSWER, "{folder}");
    }
}

#[test]
#[ignore = "needs Python"]
fn a_vision_models_snippet_gives_the_trained_answer_and_stops() {
    let sandbox = Sandbox::offline().with_models();
    let image = sandbox.path("data/pictures/1.png");
    let row = json!({"prompt": QUESTION, "completion": ANSWER, "image": image});
    sandbox.write("rows.jsonl", format!("{row}\n"));
    // Gemma 3 learns the row as a chat, and PaliGemma as plain text.
    for (model, method) in [("gemma3", &LORA[..]), ("paligemma2", &[])] {
        let folder = format!("{model}-run");
        let command = format!(
            "train model_name_or_path={model} dataset_name=rows.jsonl output_dir={folder} \
             max_steps=60 learning_rate=0.01 lora_target_modules=all-linear bf16=false"
        );
        (sandbox.ft(command.split(' ').chain(method.iter().copied()))).succeeds();
        let printed = run_snippet(&sandbox, &folder, QUESTION, Some(&image));
        assert_eq!(printed, ANSWER, "{model}");
    }
}
