//! `ft generate`.

use std::io::{self, IsTerminal};
use std::mem;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};
use console::style;

use super::output::{print, print_data};
use super::settings::SettingsArgs;
use crate::{Decoding, Generator, Message, Sampling, Settings, checkpoint::PromptFormat};
use ft_config::BadConfig;

const CANNOT_READ: &str = "cannot read standard input";

#[derive(clap::Args)]
pub(super) struct Args {
    /// A Hub id, a model's folder or an adapter's folder
    model: String,

    /// The prompt, or `-` to read it from standard input. Without one, each input line is a turn of a chat
    prompt: Option<String>,

    #[arg(help = format!("`key=value`, for any of {}", SETTINGS.join(", ")))]
    settings: Vec<String>,

    /// A JPEG, PNG or WebP image to ask about; may be repeated. In a chat, the line `/image FILE` adds one
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,

    /// The most tokens in an answer
    #[arg(
        long,
        alias = "max_new_tokens",
        value_name = "N",
        default_value_t = 256
    )]
    max_new_tokens: usize,

    /// Sample at this temperature. Without it, or at 0, take the likeliest token
    #[arg(long, value_name = "T", allow_negative_numbers = true)]
    temperature: Option<f64>,

    /// Sample from the K likeliest tokens
    #[arg(long, alias = "top_k", value_name = "K")]
    top_k: Option<usize>,

    /// Sample from the likeliest tokens that together have this probability
    #[arg(long, alias = "top_p", value_name = "P")]
    top_p: Option<f64>,

    /// The system message of a chat or of an Alpaca prompt
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,

    /// Continue the text as it is, however the model was trained
    #[arg(long)]
    raw: bool,

    /// Use the chat template, even if the model was trained on plain text
    #[arg(long, conflicts_with = "raw")]
    chat: bool,
}

impl Args {
    pub fn run(mut self) -> Result<()> {
        let arguments = SettingsArgs {
            settings: self.take_settings().map_err(BadConfig::mark)?,
            ..SettingsArgs::default()
        };
        let settings = arguments.resolve_without_data()?;
        let decoding = Decoding {
            max_new_tokens: self.max_new_tokens,
            sampling: self.sampling()?,
            seed: settings.seed,
        };
        if let Some(missing) = self.image.iter().find(|file| !file.is_file()) {
            bail!("--image {}: there is no such file", missing.display());
        }
        let generator = Generator::new(&settings)?;
        let format = self.format(&generator)?;
        let history = (format == PromptFormat::Chat).then(|| {
            self.system
                .iter()
                .map(|text| (Message::new("system", text), Vec::new()))
                .collect()
        });
        let mut chat = Chat {
            generator,
            decoding,
            format,
            system: self.system,
            history,
            images: self.image,
            images_were_used: false,
        };
        match self.prompt.as_deref() {
            Some("-") => {
                let text = io::read_to_string(io::stdin()).context(CANNOT_READ)?;
                chat.answer(text.trim_end_matches(['\r', '\n']))
            }
            Some(prompt) => chat.answer(prompt),
            None => chat.read_turns(),
        }
    }

    /// The format that a flag asks for, or else the one that the model was trained on.
    fn format(&self, generator: &Generator) -> Result<PromptFormat> {
        let (model, can_chat) = (&self.model, generator.tokenizer().prompts_are_chats());
        let format = match (self.raw, self.chat) {
            (true, _) => return Ok(PromptFormat::Plain),
            (_, true) => PromptFormat::Chat,
            _ => generator.prompt_format()?,
        };
        let refusal = match (format, can_chat, self.system.is_some()) {
            (PromptFormat::Chat, false, _) => {
                anyhow!("a chat needs a chat template, and {model} has none: add --raw")
            }
            (PromptFormat::Plain, false, true) => {
                anyhow!("--system needs a chat template, and {model} has none")
            }
            (PromptFormat::Plain, true, true) => anyhow!(
                "--system needs a chat, and {model} was trained on plain text: put the text in \
                 the prompt, or add --chat"
            ),
            (PromptFormat::Plain | PromptFormat::Alpaca, true, _) => {
                log::info!("Prompting {format}, as in training (see --chat)");
                return Ok(format);
            }
            _ => return Ok(format),
        };
        Err(BadConfig::mark(refusal))
    }

    /// Takes the words that are settings. If no prompt was given, clap has put the first in `prompt`.
    fn take_settings(&mut self) -> Result<Vec<String>> {
        ensure!(
            !is_flag(&self.model),
            "name the model first: ft generate MODEL [PROMPT] [settings]"
        );
        let mut words = vec![format!("--model_name_or_path={}", self.model)];
        words.extend(self.prompt.take_if(|word| {
            is_flag(word) || Settings::starts_setting(word) || flag_for(word).is_some()
        }));
        words.append(&mut self.settings);
        if let Some(stray) = words.get(1).filter(|word| Settings::key_of(word).is_none()) {
            bail!("`{stray}` follows the prompt: put a prompt of several words in quotes");
        }
        words[1..].iter().try_for_each(|word| check_setting(word))?;
        Ok(words)
    }

