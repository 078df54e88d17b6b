# Two instances, a whole card each.
apiVersion: moorage.dev/v1alpha1
kind: Function
metadata: {name: answer, namespace: chat}
spec:
  image: example/answer:1
  inference: {port: 18767}
  resources: {nvidia.com/gpu: 1}
  scale: {min: 2, max: 2, concurrency: 4, gpu: A30}
