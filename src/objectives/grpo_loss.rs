//! The policy losses of GRPO's family, for each token. `r` is the importance ratio `π / π_old` of the
//! token, or its geometric mean over the completion, and `A` is the completion's advantage.

use super::{
    expr::Expr,
    policy_gradient::{PolicyGradient, Surrogate},
};
use crate::config::{GrpoLoss, Settings};

/// What the losses are written over. Each has an element for each token.
#[derive(Clone, Copy)]
pub struct TokenValues<'f> {
    pub log_prob: Expr<'f>,
    pub ratio: Expr<'f>,
    pub advantage: Expr<'f>,
    /// VESPO's weight of the token's completion.
    pub phi: Option<Expr<'f>>,
}

/// The constants of the losses. Each array has the one for a positive advantage, then for a negative.
#[derive(Clone, Copy, PartialEq)]
pub struct GrpoConstants {
    pub loss: GrpoLoss,
    delta: Option<f64>,
    sapo_temperatures: [f64; 2],
    vespo_k: [f64; 2],
    vespo_lambda: [f64; 2],
}

impl GrpoConstants {
    pub fn new(settings: &Settings) -> Self {
        Self {
            loss: settings.grpo_loss().unwrap_or(GrpoLoss::Dapo),
            delta: settings.delta,
            sapo_temperatures: [settings.sapo_temperature_pos, settings.sapo_temperature_neg],
            vespo_k: [settings.vespo_k_pos, settings.vespo_k_neg],
            vespo_lambda: [settings.vespo_lambda_pos, settings.vespo_lambda_neg],
        }
    }

    pub fn token_loss<'f>(self, policy: &PolicyGradient, token: TokenValues<'f>) -> Surrogate<'f> {
        let TokenValues {
            log_prob,
            ratio: r,
            advantage,
            phi,
        } = token;
        let never = advantage * 0.0;
        let (loss, is_high) = match (self.loss, phi) {
            // MiniMax-M1, arXiv 2506.13585.
            (GrpoLoss::Cispo, _) => (
                -r.at_most(policy.epsilon_high).detach() * advantage * log_prob,
                (r - policy.epsilon_high).is_positive() * advantage.is_positive(),
            ),
            // Soft adaptive policy optimisation, arXiv 2511.20347.
            (GrpoLoss::Sapo, _) => {
                let gate = |tau: f64| (tau * (r - 1.0)).sigmoid() * 4.0 / tau;
                let [positive, negative] = self.sapo_temperatures.map(gate);
                (-advantage.select(positive, negative) * advantage, never)
            }
            (_, Some(phi)) => (-phi * advantage * log_prob, never),
            // The others differ only in how they average over the tokens.
            _ => return policy.clipped(r, advantage, self.delta),
        };
        Surrogate {
            loss,
            is_low: never,
            is_high,
        }
    }

    /// VESPO's weight (arXiv 2602.10693), `φ(w) = w^k exp(λ (1 - w))`, of the completion's whole
    /// importance ratio `w`. It has no gradient.
    pub fn phi<'f>(self, log_w: Expr<'f>, advantage: Expr<'f>) -> Expr<'f> {
        let log_w = log_w.clamp(1e-8_f64.ln(), 20.0).detach();
        let [positive, negative] = [0, 1].map(|side| {
            let (k, lambda) = (self.vespo_k[side], self.vespo_lambda[side].max(1e-4));
            k * log_w + lambda * (1.0 - log_w.exp())
        });
        (-advantage).select(negative, positive).exp()
    }
}

/// Schulman's estimate of KL(π ‖ π_ref) at a sampled token, which is never negative.
pub fn kl_estimate<'f>(log_prob: Expr<'f>, reference: Expr<'f>) -> Expr<'f> {
    let log_ratio = reference - log_prob;
    log_ratio.exp() - log_ratio - 1.0
}
