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
    }
    refused "grpo" | "rloo" | "distillation" | "ppo" | "orpo" | "cpo" => "is not supported";
}

impl TrainerKind {
    /// Every trainer.
    pub const ALL: [Self; 5] = [
        Self::Sft,
        Self::Dpo,
        Self::Kto,
        Self::Reward,
        Self::Classify,
    ];

    /// Whether the model has a score head in place of its LM head, and so generates no text.
    pub fn has_score_head(self) -> bool {
        matches!(self, Self::Reward | Self::Classify)
    }

    /// Whether the loss compares the model with a reference model.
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
