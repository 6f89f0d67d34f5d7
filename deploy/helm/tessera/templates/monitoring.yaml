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
    - {port: metrics, honorLabels: true}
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
