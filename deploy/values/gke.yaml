# For GKE. See docs/install.md.

# The firewall of a private cluster lets the API server reach pods only on 443 and 10250.
controller:
  webhookPort: 10250
kubeletPlugin:
  metricsPort: 10250

# Nothing else here sets the nvidia.com/gpu.* labels that pods select nodes by.
nodeLabels:
  enabled: true
