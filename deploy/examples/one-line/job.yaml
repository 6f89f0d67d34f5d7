# A Job on a MIG slice. For whole GPUs write a number in quotes, such as "2", and for a share 10Gi or 25%.
apiVersion: batch/v1
kind: Job
metadata:
  name: evaluate
spec:
  template:
    metadata:
      labels: {app: evaluate}
      annotations:
        tessera.dev/gpu: 1g.10gb
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "nvidia-smi -L"]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
