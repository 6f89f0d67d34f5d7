# 10Gi and a quarter of the compute of some GPU, beside other pods of any namespace.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: gpu-share
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: shared.tessera.dev
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: tessera.dev/v1alpha1
              kind: GpuShare
              memory: 10Gi
              compute: 25
---
apiVersion: v1
kind: Pod
metadata:
  name: gpu-share
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: gpu-share}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims: [{name: gpu}]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
