{{- /* For people on call. Nobody is bound to these. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tessera-viewer
rules:
  - {apiGroups: [""], resources: [nodes, namespaces, pods, events, resourcequotas], verbs: [get, list]}
  # `kubectl gpu why` follows a pod's owners.
  - {apiGroups: [apps], resources: [deployments, replicasets, statefulsets, daemonsets], verbs: [get, list]}
  - {apiGroups: [batch], resources: [jobs, cronjobs], verbs: [get, list]}
  # `kubectl gpu fit` judges volumes, taints on devices, and other drivers' devices.
  - {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [list]}
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments]
    verbs: [list]
  - {apiGroups: [resource.k8s.io], resources: [resourceslices, devicetaintrules], verbs: [list]}
  - {apiGroups: [tessera.dev], resources: [gpunodes, gpubudgets], verbs: [get, list]}
  # `kubectl gpu defrag` heeds these.
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceclaimtemplates], verbs: [get, list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    resourceNames: [tessera]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- include "tessera.metadata" (list . "tessera-top") | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [list]}
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - {apiGroups: [""], resources: [secrets], resourceNames: [tessera-metrics-token], verbs: [get]}
