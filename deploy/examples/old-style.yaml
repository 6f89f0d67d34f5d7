# A pod as the device plugin's users write it. It needs no change, only a label on its namespace:
#   kubectl label namespace default tessera.dev/translate=true
apiVersion: v1
kind: Pod
metadata:
  name: old-style
spec:
  containers:
    - name: main
      image: nvidia/cuda:12.4.1-base-ubuntu22.04
      command: [sh, -c, "nvidia-smi -L; trap exit TERM; sleep 86400 & wait"]
      resources:
        limits: {nvidia.com/gpu: 1}
