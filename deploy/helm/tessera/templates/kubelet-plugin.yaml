{{- $values := .Values.kubeletPlugin }}
{{- $metricsPort := int (dig "metricsPort" 9400 $values) }}
{{- if not (has (toString (dig "maxSurge" 0 (($values.updateStrategy | default dict).rollingUpdate | default dict))) (list "0" "0%" "<nil>")) }}
{{- fail "kubeletPlugin.updateStrategy.rollingUpdate.maxSurge: a node cannot have two plugins; remove it, and use maxUnavailable" }}
{{- end }}

{{- /* What the plugin and the MPS supervisor have in common. Takes the root context and the name. */}}
{{- define "tessera.nodePod" -}}
{{- $root := index . 0 -}}
metadata:
  labels: {app.kubernetes.io/name: {{ index . 1 }}, app.kubernetes.io/part-of: tessera}
  {{- if eq (index . 1) "tessera-kubelet-plugin" }}
  annotations: {prometheus.io/scrape: "true", prometheus.io/port: "{{ int (dig "metricsPort" 9400 $root.Values.kubeletPlugin) }}"}
  {{- end }}
spec:
  # NVML and MPS name processes by their PIDs on the node.
  hostPID: true
  {{- include "tessera.placement" (list $root $root.Values.kubeletPlugin) | nindent 2 }}
  affinity: {{ toJson $root.Values.kubeletPlugin.affinity }}
{{- end }}
{{- define "tessera.usageLabels" -}}
{{ dig "usage" "labels" (list "team" "project" "app" "app.kubernetes.io/name") .Values.AsMap | join "," }}
{{- end }}
{{- define "tessera.nodeFlags" -}}
- --host-root=/host
{{- with .Values.nvidiaDriverRoot }}
- {{ printf "--driver-root=%s" . | quote }}
{{- end }}
{{ include "tessera.logFlags" . }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "tessera.metadata" (list . "tessera-kubelet-plugin") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tessera-kubelet-plugin}
  updateStrategy: {{ toJson $values.updateStrategy }}
  template:
    {{- include "tessera.nodePod" (list . "tessera-kubelet-plugin") | nindent 4 }}
      serviceAccountName: tessera-kubelet-plugin
      # A plugin that stops restores the pods that it has suspended first.
      terminationGracePeriodSeconds: 180
      containers:
        - name: plugin
          {{- include "tessera.image" . | nindent 10 }}
          command: [tessera-kubelet-plugin, serve]
          args:
            {{- include "tessera.nodeFlags" . | nindent 12 }}
            - {{ printf "--kubelet-dir=%s" $values.kubeletDir | quote }}
            - {{ printf "--cdi-dir=/cdi-parent/%s" (base $values.cdiDir) | quote }}
            - {{ printf "--node-cdi-dir=%s" $values.cdiDir | quote }}
            - --uses{{ with .Values.gpus.uses }}={{ join "," . }}{{ end }}
            - --quiet-seconds={{ int .Values.health.quietSeconds }}
            - --hang-seconds={{ int .Values.health.hangSeconds }}
            {{- with .Values.health.fatalXids }}
            - --fatal-xids={{ join "," . }}
            {{- end }}
            {{- with .Values.health.ignoredXids }}
            - --ignored-xids={{ join "," . }}
            {{- end }}
            {{- if .Values.hardware.readOnly }}
            - --read-only
            {{- end }}
            {{- if .Values.nodeLabels.enabled }}
            - --label-node
            {{- end }}
            {{- if .Values.autoscaler.protectCarvedNodes }}
            - --protect-carved-node
            {{- end }}
            {{- if eq .Values.shares.onOverrun "Report" }}
            - --report-overruns-only
            {{- end }}
            {{- if .Values.shares.view }}
            - --share-view
            {{- end }}
            {{- if not (dig "driverFirst" true $values) }}
            - --image-driver-first
            {{- end }}
            {{- if dig "lending" "enabled" true .Values.AsMap }}
            - --lend
            {{- end }}
            {{- with include "tessera.usageLabels" . }}
            - --usage-labels={{ . }}
            {{- end }}
            - --max-return-seconds={{ dig "lending" "maxReturnSeconds" 15 .Values.AsMap | int }}
            - --max-suspend-seconds={{ dig "lending" "maxSuspendSeconds" 1800 .Values.AsMap | int }}
            - --occupied-mib={{ dig "occupiedMiB" 1024 .Values.gpus | int }}
            {{- with .Values.gpus.extraDevices }}
            - --extra-devices={{ join "," . }}
            {{- end }}
            {{- $counters := include "tessera.onOrOff" (dig "counters" "Auto" $values) }}
            {{- if ne $counters "Auto" }}
            - --counters={{ $counters }}
            {{- end }}
            {{- if ne $metricsPort 9400 }}
            - --metrics-port={{ $metricsPort }}
            {{- end }}
            {{- if include "tessera.guardsMetrics" . }}
            {{- include "tessera.tokenFlag" . | nindent 12 }}
            {{- end }}
          env:
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            # Stops NVIDIA's container runtime, where it is the default, from adding its own driver files.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            # glibc would slowly gather freed memory in each of a busy plugin's many threads.
            - {name: GLIBC_TUNABLES, value: glibc.malloc.tcache_count=0}
          ports:
            - {name: metrics, containerPort: {{ $metricsPort }}}
          resources: {{ toJson $values.resources }}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            # A driver container may mount its root after this pod has started.
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: run, mountPath: /run/tessera}
            - {name: state, mountPath: {{ printf "%s/plugins/gpu.nvidia.com" $values.kubeletDir | quote }}}
            - {name: registry, mountPath: {{ printf "%s/plugins_registry" $values.kubeletDir | quote }}}
            # The parent, so that the plugin can make the folder again if it is removed.
            - {name: cdi-parent, mountPath: /cdi-parent, mountPropagation: HostToContainer}
            {{- if include "tessera.guardsMetrics" . }}
            {{- include "tessera.tokenMount" . | nindent 12 }}
            {{- end }}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: run, hostPath: {path: /run/tessera, type: DirectoryOrCreate}}
        - {name: state, hostPath: {path: {{ printf "%s/plugins/gpu.nvidia.com" $values.kubeletDir | quote }}, type: DirectoryOrCreate}}
        - {name: registry, hostPath: {path: {{ printf "%s/plugins_registry" $values.kubeletDir | quote }}, type: Directory}}
        - {name: cdi-parent, hostPath: {path: {{ dir $values.cdiDir | quote }}}}
        {{- if include "tessera.guardsMetrics" . }}
        {{- include "tessera.tokenVolume" . | nindent 8 }}
        {{- end }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata: {{- include "tessera.metadata" (list . "tessera-mps") | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tessera-mps}
  # Restarting this pod ends the work of every MPS client on its node, so the controller replaces it once the node is unused.
  updateStrategy: {type: OnDelete}
  template:
    {{- include "tessera.nodePod" (list . "tessera-mps") | nindent 4 }}
      {{- if include "tessera.isOpenShift" . }}
      serviceAccountName: tessera-mps
      # The API server would fill this in, and put the name back from it after a rollback.
      serviceAccount: tessera-mps
      {{- end }}
      automountServiceAccountToken: false
      containers:
        - name: mps
          {{- include "tessera.image" . | nindent 10 }}
          command: [tessera-kubelet-plugin, mps]
          args:
            {{- include "tessera.nodeFlags" . | nindent 12 }}
          env:
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
          resources: {requests: {cpu: 1m, memory: 16Mi}}
          securityContext: {privileged: true, runAsUser: 0, runAsGroup: 0, readOnlyRootFilesystem: true}
          volumeMounts:
            - {name: host, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            - {name: run, mountPath: /run/tessera}
      volumes:
        - {name: host, hostPath: {path: /}}
        - {name: run, hostPath: {path: /run/tessera, type: DirectoryOrCreate}}

{{- define "tessera.plugin.cluster" -}}
- {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
- {apiGroups: [""], resources: [events], verbs: [create, patch]}
{{- if or (dig "lending" "enabled" true .Values.AsMap) (include "tessera.usageLabels" .) }}
- {apiGroups: [""], resources: [pods, namespaces], verbs: [get, list, watch]}
{{- end }}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list]}
- {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
- {apiGroups: [tessera.dev], resources: [gpunodes], verbs: [list, watch, create]}
- {apiGroups: [tessera.dev], resources: [gpunodes/status], verbs: [update]}
{{- end }}
{{- define "tessera.plugin.local" -}}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [create, patch]}
{{- include "tessera.useConstraints" (list . "privileged") }}
{{- end }}
{{- with include "tessera.useConstraints" (list . "privileged") }}
{{ include "tessera.account" (dict "root" $ "name" "tessera-mps" "local" (trim .)) }}
{{- end }}
{{ include "tessera.account" (dict "root" . "name" "tessera-kubelet-plugin" "cluster" (include "tessera.plugin.cluster" .) "local" (include "tessera.plugin.local" .)) }}
