//! The trainers, and the values of the keys that choose their losses.

use ft_config::value::choice;

choice! {
    /// What a run optimises.
    #[derive(Default)]
    pub enum TrainerKind {
        /// Supervised fine-tuning, and pre-training.
        #[default]
        Sft = "sft",
        /// Direct preference optimisation, on pairs of a chosen and a rejected answer.
        Dpo = "dpo",
        /// Kahneman-Tversky optimisation, on single answers that are desirable or not.
        Kto = "kto",
        /// A reward model, which scores a chosen answer above a rejected one.
        Reward = "reward",
        /// A sequence classifier, or a regression model.
        Classify = "classify",
        /// Group relative policy optimisation, on sampled completions and their rewards.
        Grpo = "grpo",
        /// REINFORCE with a leave-one-out baseline, on sampled completions and their rewards.
        Rloo = "rloo",
        /// On-policy distillation: a teacher's distribution is learned on the model's own completions.
        Distillation = "distillation",
    }
    refused "ppo" | "orpo" | "cpo" => "is not supported";
}

impl TrainerKind {
    /// Every trainer.
    pub const ALL: [Self; 8] = [
        Self::Sft,
        Self::Dpo,
        Self::Kto,
        Self::Reward,
        Self::Classify,
        Self::Grpo,
        Self::Rloo,
        Self::Distillation,
    ];

    /// Whether the model trains on completions that it samples itself.
    pub fn samples(self) -> bool {
        matches!(self, Self::Grpo | Self::Rloo | Self::Distillation)
    }

    /// Whether reward functions score the sampled completions.
    pub fn has_rewards(self) -> bool {
        matches!(self, Self::Grpo | Self::Rloo)
    }

    /// Whether the model has a score head in place of its LM head, and so generates no text.
    pub fn has_score_head(self) -> bool {
        matches!(self, Self::Reward | Self::Classify)
    }

    /// Whether the loss compares the model with a reference model on the data's own answers.
    pub fn has_reference(self) -> bool {
        matches!(self, Self::Dpo | Self::Kto)
    }
}

choice! {
    /// One of the losses that `loss_type` names for DPO.
    pub enum DpoLoss {
        /// The loss of the DPO paper.
        Sigmoid = "sigmoid",
        /// The hinge loss of SLiC and RSO.
        Hinge = "hinge",
        /// Identity preference optimisation.
        Ipo = "ipo",
        /// Efficient exact optimisation.
        ExoPair = "exo_pair",
        /// Noise contrastive alignment.
        NcaPair = "nca_pair",
        /// Robust DPO, for labels that are flipped with the probability `label_smoothing`.
        Robust = "robust",
        /// Binary classifier optimisation.
        BcoPair = "bco_pair",
        /// Self-play preference optimisation, with hard labels.
        SppoHard = "sppo_hard",
        /// Alignment by optimal transport, over a batch's sorted margins.
        Aot = "aot",
        /// Alignment by optimal transport, over a batch's sorted rewards.
        AotUnpaired = "aot_unpaired",
        /// Anchored preference optimisation that raises the chosen answer.
        ApoZero = "apo_zero",
        /// Anchored preference optimisation that lowers both answers.
        ApoDown = "apo_down",
        /// DiscoPOP's log-ratio modulated loss.
        Discopop = "discopop",
        /// Cross-entropy on the chosen answer.
        Sft = "sft",
        /// The sigmoid loss, with each answer's score divided by its length.
        SigmoidNorm = "sigmoid_norm",
        /// Unbiased DPO, for labels that are flipped with the probability `label_smoothing`.
        Udpo = "udpo",
    }
}

choice! {
    /// The loss that `loss_type` names for KTO.
    pub enum KtoLoss {
        /// The loss of the KTO paper, which estimates the KL divergence on mismatched answers.
        Kto = "kto",
        /// The unpaired form of anchored preference optimisation, which has no KL term.
        ApoZeroUnpaired = "apo_zero_unpaired",
    }
}

choice! {
    /// The loss that `loss_type` names for GRPO.
    pub enum GrpoLoss {
        /// The clipped loss, averaged over all the tokens of a step.
        Dapo = "dapo",
        /// The clipped loss, averaged over each completion's tokens and then over completions.
        Grpo = "grpo",
        /// The clipped loss, with each completion's sum divided by `max_completion_length`.
        DrGrpo = "dr_grpo",
        /// The clipped loss, averaged over the tokens of one device's batch.
        Bnpo = "bnpo",
        /// The policy gradient, weighted by a capped ratio that has no gradient itself.
        Cispo = "cispo",
        /// A smooth gate on the ratio in place of the clip.
        Sapo = "sapo",
        /// The clipped loss, summed over each completion's tokens.
        Luspo = "luspo",
        /// The policy gradient, weighted by a gamma-shaped function of each completion's ratio.
        Vespo = "vespo",
    }
}

choice! {
    /// The standard deviation by which GRPO divides its advantages.
    pub enum RewardScaling {
        /// That of the rewards of one prompt's completions.
        Group = "group" | "true",
        /// That of all the rewards of a generation batch.
        Batch = "batch",
        /// Advantages are not scaled.
        None = "none" | "false",
    }
}

choice! {
    /// How GRPO combines several rewards.
    pub enum Aggregation {
        /// The weighted sum is normalised.
        SumThenNormalize = "sum_then_normalize",
        /// Each reward is normalised in its group, and their weighted sum over the batch.
        NormalizeThenSum = "normalize_then_sum",
    }
}

choice! {
    /// What has a probability ratio of its own in GRPO's loss.
    pub enum ImportanceLevel {
        /// Each token.
        Token = "token",
        /// Each completion, whose ratio is the geometric mean of its tokens'.
        Sequence = "sequence",
    }
}

choice! {
    /// The divergence that keeps the model near the reference model in DPO.
    pub enum FDivergence {
        /// The reverse KL divergence, as in the DPO paper.
        ReverseKl = "reverse_kl",
        /// The forward KL divergence.
        ForwardKl = "forward_kl",
        /// The Jensen-Shannon divergence.
        JensenShannon = "js_divergence",
        /// The α-divergence, with `f_alpha_divergence_coef` as α.
        Alpha = "alpha_divergence",
    }
}

choice! {
    /// PEFT's name for the kind of model that an adapter is for.
    pub enum LoraTask {
        /// A model with an LM head.
        CausalLm = "CAUSAL_LM" | "causal_lm",
        /// A model with a score head.
        SequenceClassification = "SEQ_CLS" | "seq_cls",
    }
}
