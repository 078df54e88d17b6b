# GPUs from the device plugin, and an NVLink channel from a claim.
# On a real cluster, a ComputeDomain makes this template.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: nvlink-channel}
spec:
  spec:
    devices:
      requests:
      - name: channel
        exactly: {deviceClassName: compute-domain-default-channel.nvidia.com}
---
apiVersion: v1
kind: Pod
metadata: {name: worker}
spec:
  resourceClaims: [{name: channel, resourceClaimTemplateName: nvlink-channel}]
  containers:
  - name: main
    image: nvcr.io/nvidia/cuda:12.9.1-base-ubuntu24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: channel}]
      limits: {nvidia.com/gpu: 4}
