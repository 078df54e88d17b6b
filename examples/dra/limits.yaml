# Manifests with no claim, for nodes that have only a DRA driver. The scheduler makes their claims.
apiVersion: v1
kind: Pod
metadata: {name: plain}
spec:
  nodeSelector: {kubernetes.io/hostname: dra-h200}
  containers:
  - name: main
    image: nvcr.io/nvidia/cuda:12.9.1-base-ubuntu24.04
    command: [sleep, infinity]
    resources:
      limits: {nvidia.com/gpu: 1}
---
apiVersion: v1
kind: Pod
metadata: {name: plain-share}
spec:
  nodeSelector: {kubernetes.io/hostname: dra-hami}
  containers:
  - name: main
    image: nvcr.io/nvidia/cuda:12.9.1-base-ubuntu24.04
    command: [sleep, infinity]
    resources:
      limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 4000, nvidia.com/gpucores: 10}
