# What `moorage up` submits. The images are never pulled: the nodes are simulated.
apiVersion: v1
kind: Namespace
metadata: {name: research}
---
apiVersion: v1
kind: Namespace
metadata: {name: serving}
---
# Three notebooks that each take a third of an A10.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: notebook, namespace: research}
spec:
  replicas: 3
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: notebook}}
  template:
    metadata:
      labels: {app: notebook}
      annotations: {nvidia.com/use-gputype: A10, nvidia.com/nouse-gputype: A100}
    spec:
      containers:
      - name: main
        image: example/notebook:1
        resources:
          limits: {cpu: 2, memory: 8Gi, nvidia.com/gpu: 1, nvidia.com/gpumem: 8000, nvidia.com/gpucores: 25}
---
# Half a card each, on any T4 or A100.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: embedder, namespace: serving}
spec:
  replicas: 4
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: embedder}}
  template:
    metadata:
      labels: {app: embedder}
      annotations: {nvidia.com/use-gputype: "T4,A100"}
    spec:
      containers:
      - name: main
        image: example/embedder:1
        resources:
          limits: {cpu: 2, memory: 4Gi, nvidia.com/gpu: 1, nvidia.com/gpumem-percentage: 50}
---
# Four whole cards on one NUMA node.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
  namespace: research
  annotations: {nvidia.com/use-gputype: H100, nvidia.com/numa-bind: "true"}
spec:
  containers:
  - name: main
    image: example/trainer:1
    resources:
      limits: {cpu: 32, memory: 256Gi, nvidia.com/gpu: 4}
---
# No card is this large, so it waits: try `moorage explain research/too-big`.
apiVersion: v1
kind: Pod
metadata: {name: too-big, namespace: research}
spec:
  containers:
  - name: main
    image: example/trainer:1
    resources:
      limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 100000}
---
# It holds no card until it is called. On a simulated node, every function answers with what it was sent.
apiVersion: moorage.dev/v1alpha1
kind: Function
metadata: {name: echo, namespace: serving}
spec:
  image: example/echo:1
  inference: {port: 18765, path: /echo}
  resources: {nvidia.com/gpu: 1, nvidia.com/gpumem: 2000}
  scale: {min: 0, max: 10, concurrency: 2, idleTimeout: 1m}
