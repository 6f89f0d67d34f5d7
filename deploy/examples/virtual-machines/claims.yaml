# Templates for a KubeVirt VirtualMachine's spec.template.spec.resourceClaims. See docs/virtual-machines.md.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: passthrough
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: vfio.gpu.nvidia.com
      config:
        - opaque:
            driver: gpu.nvidia.com
            parameters:
              apiVersion: resource.nvidia.com/v1beta1
              kind: VfioDeviceConfig
              iommu: {backendPolicy: LegacyOnly}
---
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: vgpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: vgpu.tessera.dev
            selectors:
              - cel:
                  expression: device.attributes['gpu.nvidia.com'].profile == 'L4-4Q'
