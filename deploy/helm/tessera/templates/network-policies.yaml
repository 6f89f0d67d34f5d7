{{- $values := .Values.networkPolicy | default dict }}
{{- if $values.enabled }}
{{- if not $values.apiServer }}
{{- fail "networkPolicy.apiServer is empty, so no webhook could be called; list where the API server's calls come from, such as [{ipBlock: {cidr: 10.0.0.0/28}}]" }}
{{- end }}
{{- $apiServer := $values.apiServer }}
{{- if include "tessera.isOpenShift" . }}
{{- /* OpenShift's API server is on the host's network, which a policy there names by this label. */}}
{{- $apiServer = append $apiServer (dict "namespaceSelector" (dict "matchLabels" (dict "policy-group.network.openshift.io/host-network" ""))) }}
{{- end }}
{{- $monitoring := list (dict "namespaceSelector" (dict "matchLabels" (dict "kubernetes.io/metadata.name" "monitoring"))) }}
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
      from: {{ append $apiServer (dict "podSelector" (dict "matchLabels" (dict "app.kubernetes.io/name" "tessera-controller"))) | toJson }}
    # `kubectl gpu top` asks through the API server.
    - ports: [{port: metrics, protocol: TCP}]
      from: {{ concat $apiServer (dig "monitoring" $monitoring $values | default list) | toJson }}
{{- end }}
