# Teach SmolLM2-135M to sort support tickets into four topics, by LoRA and a score head, on a laptop's CPU.
trainer: classify
model_name_or_path: HuggingFaceTB/SmolLM2-135M
dataset_name: builtin:tickets
output_dir: runs/classify-quickstart

use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0
lora_target_modules: all-linear

learning_rate: 1.0e-3
warmup_steps: 4
per_device_train_batch_size: 16
num_train_epochs: 2
logging_steps: 5

# The held-out tickets are sentences that training never sees.
eval_on_start: true
eval_strategy: epoch
