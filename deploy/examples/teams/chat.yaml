# Two replicas that share one GPU, within their team's guarantee.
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
        tessera.dev/gpu: 30Gi
    spec:
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "trap 'exit 0' TERM; nvidia-smi -L; sleep 3600 & wait"]
