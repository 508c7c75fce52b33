//! The lengths of the rows that a plan is made for: measured where the data is local, and otherwise assumed.

use std::path::Path;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use super::{
    lengths::{completion_room, group_size, longest},
    search::MAX_TOKENS,
};
use crate::{
    config::Settings,
    engine::{PassFlops, TrainerFlops},
    load::{model_limits, open_model},
};
use ft_data::{Data, PACKED_WIDTH, Processor, Tokenizer, TokenizerAdditions};
use ft_models::DecoderConfig;

/// The text tokens assumed beside an image, when neither the data nor `max_length` gives a length.
const ASSUMED_CAPTION: usize = 32;

/// The size of the training data, as far as planning needs it.
pub struct Workload {
    /// The tokens of the longest example.
    pub longest: usize,
    /// The tokens of the longest row, with a pair's prompt counted once.
    pub longest_row: usize,
    /// The mean number of tokens in a row's examples.
    pub tokens: f64,
    /// The mean number of those tokens that are not computed, since an earlier example of the group has them.
    pub shared_tokens: f64,
    /// For a trainer that samples, the tokens of a mean prompt and of its longest completion. The longest
    /// example and the longest row are then prompts.
    pub sampled: Option<[usize; 2]>,
    /// The most image tokens in an example.
    pub image_tokens: usize,
    /// The size of the tokenizer's vocabulary.
    pub vocabulary: usize,
    /// The prepared data, if it was read.
    pub data: Option<Data>,
    /// The tokenizer, which is loaded only if the data, the vocabulary or the images need it.
    pub tokenizer: Option<(Tokenizer, TokenizerAdditions)>,
}

impl Workload {
    /// Reads the data if `must_read`, or if it is local and no tokenizer has to be trained on it.
    pub fn new(settings: &Settings, config: &DecoderConfig, must_read: bool) -> Result<Self> {
        let mut workload = Self::of_rows(settings, config, must_read)?;
        if settings.trainer.samples() {
            let prompt = workload.tokens.round() as usize;
            let completion = completion_room(settings, config, prompt);
            let repeated = 1.0 - 1.0 / settings.num_generations as f64;
            workload.shared_tokens = (workload.tokens - 1.0).max(0.0) * repeated;
            workload.tokens += completion as f64;
            workload.sampled = Some([prompt, completion]);
        }
        Ok(workload)
    }

    fn of_rows(settings: &Settings, config: &DecoderConfig, must_read: bool) -> Result<Self> {
        let reads = must_read || (settings.scratch_shape().is_none() && is_local(settings));
        // The image processor, which comes with the tokenizer, says how large an image may be.
        let sizes_images = (config.vision.as_ref()).is_some_and(|it| it.fixed_size.is_none());
        let is_needed =
            settings.scratch_shape().is_none() && (settings.data.may_add_tokens() || sizes_images);
        let load = || {
            let folder = TempDir::new()?;
            crate::load::tokenizer(settings, &open_model(settings, folder.path())?)
        };
        let tokenizer = match (reads || is_needed).then(load) {
            Some(Ok(tokenizer)) if reads => return Self::read(settings, config, tokenizer),
            Some(Err(error)) if !must_read => {
                log::warn!("the data is not read, since the tokenizer cannot be loaded: {error:#}");
                None
            }
            loaded => loaded.transpose()?,
        };
        let processor = tokenizer.as_ref().and_then(|(it, _)| it.processor().ok()?);
        let image = (config.vision.as_ref()).map(|vision| match vision.fixed_size {
            Some(_) => vision.usual_tokens(),
            None => (processor.map(Processor::most_tokens))
                .or(settings.data.max_image_tokens)
                .unwrap_or(vision.usual_tokens()),
        });
        let usual = image.map_or(PACKED_WIDTH, |tokens| tokens + ASSUMED_CAPTION);
        // A prompt leaves room for its completion.
        let room = config.context / if settings.trainer.samples() { 2 } else { 1 };
        let longest = settings.data.max_length.unwrap_or(usual.min(room));
        ensure!(
            longest <= MAX_TOKENS,
            "max_length={longest} is more than the {MAX_TOKENS} tokens that can be planned for"
        );
        Ok(Self {
            longest,
            longest_row: longest * group_size(settings),
            tokens: (longest * group_size(settings)) as f64,
            shared_tokens: 0.0,
            sampled: None,
            image_tokens: (config.vision.as_ref().zip(image)).map_or(0, |(vision, tokens)| {
                let unit = vision.fewest_tokens();
                tokens.min(longest.saturating_sub(1)) / unit * unit
            }),
            vocabulary: config.vocab_size,
            data: None,
            tokenizer,
        })
    }

    fn read(
        settings: &Settings,
        config: &DecoderConfig,
        (tokenizer, additions): (Tokenizer, TokenizerAdditions),
    ) -> Result<Self> {
        let data = Data::prepare(
            &settings.data_config(),
            &tokenizer,
            model_limits(config, &additions),
        )
        .map_err(crate::load::classify_error)?;
        let splits = || [&data.train].into_iter().chain(&data.eval);
        let counts = data.train.counts();
        let rows = (counts.packed_rows)
            .unwrap_or(counts.rows - counts.dropped.rows)
            .max(1) as f64;
        let ([longest, longest_row], is_paired) = (longest(&data), group_size(settings) > 1);
        Ok(Self {
            longest,
            longest_row,
            tokens: counts.tokens as f64 / rows,
            shared_tokens: if is_paired {
                counts.shared_prefix_tokens as f64 / rows
            } else {
                0.0
            },
            sampled: None,
            image_tokens: (splits().map(|split| split.counts().most_image_tokens))
                .fold(0, usize::max),
            vocabulary: tokenizer.vocabulary(),
            data: Some(data),
            tokenizer: Some((tokenizer, additions)),
        })
    }

    /// Whether any training row has an image.
    pub fn train_on_images(&self) -> bool {
        let training = self
            .data
            .as_ref()
            .map(|data| data.train.counts().most_images);
        training.unwrap_or(self.image_tokens) > 0
    }

    /// The mean FLOPs of a row.
    pub fn flops(&self, settings: &Settings, flops: &TrainerFlops) -> PassFlops {
        if let Some([prompt, completion]) = self.sampled {
            return flops.of_completion(settings, [prompt, completion, self.image_tokens]);
        }
        match &self.data {
            Some(data) => flops.per_token_of(&data.train).times(self.tokens),
            // An assumed row has one more token than inputs, so that its last input has a label too.
            None => (flops.of_example(self.longest + 1, self.image_tokens))
                .times(self.tokens / self.longest as f64),
        }
    }
}

fn is_local(settings: &Settings) -> bool {
    let entries = settings.data.datasets.iter();
    let mut names = (settings.data.dataset_name.iter().map(|name| (name, false)))
        .chain(entries.map(|entry| (&entry.path, entry.data_files.is_some())))
        .peekable();
    let is_here = |(name, has_files): (&String, bool)| {
        let is_format = has_files && !name.contains('/');
        let is_glob = name.contains('*') && !name.contains("://");
        name.starts_with("builtin:") || Path::new(name).exists() || is_glob || is_format
    };
    names.peek().is_some() && names.all(is_here)
}
