# What --debug changes: a tiny random model, bundled sums, and a few small steps.
model_name_or_path: debug:qwen3
dataset_name: builtin:sums
dataset_config: null
dataset_test_split: test[:4]
output_dir: runs/gsm8k-grpo-debug
# A random model writes no box, so the second reward is one that chance can earn.
reward_funcs: [numeric_answer, "regex_match(pattern='[a-m]')"]
per_device_train_batch_size: 32
max_completion_length: 8
warmup_steps: 0
max_steps: 4
logging_steps: 1
