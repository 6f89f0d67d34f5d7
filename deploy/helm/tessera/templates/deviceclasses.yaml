{{- $types := dict "gpu.nvidia.com" "gpu" "mig.nvidia.com" "mig" "shared.tessera.dev" "share" "vfio.gpu.nvidia.com" "vfio" "vgpu.tessera.dev" "vgpu" }}
{{- range $name, $type := $types }}
{{- /* NVIDIA's driver has three of these, with the same selectors, and may go on serving other nodes. */}}
{{- $existing := lookup "resource.k8s.io/v1" "DeviceClass" "" $name }}
{{- $foreign := and $existing (ne (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existing) $.Release.Name) }}
{{- if not (or $foreign (has $name $.Values.deviceClasses.skip)) }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- if and (eq $type "gpu") $.Values.deviceClasses.extendedResource }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- end }}
