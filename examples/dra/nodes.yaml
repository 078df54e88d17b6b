# Three simulated nodes whose GPUs come from DRA drivers, and one that has a channel beside its device plugin.
# For the sandbox, which plays the drivers that each node's annotation names.
apiVersion: v1
kind: Node
metadata:
  name: dra-h200
  labels:
    moorage.dev/simulated: "true"
    kubernetes.io/hostname: dra-h200
    nvidia.com/gpu.product: NVIDIA-H200
    nvidia.com/gpu.memory: "143360"
  annotations: {moorage.dev/simulate-dra: "nvidia=4"}
---
apiVersion: v1
kind: Node
metadata:
  name: dra-mig
  labels:
    moorage.dev/simulated: "true"
    kubernetes.io/hostname: dra-mig
    nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB
    nvidia.com/gpu.memory: "81920"
  annotations: {moorage.dev/simulate-dra: "nvidia-mig=1"}
---
apiVersion: v1
kind: Node
metadata:
  name: dra-hami
  labels:
    moorage.dev/simulated: "true"
    kubernetes.io/hostname: dra-hami
    nvidia.com/gpu.product: NVIDIA-L40S
    nvidia.com/gpu.memory: "46068"
  annotations: {moorage.dev/simulate-dra: "hami=2"}
---
apiVersion: v1
kind: Node
metadata:
  name: dra-nvlink
  labels:
    moorage.dev/simulated: "true"
    kubernetes.io/hostname: dra-nvlink
    nvidia.com/gpu.product: NVIDIA-GB200
    nvidia.com/gpu.memory: "189440"
    nvidia.com/gpu.clique: rack-1
  annotations: {moorage.dev/simulate-dra: "compute-domain"}
status: {allocatable: {nvidia.com/gpu: "4"}}
