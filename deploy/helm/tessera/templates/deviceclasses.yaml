{{- range $name, $type := include "tessera.classes" . | fromJson }}
{{- if include "tessera.makesClass" (list $ $name) }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $name }}
spec:
  selectors:
    - cel:
        expression: device.driver == 'gpu.nvidia.com' && device.attributes['gpu.nvidia.com'].type == '{{ $type }}'
  {{- if and (eq $type "gpu") (include "tessera.mapsOldName" $) }}
  extendedResourceName: nvidia.com/gpu
  {{- end }}
{{- end }}
{{- end }}
