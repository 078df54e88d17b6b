"""What rollouts, repairs and `moorage drain` share when they take a node out of service.

`turns` counts the nodes that are out against the fleet's cap, and `windows` says when one may go. `closing`
closes a node in the ledger and cordons it, `drain` chooses the pods that must go, and `evictions` sends them
away. `host_jobs` has the parts of a Job that works on the host. Read `closing` first.
"""
