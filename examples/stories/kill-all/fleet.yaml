# One node of two cards.
apiVersion: v1
kind: Node
metadata:
  name: l4-1
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: l4-1}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-l4-1-0", "index": 0, "count": 10, "devmem": 23034, "devcore": 100, "type": "NVIDIA L4", "health": true},
       {"id": "GPU-l4-1-1", "index": 1, "count": 10, "devmem": 23034, "devcore": 100, "type": "NVIDIA L4", "health": true}]
---
apiVersion: v1
kind: Namespace
metadata: {name: images}
