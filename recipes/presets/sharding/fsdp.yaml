# Weights, gradients and moments are spread over all devices.
fsdp_parallelism: -1
tensor_parallelism: 1
