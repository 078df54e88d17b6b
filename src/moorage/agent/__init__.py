"""The node agent, which runs on each GPU node. Read `process` first.

It takes an `inventory` of the cards, publishes their `registration`, watches their `health`, and serves the
kubelet as a device `plugin`. `monitor` exports what containers use. Each call into NVML goes through
`nvml_calls`, since one about a sick card may hang.

`capabilities` chooses how containers get their cards, from what it learns of the `container_runtime` and the
`driver`.

The kubelet's calls about a container go to `starts`. It finds the pod among the `local_pods`, by the
kubelet's `checkpoint` or the `node_lock`, and runs the `start_checks`. `containers` then mounts the limiting
`library`, and names the cards in a `cdi` file or in env.
"""
