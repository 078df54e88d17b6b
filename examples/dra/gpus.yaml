# Two whole GPUs of at least 100 GiB each, under one PCIe root.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: two-large-gpus}
spec:
  spec:
    devices:
      requests:
      - name: gpus
        exactly:
          deviceClassName: gpu.nvidia.com
          count: 2
          selectors:
          - cel: {expression: "device.capacity['gpu.nvidia.com'].memory.compareTo(quantity('100Gi')) >= 0"}
      constraints:
      - matchAttribute: resource.kubernetes.io/pcieRoot
---
apiVersion: v1
kind: Pod
metadata: {name: trainer}
spec:
  resourceClaims: [{name: gpus, resourceClaimTemplateName: two-large-gpus}]
  containers:
  - name: main
    image: nvcr.io/nvidia/cuda:12.9.1-base-ubuntu24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: gpus}]
