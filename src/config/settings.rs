//! The settings of the model, the optimiser and the run.

use std::path::PathBuf;

use bytesize::ByteSize;
use serde_json::{Map, Value};

use super::arguments::{Arguments, Bounds, Teachers};
use super::choices::{
    Dtype, FourBitType, Interval, Normalization, Optim, RematPolicy, SaveStrategy, Undecayed,
};
use super::metric::BestMetric;
use super::overrides::Overrides;
use super::trainer::{
    Aggregation, FDivergence, ImportanceLevel, LoraTask, RewardScaling, TrainerKind,
};
use ft_config::{
    key::{
        BELOW_ONE, COUNT, COUNT_OR_SHARE, COUNT_OR_UNSET, NOT_NEGATIVE, POSITIVE, SINGLE,
        UP_TO_ONE, keys,
    },
    value::{Names, OrDefault},
};
use ft_data::{DataSettings, ProblemType};
use ft_runtime::device::BackendKind as Backend;

keys! {
    /// Everything that decides a run, under TRL's names. [`Sources`](super::Sources) makes and checks one.
    pub struct Settings {
        "Trainer" {
            /// What to optimise: `sft`, `dpo`, `kto`, `reward`, `classify`, `grpo`, `rloo` or `distillation`. The commands `ft dpo` and so on set it. Some defaults depend on it.
            trainer: TrainerKind = TrainerKind::Sft;
            /// The loss. For SFT it is `nll`. DPO takes one or more of TRL's loss types, such as `ipo` or `[sigmoid, sft]`, KTO takes `kto` or `apo_zero_unpaired`, and GRPO takes `dapo`, `grpo`, `dr_grpo`, `bnpo`, `cispo`, `sapo`, `luspo` or `vespo`.
            loss_type: Names = Names(vec!["nll".into()]);
            /// The weight of each loss in `loss_type`. Unset, each is 1.
            loss_weights: Vec<f64> = Vec::new();
            /// A higher value keeps the model nearer to the reference model: it scales the implicit rewards in DPO and KTO, and the KL penalty in GRPO and RLOO. In distillation it picks the divergence, from forward KL at 0 through Jensen-Shannon to reverse KL at 1.
            beta: f64 = 0.1, NOT_NEGATIVE;
            /// The probability that a pair's label is wrong, for the losses `robust`, `udpo`, `exo_pair`, `aot` and `aot_unpaired`.
            label_smoothing: f64 = 0.0, BELOW_ONE;
            /// The divergence from the reference model: `reverse_kl`, `forward_kl`, `js_divergence` or `alpha_divergence`.
            f_divergence_type: FDivergence = FDivergence::ReverseKl;
            /// The α of `alpha_divergence`.
            f_alpha_divergence_coef: f64 = 0.5;
            /// LD-DPO: the weight of the tokens by which one answer is longer than the other. Unset, they count in full.
            ld_alpha: Option<f64> = None, UP_TO_ONE;
            /// WPO: weigh each pair by the probability that the model gives to its answers.
            use_weighting: bool = false;
            /// The temperature of the `discopop` loss.
            discopop_tau: f64 = 0.05, POSITIVE;
            /// Compute the reference model's log-probabilities of all rows before step 1. A full fine-tune always does. It changes no result.
            precompute_ref_log_probs: bool = false;
            /// TR-DPO: move the reference model towards the trained one as the run goes on. It needs a full fine-tune, and keeps a second copy of the weights in memory and in checkpoints.
            sync_ref_model: bool = false;
            /// With `sync_ref_model`, the trained model's share in the new reference model.
            ref_model_mixup_alpha: f64 = 0.6, UP_TO_ONE;
            /// With `sync_ref_model`, the steps between changes of the reference model.
            ref_model_sync_steps: usize = 512, COUNT;
            /// The weight of the desirable rows' loss.
            desirable_weight: f64 = 1.0, NOT_NEGATIVE;
            /// The weight of the undesirable rows' loss.
            undesirable_weight: f64 = 1.0, NOT_NEGATIVE;
            /// The weight of a penalty that keeps a pair's rewards centred on 0, such as 0.01.
            center_rewards_coefficient: Option<f64> = None, NOT_NEGATIVE;
            /// `single_label_classification`, `multi_label_classification` or `regression`. Unset, the labels decide.
            problem_type: Option<ProblemType> = None;
            /// Train without dropout, whatever `lora_dropout` is.
            disable_dropout: bool = false;
            /// The padding token that a reward model or a classifier is saved with. It scores the last token that is not this one. Unset, it is the model's. No batch is padded.
            pad_token: Option<String> = None;
        }
        "Sampling completions" {
            /// The completions that are sampled for each prompt, and compared with each other.
            num_generations: usize = 8, COUNT;
            /// The most tokens in a completion. With `null`, the model's context is the limit.
            max_completion_length: Option<usize> = Some(512), COUNT;
            /// The fewest tokens in a completion, before which no stop token is sampled.
            min_completion_length: usize = 0;
            /// The completions that are sampled at once, over all devices. Unset, `steps_per_generation` decides.
            generation_batch_size: Option<usize> = None, COUNT;
            /// The batches that are sampled at once. Unset, it is `gradient_accumulation_steps`, so each step samples its own.
            steps_per_generation: Option<usize> = None, COUNT;
            /// The logits are divided by this, both in sampling and in the loss.
            temperature: f64 = 1.0, POSITIVE;
            /// Sample from the likeliest tokens whose probabilities add up to this.
            top_p: f64 = 1.0, UP_TO_ONE;
            /// Sample from this many of the likeliest tokens. At 0, from all.
            top_k: usize = 0;
            /// Leave out the tokens that are less likely than this fraction of the likeliest.
            min_p: Option<f64> = None, UP_TO_ONE;
            /// Above 1, tokens that are already in the prompt or the completion are sampled less often.
            repetition_penalty: f64 = 1.0, POSITIVE;
            /// A system message for every prompt that has none.
            system_prompt: Option<String> = None;
            /// Variables for the chat template, such as `{enable_thinking: false}`.
            chat_template_kwargs: Arguments = Arguments::default();
        }
        "Rewards" {
            /// The reward functions: built-in names, or Python functions as `module.function`.
            reward_funcs: Vec<String> = Vec::new();
            /// A reward model, whose score comes before those of `reward_funcs`.
            reward_model_name_or_path: Option<String> = None;
            /// The weight of each reward, with the reward model's first. Unset, each is 1.
            reward_weights: Vec<f64> = Vec::new();
            /// Seconds that a Python reward function may take for one batch before the run stops. At 0 there is no limit.
            reward_timeout: f64 = 300.0, NOT_NEGATIVE;
            /// The interpreter that runs Python reward functions. Unset, the active environment's.
            python: Option<String> = None;
            /// What advantages are divided by: the standard deviation of the rewards in the `group` or in the `batch`, or `none`.
            scale_rewards: RewardScaling = RewardScaling::Group;
            /// How several rewards combine: `sum_then_normalize`, or `normalize_then_sum` (GDPO), which first normalises each in its group.
            multi_objective_aggregation: Aggregation = Aggregation::SumThenNormalize;
            /// Normalise the advantages of each generation batch to a mean of 0 and a standard deviation of 1.
            normalize_advantages: bool = false;
            /// The lowest and the highest reward, such as `[-1, 1]`. Rewards outside them are clipped.
            reward_clip_range: Option<Bounds> = None;
        }
        "Policy loss" {
            /// How many times each generation batch is trained on.
            num_iterations: usize = 1, COUNT;
            /// The probability ratio is clipped to 1 − `epsilon` from below.
            epsilon: f64 = 0.2, NOT_NEGATIVE;
            /// The ratio is clipped to 1 + `epsilon_high` from above. Unset, it is `epsilon`. For `cispo` it is the cap on the ratio itself, and 5 if unset.
            epsilon_high: Option<f64> = None, NOT_NEGATIVE;
            /// A cap on the ratio that also holds where the advantage is negative.
            delta: Option<f64> = None, POSITIVE;
            /// Whether each `token` has its own probability ratio, or each `sequence` has one (GSPO).
            importance_sampling_level: ImportanceLevel = ImportanceLevel::Token;
            /// Leave the completions that reach `max_completion_length` out of the loss.
            mask_truncated_completions: bool = false;
            /// Multiply the KL penalty by the probability ratio, which makes its gradient unbiased.
            use_bias_correction_kl: bool = true;
            /// Leave out a completion with a negative advantage once its mean KL divergence from the model that sampled it is above this.
            off_policy_mask_threshold: Option<f64> = None;
            /// Train only on this fraction of a batch's tokens, those with the highest entropy.
            top_entropy_quantile: f64 = 1.0, UP_TO_ONE;
            /// The weight of a bonus for the mean entropy of a token.
            entropy_coef: f64 = 0.0;
            /// Apply the bonus only while the entropy is at or below `entropy_target`, and adjust its weight at each step.
            use_adaptive_entropy: bool = false;
            /// With `use_adaptive_entropy`, the entropy to keep, in nats.
            entropy_target: f64 = 0.2;
            /// With `use_adaptive_entropy`, how much the weight changes in a step.
            entropy_coef_delta: f64 = 0.005, NOT_NEGATIVE;
            /// With `use_adaptive_entropy`, the lowest weight.
            entropy_coef_min: f64 = 0.0;
            /// With `use_adaptive_entropy`, the highest weight.
            entropy_coef_max: f64 = 1.0;
            /// The temperature of the `sapo` loss's gate where the advantage is positive.
            sapo_temperature_pos: f64 = 1.0, POSITIVE;
            /// The temperature of the `sapo` loss's gate elsewhere.
            sapo_temperature_neg: f64 = 1.05, POSITIVE;
            /// The exponent of the `vespo` loss's weight where the advantage is not negative.
            vespo_k_pos: f64 = 2.0;
            /// The decay rate of the `vespo` loss's weight where the advantage is not negative.
            vespo_lambda_pos: f64 = 3.0;
            /// The exponent of the `vespo` loss's weight where the advantage is negative.
            vespo_k_neg: f64 = 3.0;
            /// The decay rate of the `vespo` loss's weight where the advantage is negative.
            vespo_lambda_neg: f64 = 2.0;
        }
        "Teacher" {
            /// The model to learn from, which must have the same vocabulary: a Hub id or a folder. A mapping such as `{math: A, code: B}` gives each row the teacher that its `teacher_id` column names.
            teacher_model_name_or_path: Option<Teachers> = None;
            /// The teacher's branch, tag or commit on the Hub.
            teacher_model_revision: Option<String> = None;
            /// The teacher's `dtype` or `revision`, as in `{dtype: bfloat16}`.
            teacher_model_init_kwargs: Arguments = Arguments::default();
        }
        "Model" {
            /// The model to train: a Hub id, a folder, a PEFT adapter to continue training, or `scratch:SHAPE` for random weights.
            model_name_or_path: String = String::new();
            /// The model's branch, tag or commit on the Hub.
            model_revision: Option<String> = None;
            /// The dtype of frozen weights: `bfloat16` or `float32`. Unset or `auto`, it is the checkpoint's. On a CPU, bf16 weights are converted to f32 only as they are used, which gives the same values. A full fine-tune is saved in f32 unless this is `bfloat16`.
            dtype: Option<Dtype> = None;
            /// Compute in bf16. Unset, it is on where the hardware has it.
            bf16: Option<bool> = None;
        }
        "Quantisation" {
            /// Run the layers' matmuls in int8, and hold their frozen weights in int8 alone. A run first checks the result against the unquantised model. `load_in_8bit` means the same.
            int8: bool = false;
            /// As `int8`, but in fp8, on NVIDIA GPUs from Ada and Hopper on.
            fp8: bool = false;
            /// QLoRA: hold the layers' frozen weights in 4 bits, with bitsandbytes' values. Unset, it is on for an adapter that was trained with it.
            load_in_4bit: OrDefault<bool> = OrDefault::implied(false);
            /// The 4-bit type: `nf4` or `fp4`.
            bnb_4bit_quant_type: FourBitType = FourBitType::Nf4;
            /// Also quantise the scales of 4-bit weights, which saves 0.37 bits a weight.
            use_bnb_nested_quant: bool = false;
        }
        "From scratch" {
            /// Multiplies the model's parameter count by about this much, as MaxText does. It must be a power of two.
            global_parameter_scale: Option<usize> = None, COUNT;
            /// Fields of the model's `config.json` to set after `global_parameter_scale`, such as `{vocab_size: 32000}`.
            config_overrides: Overrides = Overrides::default();
            /// The tokenizer: a Hub id, a folder, `builtin:bytes`, or `train:unigram` or `train:bpe` to train one on the data.
            tokenizer_name_or_path: Option<String> = None;
            /// How much text, from the start of the data, a new tokenizer is trained on.
            tokenizer_training_size: ByteSize = ByteSize::mb(10);
        }
        "LoRA" {
            /// Train a LoRA adapter and leave the model's own weights frozen.
            use_peft: bool = false;
            /// The adapter's rank.
            lora_r: OrDefault<usize> = OrDefault::implied(16), COUNT;
            /// The adapter's output is scaled by `lora_alpha / lora_r`.
            lora_alpha: OrDefault<f64> = OrDefault::implied(32.0), POSITIVE;
            /// Dropout on the adapter's input.
            lora_dropout: OrDefault<f64> = OrDefault::implied(0.05), BELOW_ONE;
            /// The layers that get an adapter: names of linear layers, one regular expression, or `all-linear`. Unset, `q_proj` and `v_proj`.
            lora_target_modules: Option<Names> = None;
            /// Modules that train in full and are saved with the adapter.
            lora_modules_to_save: Option<Names> = None;
            /// Use rank-stabilised LoRA, which scales by `lora_alpha / sqrt(lora_r)`.
            use_rslora: OrDefault<bool> = OrDefault::implied(false);
            /// Use DoRA, which also learns the length of each row of an adapted weight.
            use_dora: OrDefault<bool> = OrDefault::implied(false);
            /// PEFT's task type. A reward model or a classifier always has `SEQ_CLS`, so that its score head is trained and saved.
            lora_task_type: LoraTask = LoraTask::CausalLm;
        }
        "Models that read images" {
            /// Freeze the vision tower: it is not trained, gets no LoRA adapter, and needs no backward pass.
            freeze_vision_tower: bool = false;
            /// Freeze the projector between the vision tower and the language model.
            freeze_projector: bool = false;
            /// Freeze the language model and its head.
            freeze_language_model: bool = false;
        }
        "Optimiser" {
            /// The optimiser: `adamw_torch_fused` (AdamW), `adamw_8bit` (AdamW with its moments in 8 bits) or `muon`. Their other names in transformers work too.
            optim: Optim = Optim::AdamW;
            /// Muon's own arguments, such as `momentum=0.9,adjust_lr_fn=original`.
            optim_args: Option<String> = None;
            /// The peak learning rate.
            learning_rate: f64 = 2e-5, NOT_NEGATIVE;
            /// The learning-rate schedule after the warm-up, by its name in transformers, such as `linear` or `cosine`.
            lr_scheduler_type: String = "linear".into();
            /// The schedule's own arguments, such as `{min_lr_rate: 0.1}`.
            lr_scheduler_kwargs: Map<String, Value> = Map::new();
            /// Steps over which the learning rate rises from 0. Below 1, a fraction of the run.
            warmup_steps: f64 = 0.0, COUNT_OR_SHARE;
            /// The warm-up as a fraction of the run, in place of `warmup_steps`.
            warmup_ratio: f64 = 0.0, UP_TO_ONE;
            /// Decoupled weight decay, on all parameters but those that `weight_decay_skips` lists.
            weight_decay: f64 = 0.0, NOT_NEGATIVE;
            /// The parameters that get no weight decay: any of `bias`, `norm` and `embedding`, or `[]`. By default the first two, as in transformers.
            weight_decay_skips: Vec<Undecayed> = vec![Undecayed::Bias, Undecayed::Norm];
            /// The gradient is clipped to this norm. At 0 or below it is not clipped.
            max_grad_norm: f64 = 1.0;
            /// The decay rate of AdamW's first moment.
            adam_beta1: f64 = 0.9, BELOW_ONE;
            /// The decay rate of AdamW's second moment.
            adam_beta2: f64 = 0.999, BELOW_ONE;
            /// AdamW's epsilon, which is added to the square root of the second moment.
            adam_epsilon: f64 = 1e-8, SINGLE;
            /// Label smoothing: the fraction of each target's probability that is spread evenly over the vocabulary.
            label_smoothing_factor: f64 = 0.0, UP_TO_ONE;
            /// The strength of NEFTune's noise on the token embeddings in training. The paper uses 5 to 15.
            neftune_noise_alpha: Option<f64> = None, NOT_NEGATIVE;
        }
        "Batch and length" {
            /// Rows in a batch, on each device. The trainers that sample count completions.
            per_device_train_batch_size: usize = 8, COUNT;
            /// Batches in one step of the optimiser.
            gradient_accumulation_steps: usize = 1, COUNT;
            /// Rows in a step over all devices. It replaces `per_device_train_batch_size` and `gradient_accumulation_steps`, and does not depend on the number of devices.
            global_batch_size: Option<usize> = None, COUNT;
            /// Passes over the data. It may be a fraction.
            num_train_epochs: f64 = 3.0, NOT_NEGATIVE;
            /// The number of steps, which overrides `num_train_epochs`. With -1, the epochs decide.
            max_steps: i64 = -1, COUNT_OR_UNSET;
            /// The seed of every random draw.
            seed: u64 = 42;
        }
        "Evaluation" {
            /// When to measure the held-out loss: `no`, `steps` or `epoch`.
            eval_strategy: Interval = Interval::Never;
            /// Steps between evaluations. Below 1, a fraction of the run. Unset, `logging_steps`.
            eval_steps: Option<f64> = None, COUNT_OR_SHARE;
            /// Steps, or epochs, before the first evaluation.
            eval_delay: f64 = 0.0, NOT_NEGATIVE;
            /// Also evaluate before the first step.
            eval_on_start: bool = false;
            /// Rows in an evaluation batch, on each device. For SFT it is only the multiple to which `dataloader_drop_last` rounds the split. The other trainers average their metrics over such batches, as TRL does.
            per_device_eval_batch_size: usize = 8, COUNT;
            /// The completions that are sampled for each held-out prompt. Unset, `num_generations`.
            num_generations_eval: Option<usize> = None, COUNT;
            /// Before and after training, generate the held-out completions and print the fraction that match exactly.
            eval_exact_match: bool = false;
            /// A regular expression for the part of an answer that must match: the first group of its last match. For GSM8K, `'#### (.+)'`.
            eval_answer_pattern: Option<String> = None;
            /// What a comparison of answers ignores: `none`, `strip` (white space at the ends), `whitespace` (also how words are spaced), `case` (also case), `squad` (also punctuation and articles) or `numeric` (all but the numbers' values).
            eval_answer_normalization: Normalization = Normalization::Strip;
            /// Prompts to continue before training, at each evaluation and at the end.
            sample_prompts: Vec<String> = Vec::new();
            /// The most tokens to generate for a prompt.
            sample_max_new_tokens: usize = 64, COUNT;
            /// The temperature at which `sample_prompts` are continued. At 0, the likeliest token is taken.
            sample_temperature: f64 = 0.0, NOT_NEGATIVE;
        }
        "Output" {
            /// The run's folder, or a `gs://` or `s3://` address. The same command again resumes it; other files are never overwritten.
            output_dir: PathBuf = "trainer_output".into();
            /// When to log metrics: `no`, `steps` or `epoch`.
            logging_strategy: Interval = Interval::Steps;
            /// Steps between logged metrics. Below 1, a fraction of the run.
            logging_steps: f64 = 10.0, COUNT_OR_SHARE;
            /// Also log metrics after the first step.
            logging_first_step: bool = false;
            /// TensorBoard events are written unless this is `none`. No other tracker is supported.
            report_to: Vec<String> = vec!["tensorboard".into()];
            /// Whenever metrics are logged, print the newest completions, and save them as a Parquet file in the run's `completions` folder.
            log_completions: bool = false;
            /// With `log_completions`, how many to print. Unset, all. The file always has all.
            num_completions_to_print: Option<usize> = None;
            /// With `log_completions`, print only one completion of each prompt.
            log_unique_prompts: bool = false;
        }
        "Checkpoints" {
            /// When to save: `no`, `steps`, `epoch`, or `best` (whenever the evaluation improves).
            save_strategy: SaveStrategy = SaveStrategy::Steps;
            /// Steps between checkpoints. Below 1, a fraction of the run.
            save_steps: f64 = 500.0, COUNT_OR_SHARE;
            /// The most checkpoints to keep. The newest and the best always stay. Unset or 0, all do.
            save_total_limit: Option<usize> = None;
            /// Leave the optimiser out of checkpoints, which then cannot be resumed from.
            save_only_model: bool = false;
            /// Write the trained model at the end. Turn it off for a run that only measures.
            save_result: bool = true;
            /// A checkpoint to start from. Unset, it is the newest in `output_dir`.
            resume_from_checkpoint: Option<PathBuf> = None;
            /// Resume a run from an older version of `ft` even though this version tokenises or masks its rows differently.
            resume_relabelled: bool = false;
            /// Make the best checkpoint's weights the result, in place of the last step's.
            load_best_model_at_end: bool = false;
            /// What makes a checkpoint the best: `loss`, or another of the trainer's metrics, such as `rewards/accuracies` or `accuracy`. SFT has `perplexity`, `mean_token_accuracy`, and `exact_match`, `macro_f1` and `vqa_accuracy`, for which each evaluation generates the held-out answers. GRPO and RLOO have `reward`, and `rewards/NAME/mean` for each function. Unset, it is `reward` for those two, and otherwise `loss`.
            metric_for_best_model: Option<BestMetric> = None;
            /// Whether a higher `metric_for_best_model` is better. Unset, it is for all but `loss`, `perplexity`, `mse`, `rmse` and `mae`.
            greater_is_better: Option<bool> = None;
            /// Stop after this many evaluations in a row that do not improve on the best.
            early_stopping_patience: Option<usize> = None, COUNT;
            /// The amount by which an evaluation must beat the best to reset `early_stopping_patience`.
            early_stopping_threshold: f64 = 0.0, NOT_NEGATIVE;
        }
        "Hub" {
            /// Upload the result when training ends, with the token in `HF_TOKEN` or from `hf auth login`.
            push_to_hub: bool = false;
            /// The repository, as `name` or `owner/name`. Unset, the last part of `output_dir`.
            hub_model_id: Option<String> = None;
            /// Whether a repository that has to be created is private. Unset, it is.
            hub_private_repo: Option<bool> = None;
            /// The branch to upload to. Unset, `main`.
            hub_revision: Option<String> = None;
        }
        "Hardware and memory" {
            /// `auto`, `cpu`, `cuda`, `pjrt` (TPUs and other XLA devices) or `reference` (plain Candle ops, for checking).
            backend: Backend = Backend::Auto;
            /// Makes `backend=auto` choose the CPU.
            use_cpu: bool = false;
            /// Recompute each block in the backward pass. Unset, as much as memory needs.
            gradient_checkpointing: Option<bool> = None;
            /// What is recomputed in the backward pass: `none` (a block keeps every activation), `minimal`, `save_qkv_proj`, `qkv_proj_offloaded` or `full` (a block keeps only its input), and for long rows `chunked`, `nested` or `offloaded`.
            remat_policy: Option<RematPolicy> = None;
            /// The most tokens in a micro-batch. It changes speed and memory, never the result. Unset, it is chosen to fit in memory.
            micro_batch_tokens: Option<usize> = None, COUNT;
            /// The memory to plan for on each device, such as `8GiB`. Unset, what is free.
            max_memory: Option<ByteSize> = None;
            /// The most memory for generation's KV cache on each device, such as `4GiB`. Unset, half of what is free on a CPU, and three quarters on an accelerator.
            kv_cache_size: Option<ByteSize> = None;
            /// The most sequences that each device generates at once, up to 8,192. Unset, 256 on a CPU and 1,024 on an accelerator.
            max_num_seqs: Option<usize> = None, COUNT;
            /// The hardware that `ft plan` plans for, such as `h100-8`, `a4` or `v5e-256`. Unset, this machine.
            compile_topology: Option<String> = None;
            /// The number of slices or nodes of `compile_topology`.
            compile_topology_num_slices: usize = 1, COUNT;
            /// Flags for the TPU's compiler, which go before those in `LIBTPU_INIT_ARGS`.
            libtpu_init_args: Vec<String> = Vec::new();
            /// Where `backend=pjrt` keeps compiled programs, and `ft plan` saves them. Unset, `~/.cache/ft/xla`.
            compile_cache_dir: Option<PathBuf> = None;
            /// The CPU kernel for int8 matmuls: `amx`, `avx512-vnni`, `avx-vnni`, `avx2` or `portable`. All give the same result. Unset, the fastest.
            int8_kernel: Option<String> = None;
            /// On Hopper and Blackwell GPUs, run attention through cuDNN where it is installed and covers the mask.
            cudnn: bool = true;
            /// After training, log the time that each kind of op took.
            profile: bool = false;
        }
        "Several devices" {
            /// Devices on each node, unless `--devices` is given. Unset, every accelerator, or one CPU process.
            nproc_per_node: Option<usize> = None, COUNT;
            /// Devices on all nodes together, as accelerate counts them.
            num_processes: Option<usize> = None, COUNT;
            /// The FSDP size: devices that each hold a shard of the weights, gradients and optimiser state. -1 takes all that are left.
            fsdp_parallelism: i64 = 1, COUNT_OR_UNSET;
            /// The tensor-parallel size: devices that each compute a shard of every layer. -1 takes all that are left.
            tensor_parallelism: i64 = 1, COUNT_OR_UNSET;
            /// The devices that share the tokens of each micro-batch, so that one long row can span them. -1 takes all that are left.
            context_parallelism: i64 = 1, COUNT_OR_UNSET;
            /// Whether FSDP frees each gathered weight after use. By default it does so only if the gathered weights do not fit.
            reshard_after_forward: Option<bool> = None;
            /// Seconds without a heartbeat after which a rank counts as frozen or cut off.
            heartbeat_timeout: f64 = 60.0, POSITIVE;
            /// Seconds that ranks wait for one that has not joined, or that is alive but hangs. Downloads and saves do not count.
            ddp_timeout: f64 = 1800.0, POSITIVE;
        }
        /// The data keys, which in YAML sit beside the others.
        data: DataSettings;
        /// What [`Settings::for_whole_job`] remembers. It has no keys.
        unscaled: UnscaledBatch;
    }
}

/// The rows in one device's training and evaluation batches, from before the batch sizes were scaled to the whole job.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct UnscaledBatch(pub(super) Option<usize>, pub(super) Option<usize>);
