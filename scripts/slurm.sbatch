#!/usr/bin/env bash
# Runs an ft command on every node of a Slurm job, and queues it again when its time is up:
#
#   sbatch --nodes=4 scripts/slurm.sbatch recipe paligemma2 output_dir=/shared/runs/paligemma2
#
#SBATCH --job-name=ft
#SBATCH --nodes=2
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --time=4:00:00
# Ten minutes before the limit, the run gets SIGTERM and saves a checkpoint.
#SBATCH --signal=TERM@600
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

# In an allocation, ft starts itself on each node through srun.
ft "$@" --nodes "$SLURM_JOB_NUM_NODES"
status=$?

# scancel ends this script too, so a cancelled job never gets here.
if ((status == 143)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
