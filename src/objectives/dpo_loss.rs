//! The loss of one preference pair, for each of TRL's `loss_type`s.
//!
//! With the log-ratio `ρ = log π(y|x) - log π_ref(y|x)` of the chosen answer `w` and of the rejected
//! answer `l`, DPO's own loss (Rafailov et al., arXiv 2305.18290) is
//!
//! ```text
//! loss = -log σ(β (ρ_w - ρ_l))
//! ```

use std::f64::consts::LN_2;

use super::expr::Expr;
use crate::config::{DpoLoss, FDivergence};

/// The constants in the formulas.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct DpoConstants {
    pub beta: f64,
    /// The probability that a label is wrong.
    pub label_smoothing: f64,
    pub divergence: FDivergence,
    /// The α of the α-divergence.
    pub alpha: f64,
    pub discopop_tau: f64,
}

/// What a formula reads of a pair. Each array has the chosen answer's value, then the rejected one's.
#[derive(Clone, Copy)]
pub struct PairValues<'f> {
    pub log_ratios: [Expr<'f>; 2],
    /// The answers' numbers of tokens.
    pub lengths: [Expr<'f>; 2],
    /// For `aot`: the reference's margin on this pair, less its margin that has the same rank in
    /// the batch as the policy's margin on this pair.
    pub margin_shift: Expr<'f>,
    /// For `aot_unpaired`: the log-ratio of the other side's answer that has the same rank in the batch.
    pub rivals: [Expr<'f>; 2],
}

impl DpoConstants {
    /// The pair's loss. It is `None` for `sft`, which is a sum over tokens.
    pub fn pair_loss<'f>(self, loss: DpoLoss, pair: PairValues<'f>) -> Option<Expr<'f>> {
        let (beta, epsilon) = (self.beta, self.label_smoothing);
        let [chosen, rejected] = pair.log_ratios;
        let [w, l] = pair.log_ratios.map(|log_ratio| self.score(log_ratio));
        let z = beta * (w - l);
        let per_token = w / pair.lengths[0] - l / pair.lengths[1];
        let smoothed = |x: Expr<'f>| {
            -((1.0 - epsilon) * (beta * x).log_sigmoid() + epsilon * (-beta * x).log_sigmoid())
        };
        Some(match loss {
            DpoLoss::Sigmoid => -z.log_sigmoid(),
            DpoLoss::SigmoidNorm => -(beta * per_token).log_sigmoid(),
            DpoLoss::Hinge => (1.0 - z).relu(),
            // Equation 17 of arXiv 2310.12036, on the mean score of a token.
            DpoLoss::Ipo => (per_token - 0.5 / beta).square(),
            // Equation 16 of arXiv 2402.00856: the KL divergence from (σ(z), σ(-z)) to (1 - ε, ε).
            DpoLoss::ExoPair => {
                let (win, lose) = (z.log_sigmoid(), (-z).log_sigmoid());
                win.exp() * (win - (-epsilon).ln_1p()) + lose.exp() * (lose - epsilon.ln())
            }
            DpoLoss::NcaPair => {
                let against = (-beta * chosen).log_sigmoid() + (-beta * rejected).log_sigmoid();
                -(beta * chosen).log_sigmoid() - 0.5 * against
            }
            DpoLoss::Robust => {
                (epsilon * (-z).log_sigmoid() - (1.0 - epsilon) * z.log_sigmoid())
                    / (1.0 - 2.0 * epsilon)
            }
            DpoLoss::BcoPair => -(beta * chosen).log_sigmoid() - (-beta * rejected).log_sigmoid(),
            // Equation 4.7 of arXiv 2405.00675, with the probability 1 that the chosen answer wins.
            DpoLoss::SppoHard => (chosen - 0.5 / beta).square() + (rejected + 0.5 / beta).square(),
            DpoLoss::Aot => smoothed(chosen - rejected + pair.margin_shift),
            // Each term of the sorted loss joins two pairs. The chosen answer's pair counts its value,
            // and the rejected answer's pair adds only its own part of the gradient.
            DpoLoss::AotUnpaired => {
                let of_rejected = smoothed(pair.rivals[1] - rejected);
                smoothed(chosen - pair.rivals[0]) + (of_rejected - of_rejected.detach())
            }
            // Equations 7 and 8 of arXiv 2408.06266.
            DpoLoss::ApoZero => (-beta * chosen).sigmoid() + (beta * rejected).sigmoid(),
            DpoLoss::ApoDown => (beta * chosen).sigmoid() + (beta * (rejected - chosen)).sigmoid(),
            // Equation 5 of arXiv 2406.08414. The gate joins the exponent, so no 0 meets an infinity.
            DpoLoss::Discopop => {
                let gate = z / self.discopop_tau;
                (gate.log_sigmoid() - z).exp() - (-gate).sigmoid() * z.log_sigmoid()
            }
            DpoLoss::Udpo if epsilon == 0.0 => -z.log_sigmoid(),
            // Equation 14 of arXiv 2607.03248, scaled so that its steepest slope is 1.
            DpoLoss::Udpo => {
                let a = epsilon / (1.0 - epsilon);
                (a.sqrt() + 1.0) / (a.sqrt() - 1.0) * (z.sigmoid() + a * (-z).sigmoid()).log()
            }
            DpoLoss::Sft => return None,
        })
    }

    /// The derivative `f'(π / π_ref)` of the f-divergence, from the log-ratio.
    fn score(self, log_ratio: Expr) -> Expr {
        let exponent = self.alpha - 1.0;
        match self.divergence {
            FDivergence::ForwardKl => 1.0 - (-log_ratio).exp(),
            FDivergence::JensenShannon => log_ratio.log_sigmoid() + LN_2,
            FDivergence::Alpha if exponent.abs() >= 1e-6 => {
                ((exponent * log_ratio).at_most(80.0).exp() - 1.0) / exponent
            }
            FDivergence::Alpha | FDivergence::ReverseKl => log_ratio,
        }
    }
}
