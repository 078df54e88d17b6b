"""Pods that must start together.

A `gang` says which of its waiting members are needed at once: a pod set. The `tracker` keeps one entry in the
queue for each gang that is short. `assignment` finds a host for every pod of a set, or for none.
`replacements` keeps room for members that a fault sends away.
"""
