# It wants both cards of the first node, and waits, since one is fenced.
apiVersion: v1
kind: Pod
metadata: {name: newcomer}
spec:
  nodeSelector: {kubernetes.io/hostname: v100-1}
  containers:
  - name: main
    image: example/trainer:1
    resources: {limits: {nvidia.com/gpu: 2, nvidia.com/gpumem: 1000}}
