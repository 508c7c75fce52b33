# NVIDIA GPUs, in bf16.
backend: cuda
bf16: true
