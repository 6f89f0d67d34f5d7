# Each object has one mistake. The first three are also refused by admission.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: misspelt-field}
spec:
  spec:
    devices:
      requests: [{name: gpu, exactly: {deviceClassName: shared.tessera.dev}}]
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters: {apiVersion: tessera.dev/v1alpha1, kind: GpuShare, memroy: 10Gi}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: misspelt-attribute}
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: gpu.nvidia.com
          selectors: [{cel: {expression: "device.attributes['gpu.nvidia.com'].productname == 'Tesla T4'"}}]
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata: {name: misspelt-value}
spec:
  selectors: [{cel: {expression: "device.driver == 'gpu.nvidia.com'"}}]
  config:
    - opaque:
        driver: gpu.nvidia.com
        parameters: {apiVersion: resource.nvidia.com/v1beta1, kind: GpuConfig, sharing: {strategy: MSP}}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata: {name: misspelt-class}
spec:
  devices:
    requests: [{name: gpu, exactly: {deviceClassName: mig.nvidia.con}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: bytes-for-mebibytes}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - {name: main, image: ubuntu:24.04, resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 4Gi}}}
