# Two replicas with 10Gi of a GPU each, on different nodes where there are several, and a volume that they share.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: models
spec:
  # Add a storageClassName if your default class cannot serve several nodes at once.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: chat
spec:
  replicas: 2
  selector:
    matchLabels: {app: chat}
  template:
    metadata:
      labels: {app: chat}
      annotations:
        tessera.dev/gpu: 10Gi
    spec:
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
          volumeMounts:
            - {name: models, mountPath: /models}
      volumes:
        - name: models
          persistentVolumeClaim: {claimName: models}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          # With DoNotSchedule, add a nodeSelector for GPU nodes: the others would count as empty.
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: chat}
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
