# A team, and a job whose four workers start together or not at all. In the sandbox:
#   kubectl apply -f examples/teams/gang.yaml && kubectl -n speech get podgroups,pods
apiVersion: v1
kind: Namespace
metadata: {name: speech}
---
apiVersion: moorage.dev/v1alpha1
kind: Team
metadata: {name: speech}
spec:
  namespaces: [speech]
  weight: 2
  limit: {gpus: 8, models: {H100: 4}}
  budget: {gpuHours: 500, period: week}
---
apiVersion: scheduling.x-k8s.io/v1alpha1
kind: PodGroup
metadata:
  name: train
  namespace: speech
  annotations: {moorage.dev/preferred-topology: kubernetes.io/hostname}
spec: {minMember: 4}
---
apiVersion: batch/v1
kind: Job
metadata: {name: train, namespace: speech}
spec:
  completions: 4
  parallelism: 4
  # Without this, each preemption counts four failures against the Job's backoffLimit.
  podFailurePolicy:
    rules: [{action: Ignore, onPodConditions: [{type: DisruptionTarget}]}]
  template:
    metadata:
      labels: {scheduling.x-k8s.io/pod-group: train}
    spec:
      restartPolicy: Never
      activeDeadlineSeconds: 3600
      containers:
      - name: worker
        image: example/train:1
        resources: {limits: {nvidia.com/gpu: 1}}
