//! Generates the held-out completions and counts those that are exactly right.

use std::ops::Range;

use anyhow::{Result, anyhow, ensure};
use serde::{Deserialize, Serialize};

use super::{classes::ClassCounter, split::rows_at_once};
use crate::{
    config::{Normalization, Settings},
    engine::Engine,
    generate::{self, Request, SamplingParams},
    normal_form::NormalForm,
    report::{ConfusionMatrix, Sample, Thumbnail},
};
use ft_data::{Dataset, Example, Tokenizer, vqa};
use ft_runtime::comm::World;

/// The number of answers that are kept for the report.
const KEPT: usize = 6;

/// How many held-out answers the model got right.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ExactMatch {
    /// The number of right answers.
    pub correct: usize,
    /// The number of rows answered.
    pub total: usize,
    /// The sum of the VQA accuracies of the rows that are visual questions, and their number.
    #[serde(default)]
    pub vqa: (f64, usize),
    /// The `eval_answer_pattern` that the answers were compared by.
    #[serde(default)]
    pub pattern: Option<String>,
    /// The `eval_answer_normalization` that they were compared by, unless that was the default.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub normalization: Option<String>,
    /// How each class was answered, if the expected answers are few.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confusion: Option<ConfusionMatrix>,
    /// The answers to the first few rows.
    pub first: Vec<Answer>,
}

/// What the model wrote for a held-out prompt. It is also a line of a file of predictions.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Answer {
    /// The row's file and line.
    pub origin: String,
    /// The prompt as the model read it, chat template included.
    pub prompt: String,
    /// The row's own completion.
    pub expected: String,
    /// The model's completion.
    pub generated: String,
    /// Whether `expected` and `generated`, or the parts that `eval_answer_pattern` picks from them,
    /// are equal under `eval_answer_normalization`.
    pub exact_match: bool,
    /// The data set's reference answers, if the row is a visual question.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub answers: Vec<String>,
    /// The VQA accuracy of `generated` against `answers`, from 0 to 1.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vqa_accuracy: Option<f64>,
    /// The prompt's image, for a report.
    #[serde(skip)]
    pub image: Option<Thumbnail>,
}

impl ExactMatch {
    /// The share of answers that were right, from 0 to 1.
    pub fn accuracy(&self) -> f64 {
        self.correct as f64 / self.total.max(1) as f64
    }

    /// The mean VQA accuracy, if any row is a visual question.
    pub fn vqa_accuracy(&self) -> Option<f64> {
        let (sum, questions) = self.vqa;
        (questions > 0).then(|| sum / questions as f64)
    }

    /// The mean F1 score of the classes, if the expected answers are few.
    pub fn macro_f1(&self) -> Option<f64> {
        self.confusion.as_ref().map(ConfusionMatrix::macro_f1)
    }

    /// A score of no answers, which are to be compared as the settings say.
    fn new(settings: &Settings) -> Self {
        let normalization = Some(settings.eval_answer_normalization);
        let chosen = normalization.filter(|&it| it != Normalization::Strip);
        Self {
            pattern: settings.eval_answer_pattern.clone(),
            normalization: chosen.map(|it| it.to_string()),
            ..Self::default()
        }
    }

    /// Whether the answers were compared as these settings would compare them.
    pub(crate) fn follows(&self, settings: &Settings) -> bool {
        let now = Self::new(settings);
        self.pattern == now.pattern && self.normalization == now.normalization
    }

    /// The first few answers, for a report.
    pub fn samples(&self) -> Vec<Sample> {
        let sample = |answer: &Answer| Sample {
            prompt: answer.prompt.clone(),
            text: answer.generated.clone(),
            expected: Some(answer.expected.clone()),
            is_right: Some(answer.exact_match),
            image: answer.image.clone(),
        };
        self.first.iter().map(sample).collect()
    }

    /// Fails on every rank unless each example has a prompt. Each rank checks its share.
    pub(super) fn check(world: &World, data: &Dataset) -> Result<()> {
        let own = data.dp_shard().select_contiguous(0..data.example_count());
        let checked =
            (data.examples_in(own)).try_for_each(|example| completion(&example?).map(drop));
        let own = checked.as_ref().err().map(|error| format!("{error:#}"));
        let first: Option<String> =
            world.all_reduce_object(own.clone(), |all| Ok(all.into_iter().flatten().next()))?;
        match first {
            Some(error) if Some(&error) != own.as_ref() => Err(anyhow!(error)),
            _ => checked,
        }
    }

