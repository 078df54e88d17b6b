"""Pure. `phases` says what happens to a Fault next, within the limits that `breaker` and `remedies` set.

`signals` reads a Node, `node_marks` says what to write back on it, and `jobs` builds the Jobs.
"""
