# Below ordinary pods, and above the -10 under which cluster-autoscaler ignores a pod.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: tessera-placeholder
value: -5
preemptionPolicy: Never
description: Pods that show autoscalers what shares and gangs wait for. They never run.
---
# GKE admits critical pods only in a namespace that has a quota for them. Argo CD does not tell the chart that it is on GKE.
apiVersion: v1
kind: ResourceQuota
metadata: {{- include "tessera.metadata" (list . "tessera-critical-pods") | nindent 2 }}
spec:
  hard: {pods: 1G}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
{{- if dig "flowControl" "enabled" false .Values.AsMap }}
{{- range $account, $level := dict "tessera-controller" "leader-election" "tessera-kubelet-plugin" "node-high" }}
---
# The levels are those that Kubernetes gives its own leaders and the kubelets' heartbeats.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: {{ $account }}
spec:
  priorityLevelConfiguration: {name: {{ $level }}}
  matchingPrecedence: 450
  distinguisherMethod: {type: ByUser}
  rules:
    - subjects: [{kind: ServiceAccount, serviceAccount: {name: {{ $account }}, namespace: {{ $.Release.Namespace }}}}]
      resourceRules:
        - apiGroups: [coordination.k8s.io]
          resources: [leases]
          verbs: [get, create, update, patch]
          namespaces: [{{ $.Release.Namespace }}]
{{- end }}
{{- end }}
