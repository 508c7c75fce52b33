# One of `pools` below, or a TPU slice: tpu-v5litepod-2x4, tpu-v6e-16x16, tpu-v5p-2x2x4, v5e-256.
accelerator: a4

# A config for `ft train`. Give it with --set-file.
workload_config: null
# A bash script that runs in place of `ft`. It should end with `exec`, or SIGTERM will not reach the run.
workload_launcher: null
# A .tar.gz in base64, which is unpacked into the working folder.
workload_files: null

workload:
  image: null
  imagePullPolicy: null
  imagePullSecrets: []

  # The size. Give one of these three; with none, it is one node or one slice.
  gpus: null
  nodes: null
  slices: null
  # GPUs, TPU chips or CPU processes on each node. Unset, a whole node's, or one on the CPU.
  devices: null

  # What runs when there is no workload_config.
  recipe: paligemma2
  # Further arguments, such as learning_rate=1e-4. They and `envs` arrive as written: $(NAME) is not expanded.
  defaultArguments: []
  arguments: []
  envs: []
  # A Secret whose keys become variables: HF_TOKEN, FT_JOB_SECRET. Unset, RELEASE-secrets if it exists.
  secretName: null
  # Keys of that Secret which win over the variables that the chart sets.
  secretKeys: []
  configPath: /workload/configs
  configFile: config.yaml

  # Restarts after a failure. A preemption is not counted, and a bad config is not retried.
  max_workload_restarts: 3
  # From SIGTERM to SIGKILL: the time to finish a step and save a checkpoint.
  terminationGracePeriodSeconds: 600

  serviceAccountName: null
  priorityClassName: null
  resources: {}
  nodeSelector: {}
  tolerations: []
  annotations: {}

# Node names to keep to, or to keep off.
targetNodes: []
avoidNodes: []

# A Kueue LocalQueue.
queue: null
tasSettings:
  # Kueue's topology annotations. Unset, pools with RDMA prefer to be close, and others ask for nothing.
  topologyRequest: null
dwsSettings:
  maxRunDurationSeconds: null

volumes:
  # Each is {bucketName, mountPath, mountOptions}.
  gcsMounts: []
  # For a bucket that has no mountOptions. Nodes must see each other's files at once, so no metadata is cached.
  gcsMountOptions: implicit-dirs,metadata-cache:ttl-secs:0,metadata-cache:negative-ttl-secs:0
  # Starts the Cloud Storage FUSE sidecar without gcsMounts, for a claim that is backed by a bucket.
  gcsVolumes: false
  # The same for Parallelstore.
  psVolumes: false
  # Each is {claimName, mountPath}. Several nodes need a claim that is ReadWriteMany.
  pvcMounts: []
  # Where to mount a GKE node's local SSD. It does not outlast the node.
  ssdMountPath: null

network:
  # Unset, it is on for whole nodes of a pool with RDMA, and for several TPU slices.
  hostNetwork: null
  # Without the host's network, the GKE networks of eth0, eth1... Unset: default, gvnic-1, rdma-0 to rdma-7.
  subnetworks: []
  # The installer of NCCL's gIB plugin, for pools with RDMA. Empty leaves it out.
  gibVersion: us-docker.pkg.dev/gce-ai-infra/gpudirect-gib/nccl-plugin-gib:v1.1.0
  # These win over gIB's own settings.
  ncclSettings:
    - name: NCCL_DEBUG
      value: WARN

# Kinds of node. Add your own beside these. `gibTuner` marks a pool with RDMA, and names gIB's tuning for it.
pools:
  a4:
    gpus: 8
    gibTuner: tuner_config_a4.txtpb
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-b200}
  a3-ultra:
    gpus: 8
    gibTuner: tuner_config_a3u.txtpb
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-h200-141gb}
  a3-mega:
    gpus: 8
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-h100-mega-80gb}
  a3-high:
    gpus: 8
    nodeSelector: {cloud.google.com/gke-accelerator: nvidia-h100-80gb}
  # Any node with NVIDIA GPUs, on any cluster.
  gpu:
    gpus: 8
  cpu:
    gpus: 0
