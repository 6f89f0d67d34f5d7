# An administrator makes this once. Pods that name no class have the priority 0.
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: urgent
value: 1000
description: Takes GPUs from batch work.
