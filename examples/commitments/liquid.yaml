# Offers hw_version_g1_ram, _cores and _instances, and hw_version_h100_gpus.
apiVersion: moorage.dev/v1alpha1
kind: FlavorGroup
metadata: {name: g1}
spec:
  flavors:
  - {name: g1.l, vcpus: 8, memoryMB: 32768, diskGB: 64}
  - {name: g1.s, vcpus: 2, memoryMB: 8192, diskGB: 64}
---
apiVersion: moorage.dev/v1alpha1
kind: FlavorGroup
metadata: {name: h100}
spec:
  gpus: {model: H100}
