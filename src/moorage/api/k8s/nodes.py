"""Nodes and namespaces."""

import msgspec

from moorage.api.meta import FrozenWire, Kind, Object, Wire

HOSTNAME = "kubernetes.io/hostname"
SIMULATED = "moorage.dev/simulated"
VIRTUAL = "moorage.dev/virtual-node"
"""Label and taint of the Node that stands for a NodePool. The value is the pool's name."""
DEDICATED = "moorage.dev/dedicated"
"""The key of a NoSchedule taint that keeps other schedulers off a node, and that Moorage's ignores."""
OUTAGE_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


class Taint(FrozenWire, frozen=True):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")


class NodeSpec(Wire):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeCondition(Wire):
    type: str
    status: str
    message: str = ""
    last_transition_time: str | None = None
    """The API server writes UTC, so these compare as text."""


class NodeInfo(Wire):
    boot_id: str = msgspec.field(name="bootID", default="")


class NodeStatus(Wire):
    node_info: NodeInfo | None = None
    allocatable: dict[str, str] = {}
    conditions: tuple[NodeCondition, ...] = ()


class Node(Object):
    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)

    @property
    def simulated(self) -> bool:
        return self.metadata.labels.get(SIMULATED) == "true"

    @property
    def virtual(self) -> bool:
        """Whether it stands for a cloud, and so is neither capacity nor a machine to maintain."""
        return VIRTUAL in self.metadata.labels

    @property
    def boot_id(self) -> str:
        return self.status.node_info.boot_id if self.status.node_info else ""

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)


NODES = Kind("v1", "Node", "nodes", Node)
NAMESPACES = Kind("v1", "Namespace", "namespaces", Object)
