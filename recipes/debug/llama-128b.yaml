# What --debug changes: a tiny model, short rows, and a mesh that any number of devices can be.
preset: [tiny, fsdp]
output_dir: runs/llama-128b-debug
max_length: 64
bf16: false
learning_rate: 3.0e-3
per_device_train_batch_size: 2
save_result: true
