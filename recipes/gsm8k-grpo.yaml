# Improve Qwen3 0.6B at grade-school word problems, by GRPO with LoRA, on a GPU.
# This recipe has not run on a GPU, so its settings are a starting point and are not tuned.
trainer: grpo
model_name_or_path: Qwen/Qwen3-0.6B
dataset_name: openai/gsm8k
dataset_config: main
dataset_test_split: test[:256]
output_dir: runs/gsm8k-grpo

# Each row's `question` becomes the user's message.
system_prompt: Solve the problem step by step, and put the final number in \boxed{}.
# Qwen3's thinking would often not end within max_completion_length.
chat_template_kwargs: {enable_thinking: false}
# The first compares the completion's answer with the number after #### in the row's `answer`.
reward_funcs:
  - numeric_answer
  - regex_match(pattern=r'\\boxed\{[^{}]+\}', name='boxed')
reward_weights: [1.0, 0.1]

use_peft: true
lora_r: 16
lora_alpha: 32
lora_dropout: 0
lora_target_modules: all-linear

# A step samples 8 completions for each of 16 prompts, on each device.
num_generations: 8
per_device_train_batch_size: 128
max_completion_length: 512
learning_rate: 2.0e-5
warmup_steps: 10
num_train_epochs: 1
logging_steps: 5
save_steps: 50

eval_on_start: true
eval_strategy: steps
eval_steps: 50
num_generations_eval: 2
per_device_eval_batch_size: 128
