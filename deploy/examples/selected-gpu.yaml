# A GPU with at least 40Gi whose driver runs CUDA 12.4. docs/reference.md lists the attributes.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: selected-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
            selectors:
              - cel:
                  expression: >-
                    device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('40Gi')) >= 0 &&
                    device.attributes['gpu.nvidia.com'].cudaDriverVersion.compareTo(semver('12.4.0')) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: selected-gpu
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: selected-gpu}
  containers:
    - name: main
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims: [{name: gpu}]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