    /// Answers and scores every row. Each rank answers its share, and every rank must call it. Only
    /// the leader gets the score, and has `on_answer` called with each answer in file order.
    pub(crate) fn measure(
        engine: &mut Engine,
        tokenizer: &Tokenizer,
        data: &Dataset,
        settings: &Settings,
        mut on_answer: impl FnMut(&Answer) -> Result<()>,
    ) -> Result<Self> {
        let (mut score, form) = (Self::new(settings), NormalForm::new(settings)?);
        let mut classes = ClassCounter::default();
        let (shard, count) = (data.dp_shard(), data.example_count());
        let round = rows_at_once(data) * shard.size;
        for start in (0..count).step_by(round) {
            let rows = shard.select_contiguous(start..count.min(start + round as u64));
            let examples = data.examples_in(rows.clone()).collect::<Result<Vec<_>>>();
            let examples = engine.check_read(examples)?;
            let completions = examples
                .iter()
                .map(completion)
                .collect::<Result<Vec<_>>>()?;

            // The limit covers the longest answer nearby and its stop token, so that no right answer is
            // cut off. Which rows are nearby does not depend on the mesh.
            let lengths =
                generate::all_gather(engine, completions.iter().map(Range::len).collect())?;
            let longest = Vec::from_iter(
                lengths
                    .chunks(rows_at_once(data))
                    .flat_map(|it| it.iter().max()),
            );
            let limits = rows.clone().map(|row| {
                let longest = longest[(row - start) as usize / rows_at_once(data)];
                settings.sample_max_new_tokens.max(longest + 1)
            });
            let answers = answer(engine, tokenizer, &examples, &completions, limits, &form)?;

            let thumbnails = (rows.zip(&examples)).map(|(row, example)| match row < KEPT as u64 {
                true => thumbnail(tokenizer, example),
                false => Ok(None),
            });
            let thumbnails = thumbnails.collect::<Result<Vec<_>>>()?;
            let own = answers.into_iter().zip(thumbnails).collect();
            generate::gather(engine, own, |answers| {
                answers.into_iter().try_for_each(|(answer, image)| {
                    let expected = form.of(&answer.expected).unwrap_or_default();
                    classes.add(expected, form.of(&answer.generated));
                    on_answer(&answer).map(|()| score.add(Answer { image, ..answer }))
                })
            })?;
        }
        score.confusion = classes.finish();
        Ok(score)
    }

    fn add(&mut self, answer: Answer) {
        self.correct += usize::from(answer.exact_match);
        self.total += 1;
        if let Some(accuracy) = answer.vqa_accuracy {
            self.vqa = (self.vqa.0 + accuracy, self.vqa.1 + 1);
        }
        if self.first.len() < KEPT {
            self.first.push(answer);
        }
    }
}

fn thumbnail(tokenizer: &Tokenizer, example: &Example) -> Result<Option<Thumbnail>> {
    let processor = tokenizer.processor().ok().flatten();
    let image = processor.and_then(|processor| processor.preview(&example.images));
    image.as_ref().map(Thumbnail::new).transpose()
}

/// Answers the examples' prompts by greedy decoding, each with up to its `limits` of new tokens.
fn answer(
    engine: &mut Engine,
    tokenizer: &Tokenizer,
    examples: &[Example],
    completions: &[Range<usize>],
    limits: impl Iterator<Item = usize>,
    form: &NormalForm,
) -> Result<Vec<Answer>> {
    let rows = || examples.iter().zip(completions);
    let requests = rows().zip(limits).map(|((example, completion), limit)| {
        Request::new(
            example.prompt(completion.start),
            SamplingParams::greedy(limit),
        )
    });
    let texts = generate::complete(engine, tokenizer, requests.collect())?;

    let stop_tokens = tokenizer.stop_tokens();
    let answers = rows().zip(texts).map(|((example, completion), generated)| {
        let ids = &example.input_ids;
        let mut before_stop = ids[completion.clone()].split(|id| stop_tokens.contains(id));
        let expected = tokenizer.decode(before_stop.next().unwrap_or_default())?;
        let [found, wanted] = [&generated, &expected].map(|text| form.of(text));
        ensure!(
            wanted.is_some(),
            "`eval_answer_pattern` matches nothing in the expected answer of {}",
            example.origin
        );
        Ok(Answer {
            origin: example.origin.to_string(),
            prompt: tokenizer.decode_prompt(&example.prompt(completion.start))?,
            exact_match: found == wanted,
            vqa_accuracy: (!example.answers.is_empty())
                .then(|| vqa::accuracy(&generated, &example.answers)),
            answers: example.answers.clone(),
            expected,
            generated,
            image: None,
        })
    });
    answers.collect()
}

/// An example's last span of tokens that the loss mask keeps. Everything before it is the prompt.
fn completion(example: &Example) -> Result<Range<usize>> {
    let Example {
        loss_mask, origin, ..
    } = example;
    let after_last = |flags: &[bool], wanted| {
        flags
            .iter()
            .rposition(|&flag| flag == wanted)
            .map_or(0, |last| last + 1)
    };
    let end = after_last(loss_mask, true);
    let start = after_last(&loss_mask[..end], false);
    ensure!(
        start > 0,
        "eval_exact_match needs a prompt to answer, but every token of {origin} is learnt. Give \
         the data as prompt and completion, or set assistant_only_loss=true"
    );
    Ok(start..end)
}
