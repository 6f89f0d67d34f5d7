# For EKS with the AL2023 or Bottlerocket NVIDIA image. Both have the driver in a usual place. See docs/install.md.

# Nothing else here sets the nvidia.com/gpu.* labels that pods select nodes by.
nodeLabels:
  enabled: true

# Lets an autoscaler that understands claims add a node for pods that wait for a share or a slice.
autoscaler:
  placeholders: true

kubeletPlugin:
  # Fargate runs no DaemonSets, and Auto Mode's nodes have a device plugin that stays on.
  affinity:
    nodeAffinity:
      requiredDuringSchedulingIgnoredDuringExecution:
        nodeSelectorTerms:
          - matchExpressions:
              - {key: eks.amazonaws.com/compute-type, operator: NotIn, values: [fargate, auto]}
