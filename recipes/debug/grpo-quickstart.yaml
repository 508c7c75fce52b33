# What --debug changes: a tiny random model, and a few steps.
model_name_or_path: debug:llama
output_dir: runs/grpo-quickstart-debug
dataset_test_split: test[:4]
# A random model gets no sum right, so the second reward is one that chance can earn.
reward_funcs: [numeric_answer, "regex_match(pattern='[a-m]')"]
max_completion_length: 8
max_steps: 4
logging_steps: 1
eval_steps: 4
sample_max_new_tokens: 4
