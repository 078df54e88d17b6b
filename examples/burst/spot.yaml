# A Job on the sandbox's spot market. An interruption does not count against its backoffLimit.
apiVersion: moorage.dev/v1alpha1
kind: NodePool
metadata: {name: spot}
spec:
  providers: [{name: sandbox-spot}]
  capacityTypes: [Spot]
  burstAfter: 1s
  budget: {maxHourlyUSD: 5, maxMonthlyUSD: 100}
---
apiVersion: batch/v1
kind: Job
metadata: {name: interruptible}
spec:
  backoffLimit: 0
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions: [{type: DisruptionTarget}]
  template:
    metadata:
      labels: {moorage.dev/burst: spot}
    spec:
      restartPolicy: Never
      containers:
      - name: main
        image: ubuntu:24.04
        command: [sh, -c, "echo training; sleep 600"]
        resources: {limits: {nvidia.com/gpu: 1, nvidia.com/gpumem: 120000}}
