# For nodes that have the GPU driver installed on the host. See docs/install.md.
nvidiaDriverRoot: /

# Nothing else here sets the nvidia.com/gpu.* labels that pods select nodes by.
nodeLabels:
  enabled: true
