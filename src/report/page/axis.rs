//! A chart's axes, and numbers as the page shows them.

use serde::Serialize;

/// A [`Scale::Fitted`] axis is logarithmic if its largest value is this many times its smallest.
const LOG_SCALE_RATIO: f64 = 50.0;

/// A chart's axis, which maps values to positions from 0 to 100.
pub struct ChartAxis {
    /// The values at the two ends of the axis, or their logarithms on a logarithmic one.
    ends: [f64; 2],
    pub is_logarithmic: bool,
    pub ticks: Vec<Tick>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Tick {
    pub at: f64,
    pub label: String,
}

/// How a y-axis chooses its range.
#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// The range fits the values, and is logarithmic if they span a wide ratio.
    Fitted,
    /// The range fits the values, and is never logarithmic.
    Linear,
    FromZero,
    /// The range fits the values, but ends at 100 at most.
    Percent,
}

impl ChartAxis {
    /// An x-axis from step 0 to `last`.
    pub fn of_steps(last: f64) -> Self {
        let last = last.max(1.0);
        Self::linear([0.0, last], round_gap(last).max(1.0))
    }

    /// A y-axis that covers `low` to `high`.
    pub fn of_values(low: f64, high: f64, scale: Scale) -> Self {
        if scale == Scale::Fitted && low > 0.0 && high > LOG_SCALE_RATIO * low {
            return Self::logarithmic(low, high);
        }
        let low = if scale == Scale::FromZero {
            low.min(0.0)
        } else {
            low
        };
        // A flat curve still needs some height.
        let (low, high) = match (
            high - low > (1e-3 * high.abs()).max(1e-30),
            high.abs() > 1e-30,
        ) {
            (true, _) => (low, high),
            (false, true) => (low - 0.05 * low.abs(), high + 0.05 * high.abs()),
            (false, false) if scale == Scale::Percent => (0.0, 100.0),
            (false, false) => (0.0, 1.0),
        };
        let high = if scale == Scale::Percent && low < 100.0 {
            high.min(100.0)
        } else {
            high
        };
        let gap = round_gap(high - low);
        Self::linear(
            [
                (low / gap + 1e-9).floor() * gap,
                (high / gap - 1e-9).ceil() * gap,
            ],
            gap,
        )
    }

    fn linear(ends: [f64; 2], gap: f64) -> Self {
        let [first, last] = ends.map(|end| (end / gap + 1e-6).floor() as i64);
        Self::with_ticks(ends, false, (first..=last).map(|index| index as f64 * gap))
    }

    /// A logarithmic axis whose ends are one or three times a power of ten.
    fn logarithmic(low: f64, high: f64) -> Self {
        let mark = |index: i32| [1.0, 3.0][index as usize % 2] * 10f64.powi(index.div_euclid(2));
        let [first, last] =
            [low.log10().floor(), high.log10().ceil()].map(|power| 2 * power as i32);
        let first = first + i32::from(mark(first + 1) <= low);
        let last = last - i32::from(mark(last - 1) >= high);
        let stride = match last - first {
            ..=7 => 1,
            marks => 2 * (marks / 12 + 1),
        };
        let ticks = (first..=last).filter(|index| index % stride == 0).map(mark);
        Self::with_ticks([first, last].map(|end| mark(end).log10()), true, ticks)
    }

    fn with_ticks(ends: [f64; 2], is_logarithmic: bool, values: impl Iterator<Item = f64>) -> Self {
        let mut axis = Self {
            ends,
            is_logarithmic,
            ticks: Vec::new(),
        };
        let tick = |value| Tick {
            at: axis.place(value),
            label: short(value),
        };
        axis.ticks = values.map(tick).collect();
        axis
    }

    /// The position of `value`, from 0 to 100, rounded to two decimals, which is finer than a
    /// pixel.
    pub fn place(&self, value: f64) -> f64 {
        let value = if self.is_logarithmic {
            value.log10()
        } else {
            value
        };
        let [start, end] = self.ends;
        (1e4 * (value - start) / (end - start)).round() / 100.0
    }
}

/// The gap between ticks: one, two or five times a power of ten, for about five ticks in `span`.
fn round_gap(span: f64) -> f64 {
    let power = 10f64.powf((span / 6.0).log10().floor());
    let mut gaps = [1.0, 2.0, 5.0].into_iter().map(|factor| factor * power);
    gaps.find(|gap| span / gap <= 6.0).unwrap_or(10.0 * power)
}

/// Rounds `value` to `digits` significant digits.
fn rounded(value: f64, digits: usize) -> f64 {
    format!("{value:.*e}", digits - 1).parse().unwrap_or(value)
}

/// Formats a measurement to four significant digits.
pub fn number(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        1e-3..1e3 => rounded(value, 4).to_string(),
        1e3..1e12 if value > 0.0 => indicatif::HumanCount(value.round() as u64).to_string(),
        _ => format!("{:e}", rounded(value, 4)),
    }
}

/// Formats a tick's label, such as `10k`.
fn short(value: f64) -> String {
    match value.abs() {
        0.0 => "0".into(),
        1e-4..1e3 => rounded(value, 6).to_string(),
        1e3..1e6 => format!("{}k", rounded(value / 1e3, 6)),
        1e6..1e9 => format!("{}M", rounded(value / 1e6, 6)),
        _ => format!("{:e}", rounded(value, 6)),
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    fn labels(axis: ChartAxis) -> Vec<String> {
        axis.ticks.into_iter().map(|tick| tick.label).collect()
    }

    #[test]
    fn ticks_are_round() {
        let values = |low, high, scale| labels(ChartAxis::of_values(low, high, scale));
        assert_eq!(
            values(0.12, 0.38, Scale::Fitted),
            ["0.1", "0.15", "0.2", "0.25", "0.3", "0.35", "0.4"]
        );
        assert_eq!(
            values(0.02, 3.0, Scale::Fitted),
            ["0.01", "0.03", "0.1", "0.3", "1", "3"]
        );
        assert_eq!(
            values(2e-5, 2e-5, Scale::FromZero),
            ["0", "5e-6", "1e-5", "1.5e-5", "2e-5"]
        );
        assert_eq!(
            labels(ChartAxis::of_steps(45_000.0)),
            ["0", "10k", "20k", "30k", "40k"]
        );
        assert_eq!(labels(ChartAxis::of_steps(1.0)), ["0", "1"]);
    }

    #[test]
    fn any_values_lie_on_their_axis() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for _ in 0..2000 {
            let mut draw = || {
                [0.0, 100.0, 10f64.powf(random.random_range(-44.0..38.0))]
                    [random.random_range(0..3)]
            };
            let (low, height) = (draw(), draw());
            for scale in [Scale::Fitted, Scale::FromZero] {
                let axis = ChartAxis::of_values(low, low + height, scale);
                assert!((2..=9).contains(&axis.ticks.len()), "{low} {height}");
                for value in [low, low + height] {
                    assert!((0.0..=100.0).contains(&axis.place(value)), "{low} {height}");
                }
            }
        }
    }
}
