{{- /* For people on call. Nobody is bound to these. */}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: tessera-viewer
rules:
  - {apiGroups: [""], resources: [nodes, namespaces, pods, events], verbs: [get, list]}
  - {apiGroups: [tessera.dev], resources: [gpunodes], verbs: [get, list]}
  - {apiGroups: [resource.k8s.io], resources: [deviceclasses, resourceclaims, resourceclaimtemplates], verbs: [get, list]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list]}
  - {apiGroups: [apps], resources: [deployments, daemonsets], resourceNames: [tessera-controller, tessera-kubelet-plugin], verbs: [get]}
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
