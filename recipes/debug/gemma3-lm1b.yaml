# What --debug changes: a tiny model, generated sentences, and a few steps.
preset: tiny
config_overrides: {query_pre_attn_scalar: 16, sliding_window: 8, sliding_window_pattern: 2}
dataset_name: builtin:sentences
output_dir: runs/gemma3-lm1b-debug
bf16: false
warmup_steps: 4
per_device_train_batch_size: 4
max_steps: 12
logging_steps: 1
eval_steps: 6
sample_max_new_tokens: 8
