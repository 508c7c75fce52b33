//! The time that training steps wait for collectives, and the warning when that is long.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::times::clock;

/// The first steps compile programs and open connections, so they say little about the links.
const WARM_UP_STEPS: usize = 3;
/// The steps whose waiting is judged together, so that one slow step does not set off the warning.
const JUDGED_STEPS: usize = 10;
const LARGE_SHARE: f64 = 0.3;

/// How long some steps waited for collectives. Displays as a phrase.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CollectiveWait {
    /// The seconds of waiting, as the mean over the ranks.
    pub seconds: f64,
    /// The wall seconds of those steps.
    pub of_seconds: f64,
}

impl CollectiveWait {
    pub fn add(&mut self, step: Self) {
        self.seconds += step.seconds;
        self.of_seconds += step.of_seconds;
    }

    fn share(self) -> f64 {
        self.seconds / self.of_seconds.max(f64::MIN_POSITIVE)
    }
}

impl fmt::Display for CollectiveWait {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let percent = 100.0 * self.share();
        write!(
            f,
            "{} ({percent:.0}% of the steps' time)",
            clock(self.seconds)
        )
    }
}

/// Notices, once, that a job on accelerators spends much of its steps waiting for collectives.
pub struct SlowLinkCheck {
    /// The command that measures the job's links, until it has been recommended.
    remedy: Option<String>,
    steps: usize,
    recent: CollectiveWait,
}

impl SlowLinkCheck {
    pub fn new(devices_per_node: usize, nodes: usize) -> Self {
        Self {
            remedy: Some(format!(
                "ft doctor --devices {devices_per_node} --nodes {nodes}"
            )),
            steps: 0,
            recent: CollectiveWait::default(),
        }
    }

    /// Records a step, and returns the warning if it is due.
    pub fn step(&mut self, wait: CollectiveWait) -> Option<String> {
        self.steps += 1;
        let judged = self.steps.checked_sub(WARM_UP_STEPS + 1)? + 1;
        self.recent.add(wait);
        let recent =
            (judged.is_multiple_of(JUDGED_STEPS)).then(|| std::mem::take(&mut self.recent))?;
        let remedy = self.remedy.take_if(|_| recent.share() >= LARGE_SHARE)?;
        Some(format!(
            "the last {JUDGED_STEPS} steps waited for collectives for {recent}. `{remedy}` measures \
             the links. If they are sound, a larger batch on each device hides more of the traffic"
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The steps that warn, given each step's share of waiting.
    fn warnings(shares: impl Iterator<Item = f64>) -> Vec<(usize, String)> {
        let mut check = SlowLinkCheck::new(8, 4);
        let step = |(step, seconds)| {
            let wait = CollectiveWait {
                seconds,
                of_seconds: 1.0,
            };
            Some((step, check.step(wait)?))
        };
        (1..).zip(shares).filter_map(step).collect()
    }

    #[test]
    fn lasting_waits_warn_once_and_a_slow_start_or_step_does_not() {
        let usual = |step| if step < 3 || step == 20 { 0.99 } else { 0.2 };
        assert_eq!(warnings((0..100).map(usual)), []);

        let slowing = |step| if step < 13 { 0.1 } else { 0.5 };
        let [(23, warning)] = &warnings((0..100).map(slowing))[..] else {
            panic!("one warning is due, after step 23");
        };
        assert!(warning.contains("5.00 s (50% "), "{warning}");
        assert!(warning.contains("`ft doctor --devices 8 --nodes 4`"));
    }
}
