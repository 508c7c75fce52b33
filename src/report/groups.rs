//! The sampled groups that a run's record keeps: a few, spread over the run however long it is.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::rollouts::{SampledBatch, SampledCompletion, is_ranked, plain, prompt_text};
use super::sample::{Thumbnail, abridged};

const MOST_GROUPS: usize = 10;
const MOST_COMPLETIONS: usize = 8;
/// The most characters that are kept of a prompt, an answer or a completion.
const LONGEST_TEXT: usize = 1500;

/// One prompt's completions at one step.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordedGroup {
    pub step: usize,
    pub prompt: String,
    pub image: Option<Thumbnail>,
    /// The row's `solution` or `answer`, if it has one.
    pub expected: Option<String>,
    pub reward_names: Vec<String>,
    /// How many completions the group has. `completions` may hold fewer.
    pub size: usize,
    /// The completions, from the highest advantage to the lowest.
    pub completions: Vec<RecordedCompletion>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RecordedCompletion {
    pub text: String,
    pub tokens: usize,
    pub is_truncated: bool,
    pub rewards: Vec<Option<f64>>,
    pub advantage: Option<f64>,
}

impl RecordedGroup {
    /// The first group of `batch` whose rewards differ, which teaches something, or else its first.
    pub fn of(step: usize, batch: &SampledBatch) -> Option<Self> {
        let group = batch
            .groups()
            .find(|it| is_ranked(it))
            .or(batch.groups().next())?;
        let mut ranked = Vec::from_iter(group);
        let advantage = |it: &SampledCompletion| it.advantage.unwrap_or(0.0);
        ranked.sort_by(|a, b| advantage(b).total_cmp(&advantage(a)));
        // Of a large group, the best, the worst and evenly spaced ones between them are kept.
        let kept = ranked.len().min(MOST_COMPLETIONS);
        let spaced = (0..kept).map(|place| ranked[place * (ranked.len() - 1) / (kept - 1).max(1)]);
        let row = group[0].parsed_row();
        let expected = ["solution", "answer"].map(|column| plain(&row[column]));
        Some(Self {
            step,
            prompt: abridged(&prompt_text(&row["prompt"]), LONGEST_TEXT),
            image: thumbnail(&row["image"]).or_else(|| thumbnail(&row["images"][0])),
            expected: (expected.iter().find(|text| !text.is_empty()))
                .map(|text| abridged(text, LONGEST_TEXT)),
            reward_names: batch.reward_names.clone(),
            size: group.len(),
            completions: Vec::from_iter(spaced.map(|it| RecordedCompletion {
                text: abridged(&it.text, LONGEST_TEXT),
                tokens: it.ids.len(),
                is_truncated: it.is_truncated,
                rewards: it.rewards.clone(),
                advantage: it.advantage,
            })),
        })
    }

    /// Appends this group. If there are then too many, the one whose neighbours are closest together
    /// goes, so the first and the newest always stay.
    pub fn add_to(self, groups: &mut Vec<Self>) {
        groups.retain(|earlier| earlier.step < self.step);
        groups.push(self);
        if groups.len() > MOST_GROUPS {
            let gap = |&index: &usize| groups[index + 1].step.abs_diff(groups[index - 1].step);
            let crowded = (1..groups.len() - 1).min_by_key(gap).unwrap_or(1);
            groups.remove(crowded);
        }
    }
}

/// A small copy of an image that a row describes by its `path` or its `bytes`.
fn thumbnail(image: &Value) -> Option<Thumbnail> {
    let bytes = match image["bytes"].as_str() {
        Some(bytes) => BASE64_STANDARD.decode(bytes).ok()?,
        None => std::fs::read(image["path"].as_str()?).ok()?,
    };
    Thumbnail::new(&image::load_from_memory(&bytes).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn batch(group_size: usize, advantages: impl IntoIterator<Item = i32>) -> SampledBatch {
        let completion = |advantage: i32| SampledCompletion {
            rewards: vec![Some(advantage.into())],
            advantage: Some(advantage.into()),
            ..SampledCompletion::default()
        };
        SampledBatch {
            group_size,
            completions: advantages.into_iter().map(completion).collect(),
            ..SampledBatch::default()
        }
    }

    #[test]
    fn the_kept_groups_span_a_run_of_any_length() {
        let (mut groups, batch) = (Vec::new(), batch(2, [1, -1]));
        for step in 1..=5000 {
            RecordedGroup::of(step, &batch).unwrap().add_to(&mut groups);
            assert_eq!(groups.len(), step.min(MOST_GROUPS));
            assert_eq!((groups[0].step, groups[groups.len() - 1].step), (1, step));
            let gaps = groups.windows(2).map(|pair| pair[1].step - pair[0].step);
            assert!(gaps.max().unwrap_or(0) <= 2 + step / 4, "at step {step}");
        }
    }

    #[test]
    fn a_large_group_with_an_advantage_keeps_its_best_and_its_worst() {
        let batch = batch(64, [0; 64].into_iter().chain(-32..32));
        let group = RecordedGroup::of(1, &batch).unwrap();
        let advantages = group.completions.iter().map(|it| it.advantage.unwrap());
        assert_eq!(
            Vec::from_iter(advantages),
            [31., 22., 13., 4., -5., -14., -23., -32.]
        );
    }
}
