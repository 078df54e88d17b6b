# Reboots all three nodes, one at a time.
apiVersion: moorage.dev/v1alpha1
kind: NodeRollout
metadata: {name: kernel}
spec:
  nodeSelectors: {matchLabels: {pool: a30}}
  interruptionBudget: {count: 1}
  packages:
    kernel: {image: example/kernel, version: 1.0.0, interrupt: {type: reboot}}
