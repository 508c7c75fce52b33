//! GRPO's two uses of the entropy: choosing the tokens that train, and a bonus for exploring.

use anyhow::Result;

use super::rollouts::{ForwardPasses, PolicyState, Rollout, TokenScores};
use crate::config::Settings;

/// The bonus `coefficient * mean entropy`, which is subtracted from the loss.
#[derive(Clone, Copy, PartialEq)]
pub struct EntropyBonus {
    initial: f64,
    adaptive: Option<Adaptive>,
}

/// Skywork-OR1's controller (arXiv 2505.22312). The bonus applies only while the entropy is at most its
/// target, and the coefficient then rises with each step. Otherwise it falls.
#[derive(Clone, Copy, PartialEq)]
struct Adaptive {
    target: f64,
    delta: f64,
    bounds: [f64; 2],
}

impl EntropyBonus {
    pub fn of(settings: &Settings) -> Option<Self> {
        let adaptive = settings.use_adaptive_entropy.then_some(Adaptive {
            target: settings.entropy_target,
            delta: settings.entropy_coef_delta,
            bounds: [settings.entropy_coef_min, settings.entropy_coef_max],
        });
        let initial = settings.entropy_coef;
        (initial != 0.0 || adaptive.is_some()).then_some(Self { initial, adaptive })
    }

    fn coefficient(self, state: PolicyState) -> f64 {
        state.entropy_coef.unwrap_or(self.initial)
    }

    /// The coefficient that the next step applies.
    pub fn applied(self, state: PolicyState) -> f64 {
        match self.adaptive.is_none() || state.is_entropy_low {
            true => self.coefficient(state),
            false => 0.0,
        }
    }

    /// Adapts to a step that had this mean `entropy`, and returns the coefficient.
    pub fn update(self, entropy: f64, state: &mut PolicyState) -> f64 {
        if let Some(adaptive) = self.adaptive {
            let (before, [least, most]) = (self.coefficient(*state), adaptive.bounds);
            state.is_entropy_low = entropy <= adaptive.target;
            state.entropy_coef = Some(match state.is_entropy_low {
                true => most.min(before + adaptive.delta),
                false => least.max(before - adaptive.delta),
            });
        }
        self.coefficient(*state)
    }
}

/// For each token of each rollout, whether its entropy is in the top `share` of its forward pass, which
/// holds `pass_size` of all ranks' completions (Wang et al., arXiv 2506.01939). `lengths` are theirs.
pub fn high_entropy_masks(
    passes: &dyn ForwardPasses,
    (rollouts, scores): (&[Rollout], &[TokenScores]),
    lengths: &[f64],
    pass_size: usize,
    share: f64,
) -> Result<Vec<Vec<bool>>> {
    // The bits of a number that is not negative are ordered as the numbers are.
    let bits = |entropy: &f32| entropy.max(0.0).abs().to_bits();
    // A token reaches the interpolated quantile if it reaches the token above that. A quantile that falls
    // on a token must not pass it by a rounding error.
    let rank = |pass: &[f64]| ((1.0 - share) * (pass.iter().sum::<f64>() - 1.0) - 1e-6).ceil();
    let ranks = Vec::from_iter(lengths.chunks(pass_size).map(rank));

    // The thresholds are found bit by bit from counts, so that the entropies stay on their ranks.
    let mut thresholds = vec![0_u32; ranks.len()];
    for bit in (0..31).rev() {
        let mut below = vec![0.0; ranks.len()];
        for (rollout, scores) in rollouts.iter().zip(scores) {
            let pass = rollout.index() / pass_size;
            let trial = thresholds[pass] | 1 << bit;
            below[pass] += scores
                .entropies
                .iter()
                .filter(|it| bits(it) < trial)
                .count() as f64;
        }
        for (pass, below) in passes.sum_over_ranks(&below)?.into_iter().enumerate() {
            thresholds[pass] |= u32::from(below <= ranks[pass]) << bit;
        }
    }
    let mask = |(rollout, scores): (&Rollout, &TokenScores)| {
        // A group's first tokens have the same entropy, and rounding must not decide between them.
        let threshold = f32::from_bits(thresholds[rollout.index() / pass_size]) * (1.0 - 1e-5);
        Vec::from_iter(scores.entropies.iter().map(|it| it.max(0.0) >= threshold))
    };
    Ok(rollouts.iter().zip(scores).map(mask).collect())
}
