# Work that can wait. Being preempted does not count as a failure, so the Job starts its pod again when there is room.
apiVersion: batch/v1
kind: Job
metadata:
  name: batch
spec:
  backoffLimit: 0
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
  template:
    metadata:
      labels: {app: batch}
      annotations:
        tessera.dev/gpu: "1"
    spec:
      restartPolicy: Never
      # The time that it gets to save its work.
      terminationGracePeriodSeconds: 30
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "trap 'echo saving a checkpoint; exit 1' TERM; nvidia-smi -L; sleep 3600 & wait"]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
