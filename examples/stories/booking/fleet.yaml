# Two nodes of two cards, and a pool whose budget covers two H100s and not three.
apiVersion: v1
kind: Node
metadata:
  name: h100-a
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: h100-a}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-h100-a-0", "index": 0, "count": 10, "devmem": 81920, "devcore": 100, "type": "NVIDIA H100 80GB HBM3", "health": true},
       {"id": "GPU-h100-a-1", "index": 1, "count": 10, "devmem": 81920, "devcore": 100, "type": "NVIDIA H100 80GB HBM3", "health": true}]
---
apiVersion: v1
kind: Node
metadata:
  name: h100-b
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: h100-b}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-h100-b-0", "index": 0, "count": 10, "devmem": 81920, "devcore": 100, "type": "NVIDIA H100 80GB HBM3", "health": true},
       {"id": "GPU-h100-b-1", "index": 1, "count": 10, "devmem": 81920, "devcore": 100, "type": "NVIDIA H100 80GB HBM3", "health": true}]
---
apiVersion: v1
kind: Namespace
metadata: {name: batch}
---
apiVersion: v1
kind: Namespace
metadata: {name: vision}
---
apiVersion: moorage.dev/v1alpha1
kind: NodePool
metadata: {name: overflow}
spec:
  providers: [{name: runpod}]
  burstAfter: 2s
  budget: {maxHourlyUSD: 7}
