# Below ordinary pods, and above the -10 under which cluster-autoscaler ignores a pod.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: tessera-placeholder
value: -5
preemptionPolicy: Never
description: Pods that show autoscalers what shares and gangs wait for. They never run.
{{- if contains "gke" .Capabilities.KubeVersion.Version }}
---
# GKE admits critical pods only in a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "tessera.metadata" (list . "tessera-critical-pods") | nindent 2 }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- end }}
