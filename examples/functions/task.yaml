# A task on a share of a card. It is stopped after two hours.
apiVersion: moorage.dev/v1alpha1
kind: Task
metadata: {name: tune}
spec:
  work:
    image: example/tune:1
    resources: {nvidia.com/gpu: 1, nvidia.com/gpumem: 8000}
    maxRuntime: 2h
