# For trying the Nova route. On a real cluster the KVM operator writes these.
apiVersion: kvm.cloud.sap/v1
kind: Hypervisor
metadata:
  name: kvm-1
  labels: {topology.kubernetes.io/zone: a}
spec: {}
status:
  capacity: {cpu: 64, memory: 256Gi}
  allocation: {cpu: 32, memory: 128Gi}
  domainCapabilities: {hypervisorType: kvm}
---
apiVersion: kvm.cloud.sap/v1
kind: Hypervisor
metadata:
  name: kvm-2
  labels: {topology.kubernetes.io/zone: a}
spec: {}
status:
  capacity: {cpu: 64, memory: 256Gi}
  allocation: {cpu: 8, memory: 32Gi}
  domainCapabilities: {hypervisorType: kvm}
