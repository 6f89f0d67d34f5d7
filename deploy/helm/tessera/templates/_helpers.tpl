{{/* The metadata of a namespaced object. Takes the root context and a name. */}}
{{- define "tessera.metadata" -}}
name: {{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace }}
labels:
  app.kubernetes.io/name: {{ index . 1 }}
  app.kubernetes.io/part-of: tessera
{{- end }}

{{- define "tessera.imageName" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "tessera.image" -}}
image: {{ include "tessera.imageName" . | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "tessera.logFlags" -}}
- {{ printf "--log-level=%s" .Values.log.level | quote }}
{{- if .Values.log.json }}
- --log-json
{{- end }}
{{- end }}

{{/* Where a pod may run. Takes the root context and the component's values. */}}
{{- define "tessera.placement" -}}
{{- $values := index . 1 -}}
imagePullSecrets: {{ toJson (index . 0).Values.imagePullSecrets }}
priorityClassName: {{ $values.priorityClassName | quote }}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") $values.nodeSelector | toJson }}
tolerations: {{ toJson $values.tolerations }}
{{- end }}

{{/* Empty unless the cluster is OpenShift. */}}
{{- define "tessera.isOpenShift" -}}
{{- if or (dig "podSecurity" "openShift" false .Values.AsMap) (.Capabilities.APIVersions.Has "security.openshift.io/v1") }}yes{{ end }}
{{- end }}

{{/* On OpenShift, the rule that admits an account's pods. Takes the root context and a SecurityContextConstraints' name. */}}
{{- define "tessera.useConstraints" -}}
{{- if include "tessera.isOpenShift" (index . 0) }}
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ index . 1 }}], verbs: [use]}
{{- end }}
{{- end }}

{{/* Empty unless the metrics need a token. */}}
{{- define "tessera.guardsMetrics" -}}
{{- if dig "authentication" "metrics" false .Values.AsMap }}yes{{ end }}
{{- end }}
{{- define "tessera.tokenFlag" -}}
- --metrics-token-file=/etc/tessera/metrics/token
{{- end }}
{{- define "tessera.tokenMount" -}}
- {name: metrics-token, mountPath: /etc/tessera/metrics, readOnly: true}
{{- end }}
{{- define "tessera.tokenVolume" -}}
- {name: metrics-token, secret: {secretName: tessera-metrics-token, items: [{key: token, path: token}]}}
{{- end }}

{{/* What the restricted Pod Security profile asks of a container. */}}
{{- define "tessera.restricted" -}}
securityContext:
  runAsNonRoot: true
  {{- /* OpenShift gives each namespace its own range of IDs. */}}
  {{- if not (include "tessera.isOpenShift" .) }}
  runAsUser: 65532
  runAsGroup: 65532
  {{- end }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* A service account with cluster-wide rules and rules in the release's namespace. */}}
{{- define "tessera.account" -}}
{{- $namespace := .root.Release.Namespace }}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: {{ .name }}, namespace: {{ $namespace }}, annotations: {{ toJson (.annotations | default dict) }}}
{{- range $kind, $rules := dict "ClusterRole" .cluster "Role" .local }}
{{- if $rules }}
{{- $metadata := dict "name" $.name "annotations" ($.annotations | default dict) }}
{{- if eq $kind "Role" }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata: {{ toJson $metadata }}
rules: {{- $rules | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata: {{ toJson $metadata }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ $.name }}}
subjects: [{kind: ServiceAccount, name: {{ $.name }}, namespace: {{ $namespace }}}]
{{- end }}
{{- end }}
{{- end }}

{{- /* A value that may be On or Off, which YAML reads as true and false unless they are in quotes. */}}
{{- define "tessera.onOrOff" -}}
{{- if kindIs "bool" . }}{{ ternary "On" "Off" . }}{{ else }}{{ . }}{{ end }}
{{- end }}

{{- /* The type of device of each DeviceClass, in JSON. */}}
{{- define "tessera.classes" -}}
{{ dict "gpu.nvidia.com" "gpu" "mig.nvidia.com" "mig" "shared.tessera.dev" "share" "vfio.gpu.nvidia.com" "vfio" "vgpu.tessera.dev" "vgpu" | toJson }}
{{- end }}

{{- /* Empty unless the chart makes a DeviceClass. Takes the root context and the name. NVIDIA's driver has three of the
classes, with the same selectors, and may go on serving other nodes. */}}
{{- define "tessera.makesClass" -}}
{{- $root := index . 0 }}
{{- $existing := lookup "resource.k8s.io/v1" "DeviceClass" "" (index . 1) }}
{{- $foreign := and $existing (ne (dig "metadata" "annotations" "meta.helm.sh/release-name" "" $existing) $root.Release.Name) }}
{{- if not (or $foreign (has (index . 1) $root.Values.deviceClasses.skip)) }}yes{{ end }}
{{- end }}

{{- /* Empty unless the chart itself maps nvidia.com/gpu to its class. Before 1.36 the API server drops that field by default,
which Argo CD would show as drift for good, so there the controller sets it. */}}
{{- define "tessera.mapsOldName" -}}
{{- $isKept := semverCompare ">=1.36.0-0" .Capabilities.KubeVersion.Version }}
{{- if and .Values.deviceClasses.extendedResource (or $isKept (not .Values.controller.replicas)) }}yes{{ end }}
{{- end }}
