# The cheapest of three clouds, in Europe, for two teams, at up to $40 an hour.
apiVersion: moorage.dev/v1alpha1
kind: NodePool
metadata: {name: europe}
spec:
  providers:
  - {name: runpod, regions: [eu]}
  - {name: aws, regions: [eu-west-1, eu-central-1]}
  - {name: modal, regions: [eu]}
  strategy: LowestPrice
  capacityTypes: [OnDemand]
  burstAfter: 2m
  teams: [vision, namespace/research]
  budget: {maxHourlyUSD: 40}
