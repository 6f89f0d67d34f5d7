apiVersion: v2
name: tessera
description: A DRA driver for NVIDIA GPUs, with MIG on demand, GPU shares and a packing allocator
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.34.0-0"
