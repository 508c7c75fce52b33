//! Warns of the ways in which a run with rewards goes on and learns nothing.

use std::collections::VecDeque;

use super::rollouts::{SampledBatch, is_ranked};

/// The generation batches over which a fault must show before it is reported.
const PATIENCE: usize = 10;
/// The share of truncated completions from which on they are reported.
const NEARLY_ALL: f64 = 0.9;
const SAME_REWARD: &str = "the completions of each prompt all had the same reward, which teaches \
    nothing. Unless the task is solved, give partial rewards, add easier prompts, or raise \
    `num_generations` or `temperature`";

/// Watches the newest generation batches, and reports each fault once.
#[derive(Default)]
pub struct StallCheck {
    without_advantage: Fault,
    truncated: Fault,
    /// For each reward, the batches before the first in which it applied, or `None` once it has.
    unapplied: Vec<Option<usize>>,
}

/// How much of each of the newest batches had a fault.
#[derive(Default)]
struct Fault {
    shares: VecDeque<f64>,
    is_reported: bool,
}

impl Fault {
    /// Adds a batch's share. It is true the first time that the mean reaches `limit`.
    fn becomes_due(&mut self, share: f64, limit: f64) -> bool {
        self.shares.push_front(share);
        self.shares.truncate(PATIENCE);
        let mean = self.shares.iter().sum::<f64>() / PATIENCE as f64;
        let is_due = self.shares.len() == PATIENCE && mean >= limit;
        is_due && !std::mem::replace(&mut self.is_reported, true)
    }
}

impl StallCheck {
    /// Takes a batch, and returns a warning for each fault that has now lasted [`PATIENCE`] batches.
    pub fn batch(&mut self, batch: &SampledBatch) -> Vec<String> {
        let all = &batch.completions;
        if all.is_empty() || batch.reward_names.is_empty() {
            return Vec::new();
        }
        let mut warnings = Vec::new();
        let is_flat = !batch.groups().any(is_ranked);
        if self.without_advantage.becomes_due(is_flat.into(), 1.0) {
            warnings.push(format!(
                "in the last {PATIENCE} generation batches, {SAME_REWARD}"
            ));
        }
        self.unapplied.resize(batch.reward_names.len(), Some(0));
        for (index, count) in self.unapplied.iter_mut().enumerate() {
            let applies = all.iter().any(|it| it.rewards[index].is_some());
            *count = count.filter(|_| !applies).map(|it| it + 1);
            if *count == Some(PATIENCE) {
                warnings.push(format!(
                    "the reward `{}` has been None for every completion of {PATIENCE} generation \
                     batches. If it should apply, check the column of right answers with `ft data`",
                    batch.reward_names[index]
                ));
            }
        }
        let truncated = all.iter().filter(|it| it.is_truncated).count();
        let share = truncated as f64 / all.len() as f64;
        if self.truncated.becomes_due(share, NEARLY_ALL) {
            warnings.push(format!(
                "in the last {PATIENCE} generation batches, nearly all completions were cut off \
                 before they ended, so the rewards score unfinished text. Raise \
                 `max_completion_length`, or set `eos_token` if the model ends with another token"
            ));
        }
        warnings
    }

    /// A warning for a run that learned nothing, and ended before [`Self::batch`] could say so.
    pub fn at_end(&self) -> Option<String> {
        let shares = &self.without_advantage.shares;
        let is_due = (1..PATIENCE).contains(&shares.len()) && shares.iter().all(|&it| it == 1.0);
        is_due.then(|| format!("in every generation batch, {SAME_REWARD}"))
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
        assert_eq!(warned, [(15, false), (17, true)]);
        assert_eq!(check.at_end(), None);
    }

    #[test]
    fn a_short_run_without_advantages_and_a_reward_that_never_applies_are_reported() {
        // The second reward differs, but has the weight 0.
        let completion = |reward| SampledCompletion {
            rewards: vec![None, Some(reward)],
            advantage: Some(0.0),
            ..SampledCompletion::default()
        };
        let batch = SampledBatch {
            group_size: 2,
            reward_names: vec!["right".into(), "unweighted".into()],
            completions: vec![completion(0.0), completion(1.0)],
        };
        let mut check = StallCheck::default();
        assert_eq!(check.at_end(), None);
        for _ in 1..PATIENCE {
            assert!(check.batch(&batch).is_empty());
            assert!(check.at_end().is_some());
        }
        let [same, unapplied] = <[String; 2]>::try_from(check.batch(&batch)).unwrap();
        assert!(same.contains("same reward") && unapplied.contains("`right` has been None"));
        assert_eq!((check.batch(&batch), check.at_end()), (vec![], None));
    }
}
