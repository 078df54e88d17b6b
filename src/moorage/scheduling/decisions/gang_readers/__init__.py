"""Reads every convention for a gang into the one model of `placement.gangs.groups`.

`pod_groups` reads the kinds of PodGroup, and `owners` the workloads that need none. Each gives a `Draft`: a
tree of groups, and a way to find a pod's place in it. `closeness` then adds what the annotations ask for,
and `levels` finds the Topology that the tree's node labels belong to. Start at `terms`.
"""
