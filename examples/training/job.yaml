# Four workers that start together, in one rack. In the sandbox:
#   kubectl apply -f examples/training/racks.yaml -f examples/training/job.yaml
apiVersion: batch/v1
kind: Job
metadata: {name: train}
spec:
  parallelism: 4
  completions: 4
  completionMode: Indexed
  # With these two, an eviction neither fails the Job nor delays the other members' replacements.
  backoffLimitPerIndex: 3
  maxFailedIndexes: 0
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      annotations:
        moorage.dev/required-topology: example.com/rack
        moorage.dev/simulate-run-seconds: "600"
    spec:
      restartPolicy: Never
      containers:
      - name: worker
        image: example/train:1
        resources: {limits: {nvidia.com/gpu: 4}}
