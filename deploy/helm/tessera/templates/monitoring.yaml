{{- define "tessera.monitored" -}}
name: {{ index . 1 }}
namespace: {{ (index . 0).Release.Namespace }}
labels: {{ merge (dict) (index . 0).Values.metrics.labels (index . 2) | toJson }}
{{- end }}
{{- if .Values.metrics.prometheusOperator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata: {{- include "tessera.monitored" (list . "tessera" dict) | nindent 2 }}
spec:
  selector:
    matchLabels: {app.kubernetes.io/part-of: tessera}
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    # The `namespace` and `pod` of a series are the workload's, not the plugin's.
    - port: metrics
      honorLabels: true
      {{- if include "tessera.guardsMetrics" . }}
      authorization: {credentials: {name: tessera-metrics-token, key: token}}
      {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata: {{- include "tessera.monitored" (list . "tessera" dict) | nindent 2 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "tessera.monitored" (list . "tessera-dashboard" (dict "grafana_dashboard" "1")) | nindent 2 }}
data:
  tessera.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
{{- if include "tessera.guardsMetrics" . }}
---
# Kubernetes puts a token into the Secret, so the chart need not make one up. The account has no rights.
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "tessera.metadata" (list . "tessera-metrics") | nindent 2 }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  {{- include "tessera.metadata" (list . "tessera-metrics-token") | nindent 2 }}
  annotations: {kubernetes.io/service-account.name: tessera-metrics}
{{- end }}
