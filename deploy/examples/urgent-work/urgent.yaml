# If no GPU has room for this pod, Tessera evicts pods of a lower priority for it.
apiVersion: batch/v1
kind: Job
metadata:
  name: urgent
spec:
  template:
    metadata:
      labels: {app: urgent}
      annotations:
        tessera.dev/gpu: 20Gi
    spec:
      priorityClassName: urgent
      restartPolicy: Never
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "nvidia-smi -L"]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
