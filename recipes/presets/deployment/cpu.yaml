# The CPU, in the type that it is fastest in.
backend: cpu
bf16: null
