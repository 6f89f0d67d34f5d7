# A vLLM server on 24Gi of a GPU. vLLM sees the share as the whole GPU, so three of these fit on one H100.
#   kubectl apply -f deploy/examples/vllm
#   kubectl port-forward service/vllm 8000
#   curl localhost:8000/v1/models
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: vllm-cache
spec:
  # For replicas on several nodes, use a storage class that has ReadWriteMany.
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 50Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 1
  # On a full cluster a new pod has no room until the old one has ended.
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
      annotations:
        tessera.dev/gpu: 24Gi
    spec:
      # A Service named vllm would otherwise set VLLM_PORT, which vLLM reads as a setting.
      enableServiceLinks: false
      containers:
        - name: main
          image: vllm/vllm-openai:v0.11.0
          command: [vllm, serve, Qwen/Qwen2.5-7B-Instruct]
          args:
            - --port=8000
            - --max-model-len=8192
            # A fraction of the share, not of the GPU. The rest is for the CUDA context.
            - --gpu-memory-utilization=0.85
          env:
            - {name: HF_HOME, value: /cache}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            requests: {cpu: "2", memory: 16Gi}
            limits: {memory: 16Gi}
          # The first start downloads the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: cache
          persistentVolumeClaim: {claimName: vllm-cache}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: vllm
spec:
  selector: {app: vllm}
  ports:
    - {name: http, port: 8000, targetPort: http}
