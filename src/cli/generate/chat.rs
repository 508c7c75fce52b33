//! Answers prompts one at a time, as the turns of a chat if the model is prompted as one.

use std::io::{self, IsTerminal};
use std::mem;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde_json::{Value, json};

use super::lines::Lines;
use crate::checkpoint::PromptFormat;
use crate::cli::output::{print, print_data, print_json};
use crate::generate::{Completion, Generator, Request, ServedModel};
use crate::predict::{Answer, Prompting, Task};
use ft_config::BadConfig;
use ft_data::source::{Origin, Row};
use ft_data::{DataSettings, Message, Prompt, Prompter, TextPrompt};

pub(super) struct Chat<'a> {
    generator: Generator,
    model: Arc<ServedModel>,
    task: &'a Task,
    prompting: &'a Prompting,
    prints_json: bool,
    format: PromptFormat,
    /// The number of prompts so far.
    turns: u64,
    /// The chat's turns so far, with their images. `None` outside a chat, where prompts are independent.
    history: Option<Vec<(Message, Vec<PathBuf>)>>,
    /// The images for the next prompt. Outside a chat they are reused until `/image` replaces them.
    images: Vec<PathBuf>,
    images_were_used: bool,
}

impl<'a> Chat<'a> {
    pub fn new(
        generator: Generator,
        task: &'a Task,
        prompting: &'a Prompting,
        images: Vec<PathBuf>,
        prints_json: bool,
    ) -> Result<Self> {
        let model = generator.models()[0].clone();
        let format = prompting.format_for(&model)?;
        let system = prompting.rules.system.iter();
        let system = system.map(|text| (Message::new("system", text), Vec::new()));
        Ok(Self {
            history: (format == PromptFormat::Chat).then(|| system.collect()),
            generator,
            model,
            task,
            prompting,
            prints_json,
            format,
            turns: 0,
            images,
            images_were_used: false,
        })
    }

    pub fn read_turns(&mut self) -> Result<()> {
        let is_typed = io::stdin().is_terminal();
        if is_typed {
            log::info!("Type a message and press Enter. Ctrl-D ends the chat.");
        }
        for line in Lines::new()? {
            let line = line?;
            if let Some(file) = line.strip_prefix("/image ") {
                self.attach_image(file.trim().into())?;
            } else if !line.trim().is_empty() {
                if self.turns == 1 && self.history.is_some() && !is_typed {
                    log::info!(
                        "Each line is a turn of one chat, so earlier lines affect later answers. To \
                         answer each by itself, add --input -"
                    );
                }
                self.answer(&line)?;
            }
        }
        Ok(())
    }

    pub fn answer(&mut self, text: &str) -> Result<()> {
        let prompt = self.prompt(text).map_err(BadConfig::mark)?;
        self.images_were_used = true;
        let seed = self.task.params.seed.wrapping_add(self.turns);
        self.turns += 1;
        let results = match self.task.choices.is_empty() {
            true => vec![self.stream(self.task.request(prompt, seed))?],
            false => {
                let requests = self.scoring(text).map_err(BadConfig::mark)?;
                self.generator.generate_all(requests)?
            }
        };
        let answer = self.task.answer(&results, &self.model.tokenizer)?;
        if let Some(history) = &mut self.history {
            let reply = Message::new("assistant", answer.text().unwrap_or_default());
            history.push((reply, Vec::new()));
        }
        self.show(&answer)
    }

    fn prompt(&mut self, text: &str) -> Result<Prompt> {
        let tokenizer = &self.model.tokenizer;
        let Some(history) = &mut self.history else {
            let system = self.prompting.rules.system.as_deref();
            return self.format.prompt(tokenizer, system, text, &self.images);
        };
        history.push((Message::new("user", text), mem::take(&mut self.images)));
        let first_turn = usize::from(history[0].0.role == "system");
        loop {
            let prompt = tokenizer.chat_prompt_about(history)?;
            if prompt.input_ids.len() < self.model.context() || history.len() <= first_turn + 1 {
                return Ok(prompt);
            }
            log::info!(
                "The chat has filled the model's context, so its oldest exchange is dropped."
            );
            history.drain(first_turn..first_turn + 2);
        }
    }

    /// Runs a request, and prints its text as it comes unless the answer is to be JSON.
    fn stream(&mut self, mut request: Request) -> Result<Completion> {
        // A chat that fills a small KV cache goes on, as one that fills the model's context does.
        let left = (self.model.context() + 1).saturating_sub(request.prompt.input_ids.len());
        request.params.max_new_tokens = request.params.max_new_tokens.min(left);
        self.generator.submit(request).map_err(BadConfig::mark)?;
        let mut whole = Completion::default();
        while whole.finish.is_none() {
            for (_, part) in self.generator.step()? {
                let part = part?;
                if !self.prints_json {
                    print_data(&part.text)?;
                }
                whole.extend(part);
            }
        }
        Ok(whole)
    }

    /// The requests that score the choices. The prompt is put as a row, to be tokenised as in training.
    fn scoring(&self, text: &str) -> Result<Vec<Request>> {
        let turn = |(message, images): &(Message, Vec<PathBuf>)| {
            let images = images
                .iter()
                .map(|path| json!({"type": "image", "path": path.to_str()}));
            let parts = images.chain([json!({"type": "text", "text": message.content})]);
            json!({"role": message.role, "content": Value::from_iter(parts)})
        };
        let fields = match &self.history {
            Some(history) => json!({"messages": Value::from_iter(history.iter().map(turn))}),
            None => json!({
                "prompt": self.format.text(self.prompting.rules.system.as_deref(), text),
                "images": Value::from_iter(self.images.iter().map(|path| path.to_str())),
            }),
        };
        let row = Row {
            fields: serde_json::from_value(fields)?,
            origin: Origin::new("the prompt".into(), 1),
        };
        let prompter = Prompter::new(
            &row,
            &self.prompting.rules.for_answers_only(),
            &DataSettings::default(),
            (TextPrompt::Unchanged, None),
            &self.model.tokenizer,
            self.model.context(),
        )?;
        let answered = prompter.answered(&row.fields, &self.task.choices, &|path| Ok(path.into()));
        let requests = Task::scoring(answered?);
        requests.iter().try_for_each(|it| self.model.check(it))?;
        Ok(requests)
    }

    /// Prints what [`Self::stream`] has not.
    fn show(&self, answer: &Answer) -> Result<()> {
        if self.prints_json {
            print_json(&answer.cells)?;
        } else if self.task.choices.is_empty() {
            print("\n")?;
        } else {
            print_data(format_args!("{}\n", answer.text().unwrap_or_default()))?;
            for choice in &self.task.choices {
                let percent = 100.0 * answer.probability(choice).unwrap_or_default();
                log::info!("{percent:5.1}%  {choice}");
            }
        }
        if answer.is_cut_short {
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
}
