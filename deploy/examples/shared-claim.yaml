# Two pods name one claim, so they run on one node and see the same GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: shared-claim
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-claim-1
spec:
  resourceClaims:
    - {name: gpu, resourceClaimName: shared-claim}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims: [{name: gpu}]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
---
apiVersion: v1
kind: Pod
metadata:
  name: shared-claim-2
spec:
  resourceClaims:
    - {name: gpu, resourceClaimName: shared-claim}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims: [{name: gpu}]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
