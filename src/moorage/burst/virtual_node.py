"""The Node that stands for a pool, and the Lease that keeps it Ready."""

from typing import Any, NamedTuple

from moorage.api.meta import moment
from moorage.api.nodes import NODES, VIRTUAL, Node
from moorage.burst.identity import virtual_node_name
from moorage.kube.client import MERGE, Client
from moorage.kube.errors import NotFoundError
from moorage.kube.lease import LEASES, micro_time

HEARTBEAT_SECONDS = 10
_LEASE_NAMESPACE = "kube-node-lease"
_CAPACITY = {"cpu": "1000", "memory": "10Ti", "pods": "1000", "nvidia.com/gpu": "1000"}


class Address(NamedTuple):
    host: str
    port: int


async def create_node(client: Client, pool: str) -> Node:
    name = virtual_node_name(pool)
    labels = {VIRTUAL: pool, "type": "virtual-kubelet", "kubernetes.io/hostname": name[:63].rstrip(".-")}
    labels |= {"kubernetes.io/os": "linux", "kubernetes.io/arch": "amd64"}
    labels |= {"node.kubernetes.io/exclude-from-external-load-balancers": "true"}
    spec = {"taints": [{"key": VIRTUAL, "value": pool, "effect": "NoSchedule"}]}
    return await client.create(NODES, {"metadata": {"name": name, "labels": labels}, "spec": spec})


async def report_node(client: Client, node: Node, kubelet: Address, now: float) -> None:
    times = {"lastHeartbeatTime": moment(now), "lastTransitionTime": moment(now)}
    status: dict[str, Any] = {
        "capacity": _CAPACITY,
        # With no room for pods, other schedulers keep away even those that tolerate every taint.
        "allocatable": {"pods": "0"},
        "addresses": [{"type": "InternalIP", "address": kubelet.host}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": kubelet.port}},
        "nodeInfo": {"operatingSystem": "linux", "architecture": "amd64"},
        "conditions": [
            {"type": kind, "status": str(kind == "Ready"), "reason": "VirtualNode", **times}
            for kind in ("Ready", "MemoryPressure", "DiskPressure", "PIDPressure")
        ],
    }
    await client.patch(NODES, node, {"status": status}, subresource="status")


async def renew_lease(client: Client, node: Node) -> None:
    owner = {"apiVersion": "v1", "kind": "Node", "name": node.key, "uid": node.metadata.uid}
    lease = {
        "metadata": {"name": node.key, "namespace": _LEASE_NAMESPACE, "ownerReferences": [owner]},
        "spec": {"holderIdentity": node.key, "leaseDurationSeconds": 40, "renewTime": micro_time()},
    }
    try:
        path = LEASES.path(_LEASE_NAMESPACE, node.key)
        await client.call("PATCH", path, lease, content_type=MERGE)
    except NotFoundError:
        await client.create(LEASES, lease)
