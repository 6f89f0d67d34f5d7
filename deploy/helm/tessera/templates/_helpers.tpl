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

{{/* What the restricted Pod Security profile asks of a container. */}}
{{- define "tessera.restricted" -}}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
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

{{- /* A value that may be On or Off, which YAML reads as true and false unless they are in quotes. */}}
{{- define "tessera.onOrOff" -}}
{{- if kindIs "bool" . }}{{ ternary "On" "Off" . }}{{ else }}{{ . }}{{ end }}
{{- end }}
