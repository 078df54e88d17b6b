# Two packages across the sandbox's H100 nodes, one node at a time. On real nodes, build and push the
# images from examples/packages first.
apiVersion: moorage.dev/v1alpha1
kind: NodeRollout
metadata: {name: tuning}
spec:
  nodeSelectors: {matchLabels: {pool: h100}}
  interruptionBudget: {count: 1}
  packages:
    sysctl:
      image: example/sysctl
      version: 1.0.0
      configMap: {sysctl.conf: "vm.swappiness=1\n"}
      interrupt: {type: service, services: [systemd-sysctl]}
      configInterrupts: {"*.conf": {type: service, services: [systemd-sysctl]}}
      uninstall: {enabled: true}
    module-options:
      image: example/module-options
      version: 1.0.0
      configMap: {options.conf: "options nvidia NVreg_RestrictProfilingToAdminUsers=0\n"}
      interrupt: {type: reboot}
      configInterrupts: {"*.conf": {type: reboot}}
      uninstall: {enabled: true}
