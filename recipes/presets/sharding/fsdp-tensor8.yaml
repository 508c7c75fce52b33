# Each layer is split over a node's 8 devices, with FSDP across the nodes.
fsdp_parallelism: -1
tensor_parallelism: 8
