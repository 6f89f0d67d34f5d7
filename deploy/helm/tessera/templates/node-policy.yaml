# RBAC cannot tell one node's plugin from another's. Its token can: it names the node.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: tessera-kubelet-plugin
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - {apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], operations: [CREATE, UPDATE, DELETE]}
      - {apiGroups: [tessera.dev], apiVersions: ["*"], resources: [gpunodes, gpunodes/status], operations: [CREATE, UPDATE]}
      - {apiGroups: [coordination.k8s.io], apiVersions: [v1], resources: [leases], operations: [CREATE, UPDATE]}
      - {apiGroups: [""], apiVersions: [v1], resources: [nodes], operations: [CREATE, UPDATE]}
  matchConditions:
    - name: is-the-plugin
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:tessera-kubelet-plugin'
  variables:
    - name: node
      expression: request.userInfo.extra[?'authentication.kubernetes.io/node-name'][0].orValue('')
    - name: it
      expression: "dyn(request.operation == 'DELETE' ? oldObject : object)"
    - name: old
      expression: dyn(oldObject)
    - name: kind
      expression: request.resource.resource
  validations:
    - expression: >-
        variables.node != '' && (
          variables.kind in ['gpunodes', 'nodes'] ? variables.it.metadata.name == variables.node :
          variables.kind == 'leases' ? variables.it.metadata.name.startsWith(variables.node.substring(0, size(variables.node) < 240 ? size(variables.node) : 240))
            && variables.it.metadata.name.endsWith('.plugin')
            && variables.it.spec.?holderIdentity.orValue('') == variables.node
            && (oldObject == null || dyn(oldObject).spec.?holderIdentity.orValue('') == variables.node) :
          variables.it.spec.?nodeName.orValue('') == variables.node
            && variables.it.spec.pool.name == variables.node
            && variables.it.spec.driver == 'gpu.nvidia.com')
      message: a Tessera plugin may write only the objects of its own node
    - expression: >-
        variables.kind != 'gpunodes' || request.operation != 'CREATE' || size(variables.it.spec) == 0
      message: a GpuNode's spec is the administrator's
    - expression: >-
        variables.kind != 'nodes' || (
          variables.it.spec == variables.old.spec
          && variables.it.metadata.?finalizers == variables.old.metadata.?finalizers
          && variables.it.metadata.?ownerReferences == variables.old.metadata.?ownerReferences
          && [variables.it, variables.old].all(node,
            node.metadata.?labels.orValue({}).all(key,
              key == 'tessera.dev/cuda' || key.startsWith('nvidia.com/gpu.')
              || variables.it.metadata.?labels[?key] == variables.old.metadata.?labels[?key])
            && node.metadata.?annotations.orValue({}).all(key,
              key in ['cluster-autoscaler.kubernetes.io/scale-down-disabled', 'karpenter.sh/do-not-disrupt']
              || variables.it.metadata.?annotations[?key] == variables.old.metadata.?annotations[?key])))
      message: a Tessera plugin may change only its own labels and annotations of its node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: tessera-kubelet-plugin
spec:
  policyName: tessera-kubelet-plugin
  validationActions: [Deny]
