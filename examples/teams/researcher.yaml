# Ada has Kubernetes' own role edit in the namespace speech, and no other rights.
apiVersion: v1
kind: Namespace
metadata: {name: speech}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: ada, namespace: speech}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: ada, namespace: speech}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: edit}
subjects: [{kind: ServiceAccount, name: ada, namespace: speech}]
---
apiVersion: moorage.dev/v1alpha1
kind: Team
metadata: {name: speech}
spec:
  namespaces: [speech]
  quota: {gpus: 8}
  selfBooking: {horizon: 14d}
