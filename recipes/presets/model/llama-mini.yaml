# A Llama of 4 layers that reads bytes, and a schedule that suits it: minutes on a CPU.
preset: llama-160m
config_overrides:
  vocab_size: 320
  hidden_size: 256
  intermediate_size: 704
  num_hidden_layers: 4
  num_attention_heads: 4
  num_key_value_heads: 4
tokenizer_name_or_path: builtin:bytes
learning_rate: 1.0e-3
warmup_steps: 100
global_batch_size: 16
max_steps: 2500
eval_steps: 250
sample_max_new_tokens: 240
