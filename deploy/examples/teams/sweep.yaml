# The research team's work: four workers that try random learning rates until they are stopped.
# Two of them run on borrowed GPUs. One that is evicted loses only its current trial.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: sweep
spec:
  replicas: 4
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {app: sweep}
  template:
    metadata:
      labels: {app: sweep}
      annotations:
        tessera.dev/gpu: "1"
    spec:
      # The team that needs a GPU back waits this long at most.
      terminationGracePeriodSeconds: 10
      containers:
        - name: main
          image: pytorch/pytorch:2.8.0-cuda12.8-cudnn9-runtime
          command: [python, -u, -c]
          args:
            - |
              import random, signal, sys, torch

              signal.signal(signal.SIGTERM, lambda *_: sys.exit())
              while True:
                  rate = 10 ** random.uniform(-5, -2)
                  model = torch.nn.Linear(4096, 4096).cuda()
                  optimizer = torch.optim.Adam(model.parameters(), lr=rate)
                  for step in range(5000):
                      batch = torch.randn(1024, 4096, device="cuda")
                      loss = torch.nn.functional.mse_loss(model(batch), batch)
                      optimizer.zero_grad()
                      loss.backward()
                      optimizer.step()
                  print(f"learning rate {rate:.1e}: loss {loss.item():.5f}")
          resources:
            requests: {cpu: "2", memory: 8Gi}
            limits: {memory: 8Gi}
