//! Warns of the two ways in which a run with rewards goes on and learns nothing.

use std::collections::VecDeque;

use super::rollouts::{SampledBatch, is_ranked};

/// The generation batches over which a fault must show before it is reported.
const PATIENCE: usize = 10;
/// The share of truncated completions from which on they are reported.
const NEARLY_ALL: f64 = 0.9;

/// Watches the newest generation batches, and reports each fault once.
#[derive(Default)]
pub struct StallCheck {
    without_advantage: Fault,
    truncated: Fault,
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
                "in the last {PATIENCE} generation batches, the completions of each prompt all had \
                 the same reward, which teaches nothing. Unless the task is solved, give partial \
                 rewards, add easier prompts, or raise `num_generations` or `temperature`"
            ));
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
    }
}
