# Queues of Kueue, KAI and Volcano, written from those projects' API references.
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: h100}
spec:
  nodeLabels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ResourceFlavor
metadata: {name: gke}
spec:
  nodeLabels: {cloud.google.com/gke-accelerator: nvidia-tesla-a100}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: Cohort
metadata: {name: research}
spec:
  parentName: company
  fairSharing: {weight: 1500m}
  resourceGroups:
  - coveredResources: [nvidia.com/gpu]
    flavors:
    - name: h100
      resources: [{name: nvidia.com/gpu, nominalQuota: 4}]
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: ClusterQueue
metadata: {name: vision}
spec:
  cohortName: research
  namespaceSelector: {}
  queueingStrategy: StrictFIFO
  preemption: {reclaimWithinCohort: Any, withinClusterQueue: LowerPriority}
  resourceGroups:
  - coveredResources: [cpu, nvidia.com/gpu]
    flavors:
    - name: h100
      resources:
      - {name: cpu, nominalQuota: 100}
      - {name: nvidia.com/gpu, nominalQuota: "16", borrowingLimit: 8, lendingLimit: 4}
    - name: gke
      resources:
      - {name: cpu, nominalQuota: 100}
      - {name: nvidia.com/gpu, nominalQuota: 8}
---
apiVersion: kueue.x-k8s.io/v1beta1
kind: ClusterQueue
metadata: {name: alone}
spec:
  resourceGroups:
  - coveredResources: [nvidia.com/gpu]
    flavors:
    - name: default
      resources: [{name: nvidia.com/gpu, nominalQuota: 2}]
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: small, namespace: vision-dev}
spec: {clusterQueue: alone}
---
apiVersion: kueue.x-k8s.io/v1beta2
kind: LocalQueue
metadata: {name: main, namespace: vision-dev}
spec: {clusterQueue: vision}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: product}
spec:
  resources:
    gpu: {quota: -1, limit: -1, overQuotaWeight: 1}
---
apiVersion: scheduling.run.ai/v2
kind: Queue
metadata: {name: search}
spec:
  parentQueue: product
  priority: 200
  reclaimMinRuntime: 10m
  resources:
    gpu: {quota: 2.5, limit: 8, overQuotaWeight: 3}
    cpu: {quota: -1, limit: -1, overQuotaWeight: 1}
    memory: {quota: 64000, limit: -1, overQuotaWeight: 1}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: root}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata: {name: ads}
spec:
  parent: root
  weight: 2
  reclaimable: false
  deserved: {nvidia.com/gpu: 4, cpu: "64"}
  capability: {nvidia.com/gpu: "12"}
  guarantee:
    resource: {nvidia.com/gpu: 6}
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: PodGroup
metadata: {name: job}
spec: {minMember: 2, queue: ads}
