# Two idle L4 pods in the pool `cloud`. Each ends an hour after it is first Ready.
apiVersion: moorage.dev/v1alpha1
kind: SandboxSet
metadata: {name: agents}
spec:
  replicas: 2
  template:
    spec: {nodePoolRef: cloud, acceleratorType: l4, ttl: 1h}
