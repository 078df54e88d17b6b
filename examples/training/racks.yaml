# A Topology, and six simulated nodes of 8 cards in three racks. For the sandbox.
apiVersion: moorage.dev/v1alpha1
kind: Topology
metadata: {name: default}
spec:
  levels: [{nodeLabel: example.com/block}, {nodeLabel: example.com/rack}]
---
apiVersion: v1
kind: Node
metadata:
  name: a1-0
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: a1-0, example.com/block: a, example.com/rack: r1, nvidia.com/gpu.product: NVIDIA-B200}
status: {allocatable: {nvidia.com/gpu: "8", cpu: "96", memory: 768Gi, pods: "110"}}
---
apiVersion: v1
kind: Node
metadata:
  name: a1-1
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: a1-1, example.com/block: a, example.com/rack: r1, nvidia.com/gpu.product: NVIDIA-B200}
status: {allocatable: {nvidia.com/gpu: "8", cpu: "96", memory: 768Gi, pods: "110"}}
---
apiVersion: v1
kind: Node
metadata:
  name: a2-0
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: a2-0, example.com/block: a, example.com/rack: r2, nvidia.com/gpu.product: NVIDIA-B200}
status: {allocatable: {nvidia.com/gpu: "8", cpu: "96", memory: 768Gi, pods: "110"}}
---
apiVersion: v1
kind: Node
metadata:
  name: a2-1
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: a2-1, example.com/block: a, example.com/rack: r2, nvidia.com/gpu.product: NVIDIA-B200}
status: {allocatable: {nvidia.com/gpu: "8", cpu: "96", memory: 768Gi, pods: "110"}}
---
apiVersion: v1
kind: Node
metadata:
  name: b1-0
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: b1-0, example.com/block: b, example.com/rack: r1, nvidia.com/gpu.product: NVIDIA-B200}
status: {allocatable: {nvidia.com/gpu: "8", cpu: "96", memory: 768Gi, pods: "110"}}
---
apiVersion: v1
kind: Node
metadata:
  name: b1-1
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: b1-1, example.com/block: b, example.com/rack: r1, nvidia.com/gpu.product: NVIDIA-B200}
status: {allocatable: {nvidia.com/gpu: "8", cpu: "96", memory: 768Gi, pods: "110"}}
