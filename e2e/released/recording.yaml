# `./dev compat --record COMMIT` makes this file by running that commit's programs.
commit: 1f9be21172f34fdb10fc558d316b970189bce37d
commands:
  kubectl-gpu:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --request-timeout:
      takes: value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    --version:
      short: -V
      takes: no-value
  kubectl-gpu completion:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --request-timeout:
      takes: value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    argument 1:
      takes: value
      required: true
      values:
      - kubectl
      - bash
      - zsh
      - fish
      - powershell
  kubectl-gpu cordon:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --dry-run:
      takes: no-value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --request-timeout:
      takes: value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    argument 1:
      takes: value
      required: true
    argument 2:
      takes: value
  kubectl-gpu doctor:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --output:
      short: -o
      takes: value
      default: text
      values:
      - text
      - wide
      - json
      - yaml
    --request-timeout:
      takes: value
    --smoke:
      takes: no-value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    argument 1:
      takes: value
      many: true
  kubectl-gpu drain:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --dry-run:
      takes: no-value
    --force:
      takes: no-value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --request-timeout:
      takes: value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    --timeout:
      takes: value
      default: 5m
    argument 1:
      takes: value
      required: true
    argument 2:
      takes: value
  kubectl-gpu fit:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --at-least:
      takes: value
      default: "0"
    --compute:
      takes: value
    --context:
      takes: value
    --cpu:
      takes: value
    --filename:
      short: -f
      takes: value
    --gpus:
      takes: value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --memory:
      takes: value
    --mig:
      takes: value
    --model:
      takes: value
    --namespace:
      short: -n
      takes: value
    --output:
      short: -o
      takes: value
      default: text
      values:
      - text
      - wide
      - json
      - yaml
    --ram:
      takes: value
    --request-timeout:
      takes: value
    --selector:
      short: -l
      takes: value
    --shared-replicas:
      takes: value
      default: "4"
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    --vgpu:
      takes: value
    argument 1:
      takes: value
  kubectl-gpu lint:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --filename:
      short: -f
      takes: value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --output:
      short: -o
      takes: value
      default: text
      values:
      - text
      - wide
      - json
      - yaml
    --request-timeout:
      takes: value
    --strict:
      takes: no-value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    argument 1:
      takes: value
      many: true
  kubectl-gpu simulate:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --load:
      takes: value
    --namespace:
      short: -n
      takes: value
    --nodes:
      takes: value
      required: true
    --output:
      short: -o
      takes: value
      default: text
      values:
      - text
      - json
      - yaml
    --placements:
      takes: value
    --pods:
      takes: value
      required: true
    --policy:
      takes: value
      default: tessera
      values:
      - tessera
      - spread
      - first-fit
      - best-fit
      - fgd
    --request-timeout:
      takes: value
    --seed:
      takes: value
      default: "0"
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
  kubectl-gpu status:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --output:
      short: -o
      takes: value
      default: text
      values:
      - text
      - wide
      - json
      - yaml
    --request-timeout:
      takes: value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    argument 1:
      takes: value
      many: true
  kubectl-gpu top:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --help:
      short: -h
      takes: no-value
    --idle:
      takes: optional-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --output:
      short: -o
      takes: value
      default: text
      values:
      - text
      - wide
      - json
      - yaml
    --request-timeout:
      takes: value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    argument 1:
      takes: value
      many: true
  kubectl-gpu uncordon:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --dry-run:
      takes: no-value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --request-timeout:
      takes: value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    argument 1:
      takes: value
      required: true
    argument 2:
      takes: value
  kubectl-gpu why:
    --all-namespaces:
      short: -A
      takes: no-value
    --as:
      takes: value
    --context:
      takes: value
    --help:
      short: -h
      takes: no-value
    --kubeconfig:
      takes: value
    --namespace:
      short: -n
      takes: value
    --output:
      short: -o
      takes: value
      default: text
      values:
      - text
      - wide
      - json
      - yaml
    --request-timeout:
      takes: value
    --tessera-namespace:
      takes: value
      env: TESSERA_NAMESPACE
      default: tessera-system
    argument 1:
      takes: value
  tessera-controller:
    --help:
      short: -h
      takes: no-value
    --log-json:
      takes: no-value
    --log-level:
      takes: value
      default: info
    --version:
      short: -V
      takes: no-value
  tessera-controller serve:
    --address:
      takes: value
      required: true
      env: POD_IP
    --gate-seconds:
      takes: value
      default: "30"
    --help:
      short: -h
      takes: no-value
    --label-namespace:
      takes: no-value
    --log-json:
      takes: no-value
    --log-level:
      takes: value
      default: info
    --metrics-port:
      takes: value
      default: "9400"
    --namespace:
      takes: value
      required: true
      env: POD_NAMESPACE
    --placeholder-image:
      takes: value
    --pod:
      takes: value
      required: true
      env: POD_NAME
    --port:
      takes: value
      default: "9443"
    --save-after-seconds:
      takes: value
      default: "30"
    --save-for-seconds:
      takes: value
      default: "1800"
    --schedulers:
      takes: value
      default: default-scheduler
    --shared-replicas:
      takes: value
      default: "4"
    --silent-seconds:
      takes: value
      default: "30"
  tessera-controller uninstall:
    --help:
      short: -h
      takes: no-value
    --log-json:
      takes: no-value
    --log-level:
      takes: value
      default: info
    --namespace:
      takes: value
      required: true
      env: POD_NAMESPACE
  tessera-kubelet-plugin:
    --help:
      short: -h
      takes: no-value
    --log-json:
      takes: no-value
    --log-level:
      takes: value
      default: info
    --version:
      short: -V
      takes: no-value
  tessera-kubelet-plugin mps:
    --driver-root:
      takes: value
    --help:
      short: -h
      takes: no-value
    --host-root:
      takes: value
      default: /
    --log-json:
      takes: no-value
    --log-level:
      takes: value
      default: info
    --run-dir:
      takes: value
      default: /run/tessera
  tessera-kubelet-plugin serve:
    --address:
      takes: value
      env: POD_IP
      default: "0.0.0.0"
    --cdi-dir:
      takes: value
      default: /var/run/cdi
    --driver-root:
      takes: value
    --fatal-xids:
      takes: value
    --hang-seconds:
      takes: value
      default: "60"
    --help:
      short: -h
      takes: no-value
    --host-root:
      takes: value
      default: /
    --ignored-xids:
      takes: value
    --kubelet-dir:
      takes: value
      default: /var/lib/kubelet
    --label-node:
      takes: no-value
    --log-json:
      takes: no-value
    --log-level:
      takes: value
      default: info
    --metrics-port:
      takes: value
      default: "9400"
    --node:
      takes: value
      required: true
      env: NODE_NAME
    --node-cdi-dir:
      takes: value
    --protect-carved-node:
      takes: no-value
    --quiet-seconds:
      takes: value
      default: "60"
    --read-only:
      takes: no-value
    --report-overruns-only:
      takes: no-value
    --run-dir:
      takes: value
      default: /run/tessera
    --uses:
      takes: optional-value
      many: true
      default: Whole,MIG,MPS,TimeSlicing
