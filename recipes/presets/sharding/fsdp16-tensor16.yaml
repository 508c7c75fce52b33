# FSDP 16 by tensor 16 on each slice of 256 chips, and data parallel across slices.
fsdp_parallelism: 16
tensor_parallelism: 16
