# JupyterLab with a whole GPU, which it lends after 15 idle minutes. See docs/idle-gpus.md.
#   kubectl apply -f deploy/examples/notebook/notebook.yaml
#   kubectl logs notebook-0 | grep token=
#   kubectl port-forward service/notebook 8888
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: notebook-work
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: notebook
spec:
  serviceName: notebook
  selector:
    matchLabels: {app: notebook}
  template:
    metadata:
      labels: {app: notebook}
      annotations:
        tessera.dev/gpu: "1"
        tessera.dev/suspend-after: 15m
    spec:
      securityContext: {runAsUser: 1000, runAsGroup: 100, fsGroup: 100}
      containers:
        - name: main
          image: quay.io/jupyter/pytorch-notebook:cuda12-latest
          ports:
            - {name: http, containerPort: 8888}
          resources:
            # While its GPU is lent, the pod's GPU memory is in its RAM. This covers 8Gi of its own and 22Gi from the GPU.
            requests: {cpu: "2", memory: 32Gi}
            limits: {memory: 32Gi}
          # Jupyter answers this without calling CUDA, so the probe does not end a loan.
          readinessProbe:
            httpGet: {path: /api, port: http}
          volumeMounts:
            - {name: work, mountPath: /home/jovyan/work}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: work
          persistentVolumeClaim: {claimName: notebook-work}
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 2Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: notebook
spec:
  clusterIP: None
  selector: {app: notebook}
  ports:
    - {name: http, port: 8888, targetPort: http}