output:
  doctor:
    ".":
    - Object
    .findings:
    - Array
    ".findings[]":
    - Object
    ".findings[].fix":
    - String
    - Absent
    ".findings[].level":
    - String
    ".findings[].message":
    - String
    ".findings[].name":
    - String
    ".findings[].nodes":
    - Array
    ".findings[].nodes[]":
    - String
  fit:
    ".":
    - Object
    .explanation:
    - String
    .fits:
    - Integer
    .nodes:
    - Object
    .nodes.node-1:
    - Integer
    - Absent
    .obstacle:
    - String
    .request:
    - String
  lint:
    ".":
    - Object
    .findings:
    - Array
    ".findings[]":
    - Object
    ".findings[].field":
    - String
    ".findings[].file":
    - String
    ".findings[].level":
    - String
    ".findings[].line":
    - Integer
    ".findings[].object":
    - String
    ".findings[].problem":
    - String
    .objects:
    - Integer
  simulate:
    ".":
    - Object
    .allocatedGpus:
    - Float
    .allocatedPercent:
    - Float
    .gpus:
    - Integer
    .nodes:
    - Integer
    .placedPods:
    - Integer
    .pods:
    - Integer
    .policy:
    - String
    .requestedGpus:
    - Float
    .unplaced:
    - Object
    .unplaced.several GPUs:
    - Integer
  status:
    ".":
    - Object
    .capacity:
    - Object
    .capacity.allocated:
    - Float
    .capacity.fragmented:
    - Float
    .capacity.free:
    - Float
    .capacity.stranded:
    - Float
    .capacity.total:
    - Float
    .capacity.unavailable:
    - Float
    .models:
    - Object
    .models.NVIDIA H100 80GB HBM3:
    - Object
    .models.NVIDIA H100 80GB HBM3.allocated:
    - Float
    .models.NVIDIA H100 80GB HBM3.fragmented:
    - Float
    .models.NVIDIA H100 80GB HBM3.free:
    - Float
    .models.NVIDIA H100 80GB HBM3.stranded:
    - Float
    .models.NVIDIA H100 80GB HBM3.total:
    - Float
    .models.NVIDIA H100 80GB HBM3.unavailable:
    - Float
    .nodes:
    - Array
    ".nodes[]":
    - Object
    ".nodes[].capacity":
    - Object
    ".nodes[].capacity.allocated":
    - Float
    ".nodes[].capacity.fragmented":
    - Float
    ".nodes[].capacity.free":
    - Float
    ".nodes[].capacity.stranded":
    - Float
    ".nodes[].capacity.total":
    - Float
    ".nodes[].capacity.unavailable":
    - Float
    ".nodes[].cudaVersion":
    - String
    ".nodes[].driverVersion":
    - String
    ".nodes[].gpus":
    - Array
    ".nodes[].gpus[]":
    - Object
    ".nodes[].gpus[].allocations":
    - Array
    ".nodes[].gpus[].allocations[]":
    - Object
    ".nodes[].gpus[].allocations[].claim":
    - String
    ".nodes[].gpus[].allocations[].device":
    - String
    ".nodes[].gpus[].allocations[].gpus":
    - Float
    ".nodes[].gpus[].allocations[].namespace":
    - String
    ".nodes[].gpus[].allocations[].pods":
    - Array
    ".nodes[].gpus[].allocations[].pods[]":
    - String
    ".nodes[].gpus[].allocations[].size":
    - String
    ".nodes[].gpus[].allocations[].type":
    - String
    ".nodes[].gpus[].capacity":
    - Object
    ".nodes[].gpus[].capacity.allocated":
    - Float
    ".nodes[].gpus[].capacity.fragmented":
    - Float
    ".nodes[].gpus[].capacity.free":
    - Float
    ".nodes[].gpus[].capacity.stranded":
    - Float
    ".nodes[].gpus[].capacity.total":
    - Float
    ".nodes[].gpus[].capacity.unavailable":
    - Float
    ".nodes[].gpus[].fault":
    - String
    - "Null"
    ".nodes[].gpus[].index":
    - Integer
    ".nodes[].gpus[].model":
    - String
    ".nodes[].gpus[].name":
    - String
    ".nodes[].gpus[].state":
    - String
    ".nodes[].gpus[].uuid":
    - String
    ".nodes[].name":
    - String
    ".nodes[].offline":
    - String
    - "Null"
  top:
    ".":
    - Object
    .items:
    - Array
    ".items[]":
    - Object
    ".items[].activity":
    - Object
    - "Null"
    ".items[].activity.claim":
    - String
    ".items[].activity.device":
    - String
    ".items[].activity.idleSeconds":
    - Integer
    - "Null"
    ".items[].activity.instance":
    - Integer
    - "Null"
    ".items[].activity.memoryMiB":
    - Integer
    ".items[].activity.namespace":
    - String
    ".items[].activity.peakMemoryMiB":
    - Integer
    ".items[].activity.peakUtilization":
    - Integer
    ".items[].activity.pod":
    - String
    ".items[].activity.utilization":
    - Integer
    ".items[].activity.watchedSeconds":
    - Integer
    ".items[].allocatedMiB":
    - Integer
    ".items[].device":
    - String
    ".items[].fault":
    - String
    - "Null"
    ".items[].gpu":
    - Integer
    ".items[].namespace":
    - String
    ".items[].node":
    - String
    ".items[].pod":
    - String
    ".items[].size":
    - String
    ".items[].smaller":
    - Object
    - "Null"
    ".items[].smaller.share":
    - String
    ".items[].smaller.slice":
    - String
  why:
    ".":
    - Object
    .items:
    - Array
    ".items[]":
    - Object
    ".items[].explanation":
    - Array
    ".items[].explanation[]":
    - String
    ".items[].headline":
    - String
    ".items[].namespace":
    - String
    ".items[].next":
    - String
    - "Null"
    ".items[].obstacle":
    - String
    - "Null"
    ".items[].pod":
    - String
    ".items[].scheduler":
    - String
    - "Null"
    ".items[].state":
    - String
  why POD:
    ".":
    - Object
    .explanation:
    - Array
    ".explanation[]":
    - String
    .headline:
    - String
    .namespace:
    - String
    .next:
    - String
    - "Null"
    .obstacle:
    - String
    - "Null"
    .pod:
    - String
    .scheduler:
    - String
    - "Null"
    .state:
    - String
