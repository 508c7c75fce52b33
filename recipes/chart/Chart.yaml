apiVersion: v2
name: ft
description: One training run of ft, as a JobSet on GPUs, TPUs or CPUs
type: application
version: 0.1.0
# Pod failure policies, and a pod's index as a label.
kubeVersion: ">=1.29.0-0"
