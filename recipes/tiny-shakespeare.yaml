# Train a small Llama from scratch on a megabyte of Shakespeare's plays, and have it write more.
# It follows sdbuch/baremetal-gpt. On a laptop, add preset=llama-mini for a model that takes minutes.
preset: llama-160m
config_overrides: {vocab_size: 50688} # GPT-2's 50,257 tokens, padded.
tokenizer_name_or_path: openai-community/gpt2
dataset_name: https://raw.githubusercontent.com/karpathy/char-rnn/master/data/tinyshakespeare/input.txt
output_dir: runs/tiny-shakespeare

token_stream: true
max_length: 256
test_split_size: 0.1
dataloader_drop_last: true

learning_rate: 3.0e-4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.01}
warmup_steps: 200
weight_decay: 0.1
weight_decay_skips: [norm, embedding]

global_batch_size: 128
max_steps: 3000

eval_strategy: steps
eval_steps: 100
save_total_limit: 2

sample_prompts: ["ROMEO:\n"]
sample_temperature: 0.7
sample_max_new_tokens: 128
