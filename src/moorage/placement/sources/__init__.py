"""From Kubernetes' objects to the ledger's records.

`nodes` makes a host of a Node, by way of the `node_kinds`. `pods` makes a request of a waiting pod and a
claim of a bound one, by way of `card_requests`, `effective_requests` and `allocated_cards`. For DRA,
`device_pools` reads ResourceSlices, `gpu_drivers` finds the cards among their devices, and `held_devices`
reads allocations.
"""
