# Two teams on four GPUs. Research may borrow every free GPU, and serving one beyond its guarantee.
# A team is the namespaces that have its label. docs/teams.md has the steps.
apiVersion: tessera.dev/v1alpha1
kind: GpuBudget
metadata:
  name: research
spec:
  namespaceSelector:
    matchLabels: {team: research}
  guaranteed: 2
---
apiVersion: tessera.dev/v1alpha1
kind: GpuBudget
metadata:
  name: serving
spec:
  namespaceSelector:
    matchLabels: {team: serving}
  guaranteed: 2
  limit: 3
