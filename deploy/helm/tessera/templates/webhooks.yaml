{{- /* Both fail open. The controller writes their caBundle. */}}
{{- if gt (int .Values.controller.replicas) 0 }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: tessera
webhooks:
  - name: pods.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /pods}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - name: uses-claims
        expression: has(object.spec.resourceClaims) && request.namespace != '{{ .Release.Namespace }}'
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: tessera
webhooks:
  - name: ledger.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: NoneOnDryRun
    timeoutSeconds: 5
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /ledger}
    rules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims/status], operations: [UPDATE]}
    matchConditions:
      - name: allocates-our-devices
        expression: >-
          !oldObject.?status.?allocation.hasValue()
          && object.?status.?allocation.?devices.?results.orValue([]).exists(r, r.driver == 'gpu.nvidia.com')
      - name: is-no-holder
        expression: >-
          request.namespace != '{{ .Release.Namespace }}'
          || !object.metadata.?labels[?'tessera.dev/holder'].hasValue()
{{- end }}
