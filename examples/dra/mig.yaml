# One MIG device, which NVIDIA's driver makes on demand.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: small-mig}
spec:
  spec:
    devices:
      requests:
      - name: mig
        exactly:
          deviceClassName: mig.nvidia.com
          selectors:
          - cel: {expression: "device.attributes['gpu.nvidia.com'].profile == '2g.20gb'"}
---
apiVersion: v1
kind: Pod
metadata: {name: embedder}
spec:
  resourceClaims: [{name: mig, resourceClaimTemplateName: small-mig}]
  containers:
  - name: main
    image: nvcr.io/nvidia/cuda:12.9.1-base-ubuntu24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: mig}]
