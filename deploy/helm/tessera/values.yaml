image:
  # Build deploy/Dockerfile, push it where your nodes can pull it, and name it here.
  repository: tessera
  # The chart's version if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The folder of the node that holds the GPU driver. If empty, the usual places are tried.
nvidiaDriverRoot: ""

hardware:
  # Change no GPU setting (MIG mode, instances, compute mode, time slice), and offer only what works without one.
  readOnly: false

gpus:
  # What GPUs may be used for. A GpuNode's spec overrides this for its node or for single GPUs.
  uses: [Whole, MIG, MPS, TimeSlicing]

shares:
  # Stop or Report: what happens to a share that uses more than its memory.
  onOverrun: Stop

health:
  # XID codes to treat as faults of the GPU beside the built-in ones, and codes never to treat so.
  fatalXids: []
  ignoredXids: []
  # How long a GPU must be free of faults, and called sound by the driver, before it is offered again.
  quietSeconds: 60
  # How long one operation on a GPU may take before the GPU counts as hung.
  hangSeconds: 60

log:
  level: info
  json: false

controller:
  # With 0, kube-scheduler alone allocates whole GPUs and published slices.
  replicas: 2
  # The schedulers whose pods are served.
  schedulers: [default-scheduler]
  # A pod's gate comes off after this long, whatever the state of its claims.
  gateSeconds: 30
  # GPUs are saved for a pod that has waited this long (0 saves none), and given back after saveForSeconds.
  saveAfterSeconds: 30
  saveForSeconds: 1800
  # A node whose plugin has been silent this long gets no new claims.
  silentSeconds: 30
  priorityClassName: system-cluster-critical
  resources:
    requests: {cpu: 50m, memory: 64Mi}
  nodeSelector: {}
  affinity: {}
  tolerations: []

kubeletPlugin:
  kubeletDir: /var/lib/kubelet
  # Where the container runtime looks for CDI specs.
  cdiDir: /var/run/cdi
  priorityClassName: system-node-critical
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # These three also place the MPS supervisor.
  nodeSelector: {}
  affinity: {}
  tolerations:
    - operator: Exists
  updateStrategy:
    type: RollingUpdate
    rollingUpdate: {maxUnavailable: 10%}
