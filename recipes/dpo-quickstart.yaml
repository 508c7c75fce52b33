# Teach SmolLM2-135M to prefer short replies that offer a remedy, by DPO with LoRA, on a laptop's CPU.
trainer: dpo
# DPO comes after SFT, so it starts from a model that already follows instructions.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: builtin:replies
output_dir: runs/dpo-quickstart

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: all-linear

# The second loss keeps the chosen replies likely while the first pushes the rejected ones down.
loss_type: [sigmoid, sft]
beta: 0.1
learning_rate: 2.0e-3
warmup_steps: 2
per_device_train_batch_size: 4
num_train_epochs: 1
logging_steps: 4

eval_on_start: true
eval_strategy: epoch
# Neither prompt is in the training data.
sample_prompts: ["My kettle stopped working yesterday.", "The courier never came."]
sample_max_new_tokens: 32
