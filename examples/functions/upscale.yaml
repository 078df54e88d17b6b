# A function on a share of a card. It holds no GPU after five idle minutes.
apiVersion: moorage.dev/v1alpha1
kind: Function
metadata: {name: upscale}
spec:
  image: example/upscale:3
  inference: {port: 8000, path: /run}
  health: {path: /ready}
  resources: {nvidia.com/gpu: 1, nvidia.com/gpumem: 8000}
  scale: {min: 0, max: 10, concurrency: 2, idleTimeout: 5m}
  rateLimit: {rateLimit: "50-S,2000-M"}
