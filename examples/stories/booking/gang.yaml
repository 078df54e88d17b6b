# Two pods of two cards, which start together or not at all.
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: PodGroup
metadata: {name: train, namespace: vision}
spec: {minMember: 2}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: train, namespace: vision}
spec:
  replicas: 2
  podManagementPolicy: Parallel
  selector: {matchLabels: {app: train}}
  template:
    metadata:
      labels: {app: train, scheduling.x-k8s.io/pod-group: train}
      annotations: {nvidia.com/use-gputype: H100}
    spec:
      containers:
      - name: main
        image: example/trainer:1
        resources: {limits: {nvidia.com/gpu: 2}}
