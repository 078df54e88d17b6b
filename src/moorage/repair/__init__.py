"""Tells of failed cards and nodes and, if the settings ask for it, contains and repairs them.

`decisions/signals.py` reads what is wrong with a node, and each signal becomes a stored Fault.
`decisions/phases.py` moves a Fault from reported to released, and is the one to read first.
`controllers/nodes.py` carries that out, one node at a time, with the drain and the Jobs of `disruption`.
"""
