# Outside the sandbox this rents a real L4, for a few minutes. The pod should fail with exit code 7.
apiVersion: moorage.dev/v1alpha1
kind: NodePool
metadata: {name: live-check}
spec:
  providers: [{name: runpod, regions: [us]}]
  capacityTypes: [OnDemand]
  budget: {maxHourlyUSD: 2}
---
apiVersion: v1
kind: Pod
metadata:
  name: live-check
  labels:
    nebula.inftyai.com/enabled: "true"
    nebula.inftyai.com/nodepool: live-check
    nebula.inftyai.com/accelerator-type: l4
spec:
  schedulerName: moorage
  restartPolicy: Never
  activeDeadlineSeconds: 900
  containers:
  - name: main
    image: ubuntu:24.04
    command: [sh, -c, "nvidia-smi -L; exit 7"]
