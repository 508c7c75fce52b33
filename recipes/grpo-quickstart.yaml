# Teach SmolLM2-135M to answer a sum rightly and briefly, by GRPO with LoRA, on a laptop's CPU.
trainer: grpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
# Each row has a `prompt` and the right `answer`. The model never sees an answer, only its rewards.
dataset_name: builtin:sums
output_dir: runs/grpo-quickstart

# The first is 1 if the completion's last number is the answer. The second falls from 1 beyond 12 tokens.
reward_funcs: [numeric_answer, length_reward(max=12)]

use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0
lora_target_modules: all-linear

# A step samples 8 completions for each of 4 prompts.
num_generations: 8
per_device_train_batch_size: 32
max_completion_length: 20
learning_rate: 1.0e-3
max_steps: 16
logging_steps: 2

eval_on_start: true
eval_strategy: steps
eval_steps: 16
num_generations_eval: 4
per_device_eval_batch_size: 64
# Neither sum is in the training data.
sample_prompts: ["What is 8 plus 12?", "What is the sum of 13 and 14?"]
sample_max_new_tokens: 20
