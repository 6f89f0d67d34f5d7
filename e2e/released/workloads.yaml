# What `./dev compat` runs on four H100s, so that the JSON of `kubectl gpu` and the metrics have every key and label.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: idle}
spec:
  devices:
    requests:
      - name: gpu
        exactly: {deviceClassName: gpu.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata: {name: idle}
spec:
  resourceClaims: [{name: gpu, resourceClaimName: idle}]
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sh, -c, "gpu-load --memory 6Gi --utilization 0 & trap exit TERM; wait"]
      resources: {claims: [{name: gpu}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: slice}
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: mig.nvidia.com
          selectors: [{cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '2g.20gb'"}}]
---
apiVersion: v1
kind: Pod
metadata: {name: slice}
spec:
  resourceClaims: [{name: gpu, resourceClaimName: slice}]
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sh, -c, "gpu-load --memory 3Gi --utilization 90 & trap exit TERM; wait"]
      resources: {claims: [{name: gpu}]}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: share}
spec:
  devices:
    requests:
      - name: gpu
        exactly: {deviceClassName: shared.tessera.dev}
    config:
      - opaque:
          driver: gpu.nvidia.com
          parameters: {apiVersion: tessera.dev/v1alpha1, kind: GpuShare, memory: 10Gi, compute: 50}
---
apiVersion: v1
kind: Pod
metadata: {name: share}
spec:
  resourceClaims: [{name: gpu, resourceClaimName: share}]
  containers:
    - name: main
      image: localhost/workload:dev
      command: [sh, -c, "gpu-load --memory 8Gi --utilization 45 & trap exit TERM; wait"]
      resources: {claims: [{name: gpu}]}
---
# More GPUs than the node has.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: waiting}
spec:
  devices:
    requests:
      - name: gpu
        exactly: {deviceClassName: gpu.nvidia.com, count: 8}
---
apiVersion: v1
kind: Pod
metadata: {name: waiting}
spec:
  resourceClaims: [{name: gpu, resourceClaimName: waiting}]
  containers:
    - name: main
      image: localhost/workload:dev
      resources: {claims: [{name: gpu}]}
---
# Its namespace is not translated, so only kube-scheduler has something to say.
apiVersion: v1
kind: Pod
metadata: {name: old-style}
spec:
  containers:
    - name: main
      image: localhost/workload:dev
      resources: {limits: {nvidia.com/gpu: 1}}
