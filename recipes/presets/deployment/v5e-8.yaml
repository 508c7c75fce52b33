# A TPU v5e-8, which `ft plan` then plans for.
extends: tpu
compile_topology: v5e-8
