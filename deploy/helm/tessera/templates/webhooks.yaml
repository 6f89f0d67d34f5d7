{{- /* All but one-line.tessera.dev and gang.tessera.dev fail open. The controller writes their caBundle. */}}
{{- if gt (int .Values.controller.replicas) 0 }}
{{- /* Otherwise AKS adds to each namespaceSelector, and the next upgrade has a conflict. */}}
{{- $annotations := dict "admissions.enforcer/disabled" "true" }}
{{- $others := .Files.Get "files/other-stacks.json" | fromJson }}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: tessera
  annotations: {{ toJson $annotations }}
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
      - name: uses-claims-or-our-keys
        expression: >-
          (has(object.spec.resourceClaims)
            || object.metadata.?annotations.orValue({}).exists(key, key.startsWith('tessera.dev/'))
            || object.metadata.?labels.orValue({}).exists(key, key.startsWith('tessera.dev/'))
            || object.metadata.?annotations[?'kueue.x-k8s.io/pod-group-total-count'].hasValue()
            || object.metadata.?annotations[?'scheduling.k8s.io/group-name'].hasValue()
            {{- if dig "gangs" "leaderWorkerSet" false .Values.AsMap }}
            || object.metadata.?labels[?'leaderworkerset.sigs.k8s.io/group-key'].hasValue()
            {{- end }}
            || object.metadata.?labels[?'scheduling.x-k8s.io/pod-group'].hasValue())
          && request.namespace != '{{ .Release.Namespace }}'
  - name: translate.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /translate}
    namespaceSelector:
      matchLabels: {tessera.dev/translate: "true"}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - name: speaks-to-another-stack
        expression: >-
          (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
            c.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/') || name.matches('{{ $others.resources }}'))
            || c.?env.orValue([]).exists(variable, variable.name.matches('{{ $others.variables }}')))
          || object.metadata.?annotations.orValue({}).exists(key, key.matches('{{ $others.annotations }}'))
      - name: is-no-static-pod-and-not-ours
        expression: >-
          !object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()
          && request.namespace != '{{ .Release.Namespace }}'
  # Lets the manifest of a pod that was rewritten be applied again.
  - name: reapply.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /reapply}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
    matchConditions:
      - name: changes-what-admission-rewrites
        expression: >-
          request.userInfo.username != 'system:serviceaccount:{{ .Release.Namespace }}:tessera-controller'
          && (oldObject.spec.?resourceClaims.orValue([]).exists(claim,
              claim.?resourceClaimTemplateName.orValue('').startsWith('tessera-translated.'))
            || oldObject.metadata.?annotations.orValue({}).exists(key, key.startsWith('tessera.dev/'))
            || (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
              c.?resources.?limits.orValue({}).exists(name, name.startsWith('nvidia.com/'))))
          && ['containers', 'initContainers', 'tolerations', 'affinity', 'nodeName'].exists(member,
            object.spec[?member] != oldObject.spec[?member])
  # Such a pod would start without a GPU if this failed open. None of Tessera's own pods has the annotation.
  - name: one-line.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /one-line}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - name: asks-in-one-line
        expression: "object.metadata.?annotations[?'tessera.dev/gpu'].hasValue()"
      - name: is-no-static-pod
        expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
  # Such a pod would start without the rest of its gang.
  - name: gang.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Fail
    sideEffects: None
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /gang}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - name: is-in-a-gang-and-not-gated
        expression: >-
          object.metadata.?annotations[?'tessera.dev/gang-size'].hasValue()
          && !object.spec.?schedulingGates.orValue([]).exists(gate, gate.name == 'tessera.dev/allocation')
      - name: is-no-static-pod
        expression: "!object.metadata.?annotations[?'kubernetes.io/config.mirror'].hasValue()"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: tessera
  annotations: {{ toJson $annotations }}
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
  - name: check.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /check}
    objectSelector:
      matchExpressions:
        - {key: tessera.dev/check, operator: NotIn, values: ["false"]}
        - {key: tessera.dev/holder, operator: DoesNotExist}
    rules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceclaims, resourceclaimtemplates], operations: [CREATE]}
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [deviceclasses], operations: [CREATE, UPDATE]}
    matchConditions:
      # A pod's own claim is a copy of its template, or kube-scheduler's work.
      - name: is-no-pods-own
        expression: "!object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == 'Pod')"
  # It only warns. Here a pod has been translated if it ever will be.
  - name: untranslated.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /untranslated}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
    matchConditions:
      - name: says-which-gpus-it-takes
        expression: >-
          object.metadata.?annotations.orValue({}).exists(key, key.matches('{{ $others.narrowing }}')
            || key in ['tessera.dev/gpu-model', 'tessera.dev/placement', 'tessera.dev/opportunistic'])
  # Helm stores a release before it changes anything, so a rollback that is refused here leaves everything as it was.
  - name: rollback.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /rollback}
    namespaceSelector:
      matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
    objectSelector:
      matchLabels: {owner: helm, name: {{ .Release.Name | quote }}}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [secrets], operations: [CREATE]}
  - name: lending.tessera.dev
    admissionReviewVersions: [v1]
    failurePolicy: Ignore
    sideEffects: None
    timeoutSeconds: 5
    clientConfig:
      service: {name: tessera-controller, namespace: {{ .Release.Namespace }}, path: /lending}
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [namespaces], operations: [CREATE, UPDATE]}
    matchConditions:
      - name: changes-a-key-of-lending
        expression: >-
          ['tessera.dev/suspend-after', 'tessera.dev/opportunistic', 'tessera.dev/allow-opportunistic'].exists(key,
            ['annotations', 'labels'].exists(part,
              object.metadata[?part][?key].hasValue()
              && (oldObject == null || oldObject.metadata[?part][?key] != object.metadata[?part][?key])))
{{- end }}
