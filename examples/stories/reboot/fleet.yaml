# Three nodes of two cards. The team `chat` is promised two cards, and serves a function on them.
apiVersion: v1
kind: Node
metadata:
  name: a30-1
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: a30-1, pool: a30}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-a30-1-0", "index": 0, "count": 10, "devmem": 24576, "devcore": 100, "type": "NVIDIA A30", "health": true},
       {"id": "GPU-a30-1-1", "index": 1, "count": 10, "devmem": 24576, "devcore": 100, "type": "NVIDIA A30", "health": true}]
---
apiVersion: v1
kind: Node
metadata:
  name: a30-2
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: a30-2, pool: a30}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-a30-2-0", "index": 0, "count": 10, "devmem": 24576, "devcore": 100, "type": "NVIDIA A30", "health": true},
       {"id": "GPU-a30-2-1", "index": 1, "count": 10, "devmem": 24576, "devcore": 100, "type": "NVIDIA A30", "health": true}]
---
apiVersion: v1
kind: Node
metadata:
  name: a30-3
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: a30-3, pool: a30}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-a30-3-0", "index": 0, "count": 10, "devmem": 24576, "devcore": 100, "type": "NVIDIA A30", "health": true},
       {"id": "GPU-a30-3-1", "index": 1, "count": 10, "devmem": 24576, "devcore": 100, "type": "NVIDIA A30", "health": true}]
---
apiVersion: v1
kind: Namespace
metadata: {name: chat}
---
apiVersion: moorage.dev/v1alpha1
kind: Commitment
metadata: {name: chat}
spec:
  team: chat
  gpus: {model: A30, count: 2, perNode: 2}
  allowRejection: false # The nodes take a moment to be ready.
