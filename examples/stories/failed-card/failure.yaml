# What the node's agent publishes when NVML reports a fault on card 0.
apiVersion: v1
kind: Node
metadata:
  name: v100-1
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: v100-1}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-v100-1-0", "index": 0, "count": 10, "devmem": 32768, "devcore": 100, "type": "NVIDIA V100", "health": false},
       {"id": "GPU-v100-1-1", "index": 1, "count": 10, "devmem": 32768, "devcore": 100, "type": "NVIDIA V100", "health": true}]
