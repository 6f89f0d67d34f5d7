# For nodes whose driver runs in GPU Operator's container. The Operator's own values are in for-gpu-operator/.
# See docs/install.md.
nvidiaDriverRoot: /run/nvidia/driver

# The Operator's feature discovery labels the nodes.
nodeLabels:
  enabled: false
