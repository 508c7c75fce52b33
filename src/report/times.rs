//! Where a run's time goes, and how much of the hardware it uses.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A phase of a run, to which wall time is attributed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RunPhase {
    /// Waiting for the next batch.
    Data,
    /// Forward, backward and update.
    Step,
    Evaluation,
    Generation,
    /// Waiting for a checkpoint or the result to be saved.
    Checkpoint,
}

/// Wall seconds by phase. Displays as one line.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Times {
    pub data: f64,
    pub step: f64,
    pub evaluation: f64,
    pub generation: f64,
    pub checkpoint: f64,
}

impl Times {
    /// Adds `time` to a phase's total.
    pub fn add(&mut self, phase: RunPhase, time: Duration) {
        *match phase {
            RunPhase::Data => &mut self.data,
            RunPhase::Step => &mut self.step,
            RunPhase::Evaluation => &mut self.evaluation,
            RunPhase::Generation => &mut self.generation,
            RunPhase::Checkpoint => &mut self.checkpoint,
        } += time.as_secs_f64();
    }

    /// Each phase's name and seconds.
    pub fn by_phase(&self) -> [(&'static str, f64); 5] {
        [
            ("data", self.data),
            ("step", self.step),
            ("evaluation", self.evaluation),
            ("generation", self.generation),
            ("checkpoint", self.checkpoint),
        ]
    }

    /// The seconds of all phases.
    pub fn total(&self) -> f64 {
        self.by_phase().iter().map(|(_, seconds)| seconds).sum()
    }

    /// `seconds` as a percentage of the total.
    pub fn percent(&self, seconds: f64) -> f64 {
        100.0 * seconds / self.total().max(f64::MIN_POSITIVE)
    }
}

impl fmt::Display for Times {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let parts = self.by_phase().map(|(name, seconds)| {
            format!("{name} {} ({:.0}%)", clock(seconds), self.percent(seconds))
        });
        f.write_str(&parts.join(", "))
    }
}

/// Formats a duration to about three digits, such as `1 min 28 s`.
pub fn clock(seconds: f64) -> String {
    let (whole, minutes) = (seconds as u64, seconds as u64 / 60);
    match minutes {
        0 if seconds < 10.0 => format!("{seconds:.2} s"),
        0 => format!("{seconds:.1} s"),
        1..60 => format!("{minutes} min {} s", whole % 60),
        _ => format!("{} h {} min", minutes / 60, minutes % 60),
    }
}

/// Model FLOPs utilisation (MFU): the model's FLOP/s, and the hardware's peak FLOP/s.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Utilisation {
    pub useful: f64,
    pub peak: f64,
    /// Whether the peak is the vendor's figure. Otherwise it was measured.
    pub is_nominal: bool,
}

impl Utilisation {
    /// The share of the peak, as a percentage.
    pub fn percent(self) -> f64 {
        100.0 * self.useful / self.peak
    }
}

impl fmt::Display for Utilisation {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (unit, name) = if self.peak < 1e13 {
            (1e9, "GFLOP/s")
        } else {
            (1e12, "TFLOP/s")
        };
        let kind = if self.is_nominal {
            "nominal"
        } else {
            "measured"
        };
        write!(
            f,
            "{:.0}% of the {kind} peak ({:.0} of {:.0} {name})",
            self.percent(),
            self.useful / unit,
            self.peak / unit
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_phase_has_its_time_and_its_share() {
        let mut times = Times::default();
        times.add(RunPhase::Step, Duration::from_secs(3600));
        times.add(RunPhase::Step, Duration::from_secs(300));
        times.add(RunPhase::Evaluation, Duration::from_secs(88));
        times.add(RunPhase::Checkpoint, Duration::from_secs(12));
        assert_eq!(
            times.to_string(),
            "data 0.00 s (0%), step 1 h 5 min (98%), evaluation 1 min 28 s (2%), \
             generation 0.00 s (0%), checkpoint 12.0 s (0%)"
        );
    }
}
