apiVersion: cortex.cloud/v1alpha1
kind: CommittedResource
metadata: {name: commitment-3f2c9a10-5b7e-4c21-9d44-000000000001, resourceVersion: "7"}
spec:
  commitmentUUID: 3f2c9a10-5b7e-4c21-9d44-000000000001
  flavorGroupName: g1
  resourceType: memory
  amount: 8Gi
  availabilityZone: az-a
  projectID: p1
  domainID: d1
  startTime: 2026-01-01 00:00:00Z
  endTime: "2099-01-01T00:00:00Z"
  state: confirmed
---
apiVersion: cortex.cloud/v1alpha1
kind: Reservation
metadata: {name: commitment-3f2c9a10-5b7e-4c21-9d44-000000000001-0}
spec:
  type: CommittedResourceReservation
  availabilityZone: az-a
  resources: {cpu: 2, memory: 8Gi}
  committedResourceReservation:
    resourceName: g1.8
    resourceGroup: g1
    commitmentUUID: 3f2c9a10-5b7e-4c21-9d44-000000000001
    projectID: p1
    parentGeneration: 3
status: {host: h2}
---
apiVersion: cortex.cloud/v1alpha1
kind: Pipeline
metadata: {name: packed}
spec:
  schedulingDomain: nova
  type: filter-weigher
  filters:
  - name: filter_has_enough_capacity
    params: [{key: lockReserved, boolValue: true}]
  weighers:
  - name: kvm_binpack
    multiplier: 2
    params: [{key: resourceWeights, floatMapValue: {memory: 1}}]
---
apiVersion: v1
kind: Namespace
metadata: {name: default}
