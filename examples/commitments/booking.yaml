# Change the dates to a window of your own: one that has passed holds nothing.
apiVersion: moorage.dev/v1alpha1
kind: Team
metadata: {name: vision}
spec: {namespaces: [vision, vision-dev]}
---
apiVersion: moorage.dev/v1alpha1
kind: Commitment
metadata: {name: vision-launch}
spec:
  team: vision
  gpus: {model: H100, count: 16, perNode: 8}
  start: "2027-01-07T09:00:00Z"
  end: "2027-01-11T09:00:00Z"
  lend: true
