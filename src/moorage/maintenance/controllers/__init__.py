"""`rollouts` runs the planner and grants turns.

`nodes` carries a turn out, and alone writes a Node's rollout state. `node_drains` serves `moorage drain`.
"""
