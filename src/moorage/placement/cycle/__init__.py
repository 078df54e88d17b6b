"""The scheduling cycle. Read `cycle` first: its `step` is the whole loop.

`decisions` decides on one pod or gang, and `backlog` carries the decision out. Work that one look cannot
settle gets a `plan`, which the `planner` runs a slice at a time. `victim_rules` says whom a plan may evict.
"""
