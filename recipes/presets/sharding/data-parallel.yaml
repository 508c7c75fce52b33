# Every device holds the whole model.
fsdp_parallelism: 1
tensor_parallelism: 1
