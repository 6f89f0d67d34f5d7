# Batch work that takes a free GPU if there is one, and otherwise borrows an idle one, such as the notebook's.
#   kubectl create namespace batch
#   kubectl label namespace batch tessera.dev/allow-opportunistic=true
#   kubectl apply -n batch -f deploy/examples/notebook/guest.yaml
apiVersion: batch/v1
kind: Job
metadata:
  name: guest
spec:
  # A container that runs out of RAM also ends with 137, and would be retried for ever without this.
  activeDeadlineSeconds: 86400
  # Losing the GPU to its owner does not count as a failure.
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: Ignore
        onExitCodes: {operator: In, values: [137]}
  template:
    metadata:
      labels: {app: guest}
      annotations:
        tessera.dev/gpu: "1"
        # When the owner returns, this pod is paused with its state. With "evict" it would be ended.
        tessera.dev/opportunistic: suspend
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          command: [python, -u, -c]
          args:
            - |
              import torch

              model = torch.nn.Linear(4096, 4096).cuda()
              optimizer = torch.optim.Adam(model.parameters())
              for step in range(200_000):
                  batch = torch.randn(1024, 4096, device="cuda")
                  loss = torch.nn.functional.mse_loss(model(batch), batch)
                  optimizer.zero_grad()
                  loss.backward()
                  optimizer.step()
                  if step % 1000 == 0:
                      print(f"step {step}: loss {loss.item():.4f}")
          resources:
            # Its own RAM, and room for its GPU memory while it is paused.
            requests: {cpu: "1", memory: 12Gi}
            limits: {memory: 12Gi}
