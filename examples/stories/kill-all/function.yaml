# Four instances, a whole card each: two fit the fleet, and two are rented.
apiVersion: moorage.dev/v1alpha1
kind: Function
metadata: {name: upscale, namespace: images}
spec:
  image: example/upscale:3
  inference: {port: 18767}
  health: {path: /ready}
  resources: {nvidia.com/gpu: 1}
  burst: {pool: cloud, publicEndpoint: true}
  scale: {min: 4, max: 4, gpu: L4}
