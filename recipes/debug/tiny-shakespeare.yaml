# What --debug changes: a tiny model, generated sentences, and a few steps.
preset: tiny
tokenizer_name_or_path: builtin:bytes
dataset_name: builtin:sentences
output_dir: runs/tiny-shakespeare-debug
max_length: 64
learning_rate: 3.0e-3
warmup_steps: 2
global_batch_size: 8
max_steps: 12
logging_steps: 1
eval_steps: 6
sample_max_new_tokens: 8
