# It asks for more card memory than the sandbox's fleet has, so it runs in the pool `cloud`.
apiVersion: batch/v1
kind: Job
metadata: {name: overflow}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {moorage.dev/burst: cloud}
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "nvidia-smi -L && echo done"]
        resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 120000}}
