# A pod and a function, which share the slot's first card, and a spare node.
apiVersion: v1
kind: Node
metadata:
  name: v100-2
  labels: {moorage.dev/simulated: "true", kubernetes.io/hostname: v100-2}
  annotations:
    hami.io/node-nvidia-register: |
      [{"id": "GPU-v100-2-0", "index": 0, "count": 10, "devmem": 32768, "devcore": 100, "type": "NVIDIA V100", "health": true},
       {"id": "GPU-v100-2-1", "index": 1, "count": 10, "devmem": 32768, "devcore": 100, "type": "NVIDIA V100", "health": true}]
---
apiVersion: v1
kind: Pod
metadata: {name: notebook, namespace: speech}
spec:
  containers:
  - name: main
    image: example/notebook:1
    resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 8000}}
---
apiVersion: moorage.dev/v1alpha1
kind: Function
metadata: {name: transcribe, namespace: speech}
spec:
  image: example/transcribe:1
  inference: {port: 18767}
  resources: {nvidia.com/gpu: 1, nvidia.com/gpumem: 8000}
  scale: {min: 1, gpu: V100}
