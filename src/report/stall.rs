//! Warns of the two ways in which a run with rewards goes on and learns nothing.

use super::rollouts::{SampledBatch, is_ranked};

/// How many generation batches in a row must show a fault before it is reported.
const PATIENCE: usize = 10;
/// The share of a batch's completions from which on it counts as truncated.
const NEARLY_ALL: f64 = 0.9;

/// Counts the generation batches in a row that had no advantage, and those that were nearly all truncated.
#[derive(Default)]
pub struct StallCheck {
    without_advantage: usize,
    truncated: usize,
}

impl StallCheck {
    /// Takes a batch, and returns a warning for each fault that has now lasted [`PATIENCE`] batches.
    pub fn batch(&mut self, batch: &SampledBatch) -> Vec<String> {
        let all = &batch.completions;
        if all.is_empty() || batch.reward_names.is_empty() {
            return Vec::new();
        }
        let lasts = |count: &mut usize, is_faulty: bool| {
            *count = if is_faulty { *count + 1 } else { 0 };
            *count == PATIENCE
        };
        let mut warnings = Vec::new();
        if lasts(&mut self.without_advantage, !batch.groups().any(is_ranked)) {
            warnings.push(format!(
                "in the last {PATIENCE} generation batches, the completions of each prompt all had \
                 the same reward, which teaches nothing. Unless the task is solved, give partial \
                 rewards, add easier prompts, or raise `num_generations` or `temperature`"
            ));
        }
        let truncated = all.iter().filter(|it| it.is_truncated).count();
        if lasts(
            &mut self.truncated,
            truncated as f64 >= NEARLY_ALL * all.len() as f64,
        ) {
            warnings.push(format!(
                "in the last {PATIENCE} generation batches, nearly all completions were cut off \
                 before they ended, so the rewards score unfinished text. Raise \
                 `max_completion_length`, or set `eos_token` if the model ends with another token"
            ));
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::SampledCompletion;

    #[test]
    fn a_fault_is_reported_once_when_it_has_lasted() {
        let mut check = StallCheck::default();
        let mut warned = Vec::new();
        for step in 1..=30 {
            let completion = |reward| SampledCompletion {
                rewards: vec![Some(reward)],
                is_truncated: step > 8,
                ..SampledCompletion::default()
            };
            let warnings = check.batch(&SampledBatch {
                group_size: 2,
                reward_names: vec!["right".into()],
                completions: vec![completion(0.0), completion(f64::from(step == 5))],
            });
            warned.extend(warnings.iter().map(|it| (step, it.contains("cut off"))));
        }
        assert_eq!(warned, [(15, false), (18, true)]);
    }
}
