# Values for NVIDIA's gpu-operator chart, not for Tessera's. See docs/install.md.

# Tessera offers nothing on a node where a device plugin hands out GPUs.
devicePlugin:
  enabled: false

# Tessera makes and removes slices itself.
migManager:
  enabled: false

# Node labels then describe the GPUs, not the slices of the moment.
mig:
  strategy: none

# It keeps every GPU open, which can make a switch of MIG mode fail. Turn it on if you make no slices on demand.
dcgmExporter:
  enabled: false

# Not every release of the Operator evicts pods that have their GPUs by a claim. Drain each node yourself.
driver:
  upgradePolicy:
    autoUpgrade: false
