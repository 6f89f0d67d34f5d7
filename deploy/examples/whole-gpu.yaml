# One pod, one GPU of its own. Each pod that names a template gets a new claim.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: whole-gpu
spec:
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
  name: whole-gpu
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: whole-gpu}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims: [{name: gpu}]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
