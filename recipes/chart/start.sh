#!/usr/bin/env bash
# Prepares a pod, and becomes the command in its arguments.
set -eo pipefail
# One stream, so that the log keeps its order.
exec 2>&1

# Without a Secret, the ranks know each other by a value that only readers of the namespace can see.
export FT_JOB_SECRET=${FT_JOB_SECRET:-$JOBSET_UID}

if [[ -n $WORKLOAD_FILES ]]; then
    tar --extract --gzip --no-same-owner --file "$WORKLOAD_FILES"
fi

# GKE mounts the driver here.
if [[ -d /usr/local/nvidia/lib64 ]]; then
    export LD_LIBRARY_PATH=/usr/local/nvidia/lib64${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi
if [[ -n $NCCL_INIT_SCRIPT ]]; then
    chosen=$(declare -p "${!NCCL_@}")
    # shellcheck source=/dev/null
    source "$NCCL_INIT_SCRIPT" || echo "warning: $NCCL_INIT_SCRIPT failed, so NCCL may not use RDMA"
    eval "$chosen"
    export LD_LIBRARY_PATH=$NCCL_PLUGIN_PATH${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}
fi

exec "$@"
