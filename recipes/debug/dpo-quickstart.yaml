# What --debug changes: a tiny random model, and a few steps.
model_name_or_path: debug:llama
output_dir: runs/dpo-quickstart-debug
max_steps: 4
logging_steps: 1
sample_max_new_tokens: 4
