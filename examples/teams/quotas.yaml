# Two teams that are each owed 8 of the sandbox's 16 H100s. Vision uses them all until audio asks:
#   kubectl delete pod -n research trainer && kubectl apply -f examples/teams/quotas.yaml
#   kubectl -n audio scale deployment sweep --replicas 6 && moorage team list
apiVersion: v1
kind: Namespace
metadata: {name: vision}
---
apiVersion: v1
kind: Namespace
metadata: {name: audio}
---
apiVersion: moorage.dev/v1alpha1
kind: Team
metadata: {name: lab}
spec:
  limit: {gpus: 16}
---
apiVersion: moorage.dev/v1alpha1
kind: Team
metadata: {name: vision}
spec:
  parent: lab
  namespaces: [vision]
  quota: {gpus: 8}
---
apiVersion: moorage.dev/v1alpha1
kind: Team
metadata: {name: audio}
spec:
  parent: lab
  namespaces: [audio]
  quota: {gpus: 8}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sweep, namespace: vision}
spec:
  replicas: 16
  selector: {matchLabels: {app: sweep}}
  template:
    metadata:
      labels: {app: sweep}
      annotations: {moorage.dev/gpu-model: H100}
    spec:
      containers:
      - name: main
        image: example/train:1
        resources: {limits: {nvidia.com/gpu: 1}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: sweep, namespace: audio}
spec:
  replicas: 0
  selector: {matchLabels: {app: sweep}}
  template:
    metadata:
      labels: {app: sweep}
      annotations: {moorage.dev/gpu-model: H100}
    spec:
      containers:
      - name: main
        image: example/train:1
        resources: {limits: {nvidia.com/gpu: 1}}
