{{- $values := .Values.controller }}
{{- $webhookPort := int (dig "webhookPort" 9443 $values) }}
{{- $metricsPort := int (dig "metricsPort" 9400 $values) }}
{{- if eq $webhookPort $metricsPort }}
{{- fail "controller.metricsPort is the same as controller.webhookPort; choose another" }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "tessera.metadata" (list . "tessera-controller") | nindent 2 }}
spec:
  replicas: {{ $values.replicas }}
  {{- if $values.hostNetwork }}
  # A new replica needs the ports of an old one.
  strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  {{- end }}
  selector:
    matchLabels: {app.kubernetes.io/name: tessera-controller}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tessera-controller, app.kubernetes.io/part-of: tessera}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "{{ $metricsPort }}"}
    spec:
      serviceAccountName: tessera-controller
      {{- if $values.hostNetwork }}
      hostNetwork: true
      {{- end }}
      {{- include "tessera.placement" (list . $values) | nindent 6 }}
      affinity: {{ toJson $values.affinity }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/name: tessera-controller}
      containers:
        - name: controller
          {{- include "tessera.image" . | nindent 10 }}
          command: [tessera-controller, serve]
          args:
            - {{ printf "--schedulers=%s" (join "," $values.schedulers) | quote }}
            - --gate-seconds={{ int $values.gateSeconds }}
            - --save-after-seconds={{ int $values.saveAfterSeconds }}
            - --save-for-seconds={{ int $values.saveForSeconds }}
            - --silent-seconds={{ int $values.silentSeconds }}
            - --shared-replicas={{ int .Values.translation.sharedReplicas }}
            {{- if not (dig "gateCostlyPods" true $values) }}
            - --gate-costly-pods=false
            {{- end }}
            {{- $preemption := include "tessera.onOrOff" (dig "preemption" "Report" $values) }}
            {{- if ne $preemption "Report" }}
            - --preemption={{ $preemption }}
            {{- end }}
            {{- $minimumRun := int (dig "minimumRunSeconds" 30 $values) }}
            {{- if ne $minimumRun 30 }}
            - --minimum-run-seconds={{ $minimumRun }}
            {{- end }}
            {{- $evict := include "tessera.onOrOff" (dig "evict" "Crashed" .Values.health) }}
            {{- if ne $evict "Crashed" }}
            - --health-evict={{ $evict }}
            {{- end }}
            {{- if not (dig "lending" "enabled" true .Values.AsMap) }}
            - --lending-is-off
            {{- end }}
            {{- if dig "gangs" "leaderWorkerSet" false .Values.AsMap }}
            - --leader-worker-set-gangs
            {{- end }}
            {{- $grace := int (dig "budgets" "graceSeconds" 120 .Values.AsMap) }}
            {{- if ne $grace 120 }}
            - --budget-grace-seconds={{ $grace }}
            {{- end }}
            {{- if .Values.autoscaler.placeholders }}
            - {{ printf "--placeholder-image=%s" (include "tessera.imageName" .) | quote }}
            {{- end }}
            {{- if eq .Release.Namespace .Values.podSecurity.privilegedNamespace }}
            - --label-namespace
            {{- end }}
            {{- if ne $webhookPort 9443 }}
            - --port={{ $webhookPort }}
            {{- end }}
            {{- if ne $metricsPort 9400 }}
            - --metrics-port={{ $metricsPort }}
            {{- end }}
            {{- if include "tessera.guardsMetrics" . }}
            {{- include "tessera.tokenFlag" . | nindent 12 }}
            {{- end }}
            {{- range .Values.imagePullSecrets }}
            - {{ printf "--image-pull-secret=%s" .name | quote }}
            {{- end }}
            {{- with dig "authentication" "webhookClientCA" "" .Values.AsMap }}
            - {{ printf "--webhook-client-ca=%s" . | quote }}
            {{- end }}
            {{- include "tessera.logFlags" . | nindent 12 }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_NAMESPACE, valueFrom: {fieldRef: {fieldPath: metadata.namespace}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: TESSERA_IMAGE, value: {{ include "tessera.imageName" . | quote }}}
            {{- if and (include "tessera.makesClass" (list . "gpu.nvidia.com")) (not (include "tessera.mapsOldName" .)) }}
            - {name: TESSERA_EXTENDED_RESOURCE, value: "{{ not (not .Values.deviceClasses.extendedResource) }}"}
            {{- end }}
            {{- if hasKey (.Values.topology | default dict) "labels" }}
            - {name: TESSERA_TOPOLOGY_LABELS, value: {{ join "," .Values.topology.labels | default "," | quote }}}
            {{- end }}
          ports:
            - {name: webhooks, containerPort: {{ $webhookPort }}}
            - {name: metrics, containerPort: {{ $metricsPort }}}
          readinessProbe:
            httpGet: {path: /ready, port: webhooks, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          resources: {{ toJson $values.resources }}
          {{- include "tessera.restricted" . | nindent 10 }}
      {{- if include "tessera.guardsMetrics" . }}
          volumeMounts: {{- include "tessera.tokenMount" . | nindent 12 }}
      volumes: {{- include "tessera.tokenVolume" . | nindent 8 }}
      {{- end }}
---
apiVersion: v1
kind: Service
metadata: {{- include "tessera.metadata" (list . "tessera-controller") | nindent 2 }}
spec:
  selector: {app.kubernetes.io/name: tessera-controller}
  ports:
    - {name: webhooks, port: 443, targetPort: webhooks}
{{- if gt (int $values.replicas) 1 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "tessera.metadata" (list . "tessera-controller") | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: tessera-controller}
{{- end }}
---
# The controller fills these two in, and makes them if they are missing. A missing Lease delays its start by ten seconds.
apiVersion: v1
kind: Secret
metadata: {{- include "tessera.metadata" (list . "tessera-webhook-tls") | nindent 2 }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata: {{- include "tessera.metadata" (list . "tessera-controller") | nindent 2 }}

{{- define "tessera.controller.cluster" -}}
- {apiGroups: [""], resources: [nodes, namespaces, resourcequotas], verbs: [list, watch]}
- {apiGroups: [""], resources: [limitranges], verbs: [list]}
- {apiGroups: [""], resources: [persistentvolumes, persistentvolumeclaims], verbs: [list, watch]}
- apiGroups: [storage.k8s.io]
  resources: [storageclasses, csinodes, csidrivers, csistoragecapacities, volumeattachments]
  verbs: [list, watch]
# It deletes borrowed work that a disruption budget protects, after a grace.
- {apiGroups: [""], resources: [pods], verbs: [list, watch, patch, delete]}
- {apiGroups: [""], resources: [pods/status], verbs: [patch]}
- {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
- {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list, watch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
- {apiGroups: [tessera.dev], resources: [gpunodes, gpubudgets], verbs: [list, watch]}
- {apiGroups: [tessera.dev], resources: [gpubudgets/status], verbs: [patch]}
# It keeps a GpuNode that has settings while its Node is gone.
- {apiGroups: [tessera.dev], resources: [gpunodes], verbs: [patch, delete]}
- {apiGroups: [tessera.dev], resources: [gpunodes/status], verbs: [patch]}
- {apiGroups: [""], resources: [nodes], verbs: [get]}
- {apiGroups: [scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [deviceclasses, devicetaintrules, resourceslices], verbs: [list, watch]}
- {apiGroups: [resource.k8s.io], resources: [deviceclasses], resourceNames: [gpu.nvidia.com], verbs: [get, patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [list, watch, create, delete]}
# The API server refuses any patch of a claim whose config is not spelt as it would spell it, so that takes an update.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, patch, update]}
# From Kubernetes 1.36 a change of the allocation also needs resourceclaims/binding.
- {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames: [tessera]
  verbs: [get, update]
{{- end }}
{{- define "tessera.controller.local" -}}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [create, delete]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [list, watch, create, delete]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [tessera-controller], verbs: [get, update]}
# RBAC cannot limit a creation to one name.
- {apiGroups: [""], resources: [secrets], verbs: [create]}
- {apiGroups: [""], resources: [secrets], resourceNames: [tessera-webhook-tls], verbs: [get, update]}
- {apiGroups: [""], resources: [pods], verbs: [create]}
- {apiGroups: [apps], resources: [daemonsets], verbs: [list, watch]}
{{- if .Values.controller.hostNetwork }}
{{- include "tessera.useConstraints" (list . "hostnetwork-v2") }}
{{- end }}
{{- if eq .Release.Namespace .Values.podSecurity.privilegedNamespace }}
- {apiGroups: [""], resources: [namespaces], resourceNames: [{{ .Release.Namespace }}], verbs: [patch]}
{{- end }}
{{- end }}
{{ include "tessera.account" (dict "root" . "name" "tessera-controller" "cluster" (include "tessera.controller.cluster" .) "local" (include "tessera.controller.local" .)) }}
