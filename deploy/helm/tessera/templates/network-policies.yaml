{{- $values := .Values.networkPolicy | default dict }}
{{- if $values.enabled }}
{{- if not $values.apiServer }}
{{- fail "networkPolicy.apiServer is empty, so no webhook could be called; list where the API server's calls come from, such as [{ipBlock: {cidr: 10.0.0.0/28}}]" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "tessera.metadata" (list . "tessera") | nindent 2 }}
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/part-of: tessera}
  policyTypes: [Ingress]
  ingress:
    # A standby passes the ledger's reviews on to the leader.
    - ports: [{port: webhooks, protocol: TCP}]
      from: {{ append $values.apiServer (dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "tessera-controller"))) | toJson }}
    # `kubectl gpu top` asks through the API server.
    - ports: [{port: metrics, protocol: TCP}]
      from: {{ concat $values.apiServer ($values.monitoring | default list) | toJson }}
{{- end }}
