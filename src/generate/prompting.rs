//! Finds the format in which a saved model is prompted.

use std::path::Path;
use std::thread;

use anyhow::{Result, anyhow, ensure};
use log::LevelFilter;

use crate::{
    checkpoint::{PromptFormat, RunFolder},
    config::Settings,
    report::limit_thread,
};
use ft_data::{Data, DataSettings, ModelLimits, Tokenizer};
use ft_hub::ModelFiles;

/// The slice of each data set that is read to find a run's prompt format.
const FIRST_ROWS: &str = "[:16]";

/// The format that the model in `files`, which was opened as `name_or_path`, was trained on.
pub fn trained_format(
    name_or_path: &str,
    files: &ModelFiles,
    tokenizer: &Tokenizer,
) -> Result<PromptFormat> {
    if let Some(format) = PromptFormat::recorded(files)? {
        return Ok(format);
    }
    let default = PromptFormat::default_for(tokenizer);
    let Some(run) = RunFolder::holding(name_or_path) else {
        return Ok(default);
    };
    // The data is read on a thread whose log is off, so that its counts and warnings are not shown.
    let found = thread::scope(|scope| {
        let reader = scope.spawn(|| {
            limit_thread(LevelFilter::Off);
            format_of_run(&run, tokenizer)
        });
        (reader.join()).unwrap_or_else(|_| Err(anyhow!("its data cannot be read")))
    });
    if let (Err(error), PromptFormat::Chat) = (&found, default) {
        log::warn!(
            "{name_or_path} does not record its prompt format, and {error:#}. It is taken for a \
             chat model; if it was trained on plain text, generate with --raw, or add \
             \"{}\": \"plain\" to its generation_config.json",
            PromptFormat::KEY
        );
    }
    Ok(found.unwrap_or(default))
}

/// For a run that was saved before formats were recorded, reads the first rows of its data again.
fn format_of_run(run: &Path, tokenizer: &Tokenizer) -> Result<PromptFormat> {
    let mut data = RunFolder::settings_of(run)?.data;
    if data.assistant_only_loss {
        return Ok(PromptFormat::default_for(tokenizer));
    }
    if data.token_stream {
        return Ok(PromptFormat::Plain);
    }
    let mixture = data.datasets.iter().map(|entry| &entry.path);
    let mut names = data.dataset_name.iter().chain(mixture);
    // Only local data is read. Loading a run's settings makes each path that still exists absolute.
    ensure!(
        names.all(|name| name.starts_with("builtin:") || Path::new(name).is_absolute()),
        "its data is not among this machine's files"
    );
    let splits = data.datasets.iter_mut().map(|entry| &mut entry.split);
    for split in splits.chain([&mut data.dataset_train_split]) {
        if !split.contains('[') {
            split.push_str(FIRST_ROWS);
        }
    }
    let settings = Settings {
        data: DataSettings {
            dataloader_drop_last: false,
            test_split_size: None,
            ..data
        },
        ..Settings::default()
    };
    let limits = ModelLimits {
        context: u32::MAX as usize,
        vocabulary: usize::MAX,
    };
    let data = Data::prepare(&settings.data_config(), tokenizer, limits)
        .map_err(|error| error.context("its data cannot be read"))?;
    PromptFormat::of_data(&data.train, data.is_conversational, tokenizer)
}
