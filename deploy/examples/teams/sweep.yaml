# Four experiments, of which two run on borrowed GPUs.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sweep
spec:
  replicas: 4
  selector:
    matchLabels: {app: sweep}
  template:
    metadata:
      labels: {app: sweep}
      annotations:
        tessera.dev/gpu: "1"
    spec:
      containers:
        - name: main
          image: ubuntu:24.04
          command: [sh, -c, "trap 'exit 0' TERM; nvidia-smi -L; sleep 3600 & wait"]
