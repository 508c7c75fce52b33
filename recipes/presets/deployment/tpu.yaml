# TPUs, in bf16.
backend: pjrt
bf16: true
