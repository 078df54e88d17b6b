# A share of a card, from HAMi's driver.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: small-share}
spec:
  spec:
    devices:
      requests:
      - name: share
        exactly:
          deviceClassName: hami-core-gpu.project-hami.io
          capacity:
            requests: {memory: 8Gi, cores: "25"}
---
apiVersion: v1
kind: Pod
metadata: {name: notebook}
spec:
  resourceClaims: [{name: share, resourceClaimTemplateName: small-share}]
  containers:
  - name: main
    image: nvcr.io/nvidia/cuda:12.9.1-base-ubuntu24.04
    command: [sleep, infinity]
    resources:
      claims: [{name: share}]
