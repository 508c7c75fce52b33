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

  # The job's size. Set one of gpus, nodes and slices; with none, the job is one node or one slice.
  gpus: null
  nodes: null
  slices: null
  # GPUs, TPU chips or CPU processes on each node. The default is all of a node's, or one CPU process.
  devices: null

  # The recipe that runs when there is no workload_config.
  recipe: paligemma2
  # Measures the links between the devices with `ft doctor`, in place of training.
  doctor: false
  # More arguments for ft, such as learning_rate=1e-4. $(NAME) is not expanded in arguments or in `envs`.
  defaultArguments: []
  arguments: []
  envs: []
  # A Secret whose keys become environment variables, such as HF_TOKEN and FT_JOB_SECRET. The default is
  # RELEASE-secrets, if it exists.
  secretName: null
  # Keys of the Secret that override the environment variables that the chart sets.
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

# Names of nodes that pods must run on (targetNodes) or must avoid (avoidNodes).
targetNodes: []
avoidNodes: []

# The Kueue LocalQueue to submit the job to.
queue: null
tasSettings:
  # Kueue's topology annotations. By default pools with RDMA prefer nearby nodes, and others ask for nothing.
  topologyRequest: null
dwsSettings:
  maxRunDurationSeconds: null

volumes:
  # Cloud Storage buckets to mount, each as {bucketName, mountPath, mountOptions}.
  gcsMounts: []
  # The default mountOptions. Nodes must see each other's files at once, so no metadata is cached.
  gcsMountOptions: implicit-dirs,metadata-cache:ttl-secs:0,metadata-cache:negative-ttl-secs:0
  # Starts the Cloud Storage FUSE sidecar without gcsMounts, for a claim that is backed by a bucket.
  gcsVolumes: false
  # Starts the Parallelstore sidecar, for a claim that is backed by Parallelstore.
  psVolumes: false
  # PersistentVolumeClaims to mount, each as {claimName, mountPath}. Several nodes need ReadWriteMany.
  pvcMounts: []
  # Where to mount a GKE node's local SSD. It does not outlast the node.
  ssdMountPath: null

network:
  # By default, hostNetwork is on for whole nodes of a pool with RDMA, and for several TPU slices.
  hostNetwork: null
  # The GKE networks of eth0, eth1... when hostNetwork is off. The default is default, gvnic-1, rdma-0 to
  # rdma-7.
  subnetworks: []
  # The installer of NCCL's gIB plugin, for pools with RDMA. Empty leaves it out.
  gibVersion: us-docker.pkg.dev/gce-ai-infra/gpudirect-gib/nccl-plugin-gib:v1.1.0
  # NCCL environment variables, which override those that the gIB plugin sets.
  ncclSettings:
    - name: NCCL_DEBUG
      value: WARN

# The node pools that `accelerator` can name; add your own. `gibTuner` marks a pool with RDMA, and names the
# gIB plugin's tuner config for it.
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
