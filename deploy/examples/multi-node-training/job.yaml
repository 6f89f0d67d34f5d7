# PyTorch DistributedDataParallel on four workers, which start together or not at all. See docs/multi-node-training.md.
# For whole nodes of eight GPUs, set tessera.dev/gpu to "8". torchrun starts one process for each GPU.
apiVersion: v1
kind: ConfigMap
metadata:
  name: train
data:
  main.py: |
    import os

    import torch
    import torch.distributed as dist

    CHECKPOINT = "/checkpoints/latest.pt"

    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")

    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 1024)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())
    done = 0
    if os.path.exists(CHECKPOINT):
        saved = torch.load(CHECKPOINT, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    parallel = torch.nn.parallel.DistributedDataParallel(model)

    for step in range(done + 1, 5001):
        batch = torch.randn(256, 1024, device=device)  # Put your data here.
        loss = torch.nn.functional.mse_loss(parallel(batch), batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % 500 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.4f}", flush=True)
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, CHECKPOINT + ".new")
            os.replace(CHECKPOINT + ".new", CHECKPOINT)

    dist.destroy_process_group()
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: train
spec:
  # Add a storageClassName if your default class cannot serve several nodes at once.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 20Gi}
---
# Gives the first worker the name train-0.train, at which the others find it.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: train}
  ports:
    - {name: rendezvous, port: 29500}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 4
  parallelism: 4
  # When one worker dies, the other three fail too. All four then start again from the checkpoint.
  backoffLimit: 12
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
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
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          command: [torchrun]
          args:
            - --nnodes=4
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29500
            - /code/main.py
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.annotations['batch.kubernetes.io/job-completion-index']"}
            - {name: NCCL_DEBUG, value: WARN}
          ports:
            - {name: rendezvous, containerPort: 29500}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {memory: 16Gi}
          volumeMounts:
            - {name: code, mountPath: /code}
            - {name: checkpoints, mountPath: /checkpoints}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: code
          configMap: {name: train}
        - name: checkpoints
          persistentVolumeClaim: {claimName: train}
        # NCCL and data loaders need more than a container's default of 64Mi.
        - name: shm
          emptyDir: {medium: Memory, sizeLimit: 4Gi}