metrics:
  tessera-controller:
    tessera_allocation_write_seconds:
      type: histogram
      labels:
      - le
    tessera_capacity_gpus:
      type: gauge
      labels:
      - Hostname
      - modelName
      - state
    tessera_evictions:
      type: counter
      labels: []
    tessera_leader:
      type: gauge
      labels: []
    tessera_longest_wait_seconds:
      type: gauge
      labels:
      - reason
    tessera_node_online:
      type: gauge
      labels:
      - Hostname
    tessera_planning_seconds:
      type: histogram
      labels:
      - le
    tessera_refused_allocations:
      type: counter
      labels: []
    tessera_wait_seconds:
      type: histogram
      labels:
      - le
    tessera_waiting_claims:
      type: gauge
      labels:
      - reason
  tessera-kubelet-plugin:
    tessera_gpu_healthy:
      type: gauge
      labels:
      - Hostname
      - UUID
      - modelName
    tessera_gpu_memory_bytes:
      type: gauge
      labels:
      - Hostname
      - UUID
      - modelName
    tessera_gpu_memory_used_bytes:
      type: gauge
      labels:
      - Hostname
      - UUID
      - modelName
    tessera_gpu_utilization_ratio:
      type: gauge
      labels:
      - Hostname
      - UUID
      - modelName
    tessera_kubelet_call_seconds:
      type: histogram
      labels:
      - call
      - le
      - result
    tessera_node_check_ok:
      type: gauge
      labels:
      - Hostname
      - check
    tessera_pod_idle_seconds:
      type: gauge
      labels:
      - GPU_I_ID
      - GPU_I_PROFILE
      - Hostname
      - UUID
      - claim
      - modelName
      - namespace
      - pod
      - type
    tessera_pod_memory_allocated_bytes:
      type: gauge
      labels:
      - GPU_I_ID
      - GPU_I_PROFILE
      - Hostname
      - UUID
      - claim
      - modelName
      - namespace
      - pod
      - type
    tessera_pod_memory_peak_bytes:
      type: gauge
      labels:
      - GPU_I_ID
      - GPU_I_PROFILE
      - Hostname
      - UUID
      - claim
      - modelName
      - namespace
      - pod
      - type
    tessera_pod_memory_used_bytes:
      type: gauge
      labels:
      - GPU_I_ID
      - GPU_I_PROFILE
      - Hostname
      - UUID
      - claim
      - modelName
      - namespace
      - pod
      - type
    tessera_pod_utilization_ratio:
      type: gauge
      labels:
      - GPU_I_ID
      - GPU_I_PROFILE
      - Hostname
      - UUID
      - claim
      - modelName
      - namespace
      - pod
      - type
    tessera_share_overruns:
      type: counter
      labels: []
