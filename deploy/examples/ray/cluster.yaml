# A Ray cluster of one head and two workers with a GPU each. The three start together or not at all.
# It needs the KubeRay operator, which also makes the Service ray-head-svc.
#   kubectl apply -f deploy/examples/ray
#   kubectl gpu why raycluster/ray
#   kubectl port-forward service/ray-head-svc 8265
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: ray
spec:
  rayVersion: 2.46.0
  headGroupSpec:
    rayStartParams:
      dashboard-host: 0.0.0.0
      # Keeps tasks off the head.
      num-cpus: "0"
    template:
      metadata:
        labels:
          tessera.dev/gang: ray
        annotations:
          # The head and minReplicas workers. Further workers start as there is room.
          tessera.dev/gang-size: "3"
      spec:
        containers:
          - name: head
            image: rayproject/ray:2.46.0
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
              - {name: client, containerPort: 10001}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {memory: 8Gi}
            volumeMounts:
              - {name: shm, mountPath: /dev/shm}
        volumes:
          - name: shm
            emptyDir: {medium: Memory, sizeLimit: 3Gi}
  workerGroupSpecs:
    - groupName: gpu
      replicas: 2
      minReplicas: 2
      maxReplicas: 8
      rayStartParams:
        # KubeRay counts GPUs by the resource nvidia.com/gpu, which these pods do not have.
        num-gpus: "1"
      template:
        metadata:
          labels:
            tessera.dev/gang: ray
          annotations:
            tessera.dev/gpu: "1"
            tessera.dev/gang-size: "3"
        spec:
          containers:
            - name: worker
              image: rayproject/ray:2.46.0-gpu
              resources:
                requests: {cpu: "4", memory: 16Gi}
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 6Gi}
