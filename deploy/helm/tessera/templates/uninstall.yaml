{{- $hook := dict "helm.sh/hook" "pre-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "tessera.metadata" (list . "tessera-uninstall") | nindent 2 }}
  annotations: {{ merge (dict "helm.sh/hook-weight" "1" "helm.sh/hook-output-log-policy" "hook-failed") $hook | toJson }}
spec:
  backoffLimit: 0
  # Helm 3 before 3.18 does not show the log of a refusal, so it stays for a while.
  ttlSecondsAfterFinished: 300
  template:
    spec:
      serviceAccountName: tessera-uninstall
      restartPolicy: Never
      {{- include "tessera.placement" (list . .Values.controller) | nindent 6 }}
      affinity: {{ pick (.Values.controller.affinity | default dict) "nodeAffinity" | toJson }}
      containers:
        - name: uninstall
          {{- include "tessera.image" . | nindent 10 }}
          command: [tessera-controller, uninstall, --namespace={{ .Release.Namespace }}]
          env:
            - {name: TESSERA_WAY_BACK, value: "helm rollback {{ .Release.Name }} {{ .Release.Revision }} -n {{ .Release.Namespace }}"}
          {{- include "tessera.restricted" . | nindent 10 }}

{{- define "tessera.uninstall.cluster" -}}
- {apiGroups: [""], resources: [pods, nodes], verbs: [list, patch]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates], verbs: [list, delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list]}
- apiGroups: [admissionregistration.k8s.io]
  resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
  resourceNames: [tessera]
  verbs: [delete]
{{- end }}
{{- define "tessera.uninstall.local" -}}
- {apiGroups: [apps], resources: [deployments/scale], resourceNames: [tessera-controller], verbs: [patch]}
- {apiGroups: [apps], resources: [daemonsets], resourceNames: [tessera-kubelet-plugin], verbs: [delete]}
- {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [deletecollection]}
- {apiGroups: [""], resources: [pods], verbs: [deletecollection]}
- {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [deletecollection]}
- {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [tessera-controller], verbs: [delete]}
- {apiGroups: [""], resources: [secrets], resourceNames: [tessera-webhook-tls], verbs: [delete]}
{{- end }}
{{ include "tessera.account" (dict "root" . "name" "tessera-uninstall" "annotations" $hook "cluster" (include "tessera.uninstall.cluster" .) "local" (include "tessera.uninstall.local" .)) }}
