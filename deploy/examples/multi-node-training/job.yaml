# Four workers that start together or not at all. Each finds the first by the name train-0.train.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: train}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels: {app: train}
      annotations:
        tessera.dev/gpu: "1"
        tessera.dev/gang-size: "4"
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: main
          image: ubuntu:24.04
          env:
            - {name: MASTER_ADDR, value: train-0.train}
          command: [sh, -c, "echo worker $JOB_COMPLETION_INDEX of 4; nvidia-smi -L; sleep 5"]
      tolerations:
        - {key: nvidia.com/gpu, operator: Exists}