    fn sampling(&self) -> Result<Sampling> {
        let is_limited = self.top_k.is_some() || self.top_p.is_some();
        let temperature = self
            .temperature
            .unwrap_or(if is_limited { 1.0 } else { 0.0 });
        ensure!(
            temperature.is_finite() && temperature >= 0.0,
            "--temperature is {temperature}, but must be 0 or more"
        );
        ensure!(self.top_k != Some(0), "--top-k must be at least 1");
        ensure!(
            self.top_p.is_none_or(|p| p > 0.0 && p <= 1.0),
            "--top-p must be above 0 and at most 1"
        );
        Ok(match (self.top_k, self.top_p) {
            (None, None) => Sampling::All { temperature },
            (Some(k), None) => Sampling::TopK { k, temperature },
            (None, Some(p)) => Sampling::TopP { p, temperature },
            (Some(k), Some(p)) => Sampling::TopKThenTopP { k, p, temperature },
        })
    }
}

/// The only settings that affect generation. `ft generate` rejects the others.
pub(super) const SETTINGS: [&str; 19] = [
    "seed",
    "model_revision",
    "dtype",
    "bf16",
    "int8",
    "load_in_8bit",
    "int8_kernel",
    "cudnn",
    "fp8",
    "load_in_4bit",
    "bnb_4bit_quant_type",
    "use_bnb_nested_quant",
    "backend",
    "chat_template_path",
    "train_chat_markers",
    "additional_special_tokens",
    "eos_token",
    "max_memory",
    "compile_cache_dir",
];

/// Whether a word looks like `--name`. Taking it as the prompt would hide a misspelt flag.
fn is_flag(word: &str) -> bool {
    let name = word.strip_prefix("--").unwrap_or_default();
    name.starts_with(char::is_alphabetic) && !name.contains(char::is_whitespace)
}

/// The flag to suggest for a sampling option written as a setting, such as `top_k=5`.
fn flag_for(word: &str) -> Option<String> {
    let key = Settings::key_of(word).filter(|key| {
        ["max_new_tokens", "temperature", "top_k", "top_p"].contains(&key.as_str())
    })?;
    Some(format!("--{}", key.replace('_', "-")))
}

fn check_setting(word: &str) -> Result<()> {
    match (flag_for(word), Settings::key_of(word)) {
        (Some(flag), _) => bail!("`{word}` is not a setting: use the flag {flag}"),
        (_, Some(_)) if !Settings::starts_setting(word) => {
            bail!("`{word}` is neither a flag nor a setting: see `ft generate --help`")
        }
        (_, Some(key)) if !SETTINGS.contains(&key.as_str()) => {
            bail!(
                "`{key}` has no effect on `ft generate`, whose settings are {}",
                SETTINGS.join(", ")
            )
        }
        _ => Ok(()),
    }
}

struct Chat {
    generator: Generator,
    decoding: Decoding,
    format: PromptFormat,
    system: Option<String>,
    /// The chat's turns so far, with their images. `None` outside a chat, where prompts are independent.
    history: Option<Vec<(Message, Vec<PathBuf>)>>,
    /// The images for the next prompt. Outside a chat they are reused until `/image` replaces them.
    images: Vec<PathBuf>,
    images_were_used: bool,
}

impl Chat {
    fn answer(&mut self, text: &str) -> Result<()> {
        let tokenizer = self.generator.tokenizer();
        let prompt = match &mut self.history {
            Some(history) => {
                history.push((Message::new("user", text), mem::take(&mut self.images)));
                let first_turn = usize::from(history[0].0.role == "system");
                loop {
                    let prompt = tokenizer.chat_prompt_about(history)?;
                    if prompt.input_ids.len() < self.generator.context()
                        || history.len() <= first_turn + 1
                    {
                        break prompt;
                    }
                    log::info!(
                        "The chat has filled the model's context, so its oldest exchange is dropped."
                    );
                    history.drain(first_turn..first_turn + 2);
                }
            }
            None => (self.format).prompt(tokenizer, self.system.as_deref(), text, &self.images)?,
        };
        self.images_were_used = true;
        let answer = self
            .generator
            .generate(prompt, &self.decoding, |piece| print_data(piece))?;
        self.history
            .iter_mut()
            .for_each(|history| history.push((Message::new("assistant", &answer), Vec::new())));
        self.decoding.seed = self.decoding.seed.wrapping_add(1);
        print("\n")?;
        if self.generator.was_cut_short() {
            log::info!("(Cut short by --max-new-tokens or by the model's context.)");
        }
        Ok(())
    }

    fn attach_image(&mut self, file: PathBuf) -> Result<()> {
        if !file.is_file() {
            let missing = format!("/image {}: there is no such file", file.display());
            // A typo must not end an interactive chat, but a script must fail if an image is missing.
            ensure!(io::stdin().is_terminal(), missing);
            log::warn!("{missing}");
            return Ok(());
        }
        if mem::take(&mut self.images_were_used) {
            self.images.clear();
        }
        self.images.push(file);
        Ok(())
    }

    fn read_turns(&mut self) -> Result<()> {
        let show_prompt = || {
            if io::stdin().is_terminal() {
                eprint!("{} ", style(">").for_stderr().bold().cyan());
            }
        };
        if io::stdin().is_terminal() {
            log::info!("Type a message and press Enter. Ctrl-D ends the chat.");
        }
        show_prompt();
        for line in io::stdin().lines() {
            let line = line.context(CANNOT_READ)?;
            if let Some(file) = line.strip_prefix("/image ") {
                self.attach_image(file.trim().into())?;
            } else if !line.trim().is_empty() {
                self.answer(&line)?;
            }
            show_prompt();
        }
        Ok(())
    }
}
