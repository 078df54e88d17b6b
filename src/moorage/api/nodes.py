"""Nodes and namespaces."""

import msgspec

from moorage.api.meta import FrozenWire, Kind, Object, Wire

SIMULATED = "moorage.dev/simulated"


class Taint(FrozenWire, frozen=True):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class NodeSpec(Wire):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeCondition(Wire):
    type: str
    status: str


class NodeStatus(Wire):
    allocatable: dict[str, str] = {}
    conditions: tuple[NodeCondition, ...] = ()


class Node(Object):
    spec: NodeSpec = msgspec.field(default_factory=NodeSpec)
    status: NodeStatus = msgspec.field(default_factory=NodeStatus)

    @property
    def simulated(self) -> bool:
        return self.metadata.labels.get(SIMULATED) == "true"

    @property
    def ready(self) -> bool:
        return any(c.type == "Ready" and c.status == "True" for c in self.status.conditions)


NODES = Kind("v1", "Node", "nodes", Node)
NAMESPACES = Kind("v1", "Namespace", "namespaces", Object)
