# Four preemptible pods fill the fleet. The three of `sweep` opt in to the cloud.
apiVersion: apps/v1
kind: Deployment
metadata: {name: sweep, namespace: batch}
spec:
  replicas: 3
  selector: {matchLabels: {app: sweep}}
  template:
    metadata:
      labels: {app: sweep, moorage.dev/preemptible: "true", moorage.dev/burst: overflow}
      annotations: {nvidia.com/use-gputype: H100}
    spec:
      containers:
      - name: main
        image: example/sweep:1
        resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: backfill, namespace: batch}
spec:
  replicas: 1
  selector: {matchLabels: {app: backfill}}
  template:
    metadata:
      labels: {app: backfill, moorage.dev/preemptible: "true"}
      annotations: {nvidia.com/use-gputype: H100}
    spec:
      containers:
      - name: main
        image: example/backfill:1
        resources: {limits: {nvidia.com/gpu: 1}}
