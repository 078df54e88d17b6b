# One node, whose two cards are promised to the team `speech`.
apiVersion: v1
kind: Node
metadata:
  name: v100-1
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: v100-1}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-v100-1-0", "index": 0, "count": 10, "devmem": 32768, "devcore": 100, "type": "NVIDIA V100", "health": true},
       {"id": "GPU-v100-1-1", "index": 1, "count": 10, "devmem": 32768, "devcore": 100, "type": "NVIDIA V100", "health": true}]
---
apiVersion: v1
kind: Namespace
metadata: {name: speech}
---
apiVersion: moorage.dev/v1alpha1
kind: Commitment
metadata: {name: speech}
spec:
  team: speech
  gpus: {model: V100, count: 2, perNode: 2}
  allowRejection: false # The node takes a moment to be ready.
