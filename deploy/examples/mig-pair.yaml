# Two slices of one GPU, one for each container. Each is the smallest profile with at least 8Gi.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: mig-pair
spec:
  spec:
    devices:
      requests:
        - name: first
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('8Gi')) >= 0
        - name: second
          exactly:
            deviceClassName: mig.nvidia.com
            selectors:
              - cel:
                  expression: device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('8Gi')) >= 0
      constraints:
        - matchAttribute: gpu.nvidia.com/parentUUID
---
apiVersion: v1
kind: Pod
metadata:
  name: mig-pair
spec:
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: mig-pair}
  containers:
    - name: first
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims: [{name: gpu, request: first}]
    - name: second
      image: ubuntu:24.04
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        claims: [{name: gpu, request: second}]
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists}
