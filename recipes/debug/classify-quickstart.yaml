# What --debug changes: a tiny random model, and a few steps.
model_name_or_path: debug:llama
output_dir: runs/classify-quickstart-debug
max_steps: 4
logging_steps: 1
