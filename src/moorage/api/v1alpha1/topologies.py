"""The Topology kind: the node labels that describe the network. Kueue's and KAI's have the same form."""

from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.fields import PlainStatus
from moorage.api.k8s.nodes import HOSTNAME
from moorage.api.meta import API, FrozenWire, Kind, Object, Wire

DEFAULT_TOPOLOGY = "default"
"""The name of the one that all work is packed by."""
MOST_LEVELS = 16

NodeLabel = Annotated[
    str,
    Meta(
        max_length=316,
        pattern="^([a-z0-9]([-a-z0-9.]*[a-z0-9])?/)?[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?$",
        description="The key of a node label.",
    ),
]


class Level(Wire):
    node_label: NodeLabel


class TopologySpec(Wire):
    levels: Annotated[
        tuple[Level, ...], Meta(min_length=1, max_length=MOST_LEVELS, description="Widest first.")
    ]

    @property
    def labels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(level.node_label for level in self.levels))


_RULES = rule(
    "self.levels.all(a, self.levels.exists_one(b, a.nodeLabel == b.nodeLabel))",
    "a nodeLabel is listed twice",
    (
        f"self.levels.all(a, a.nodeLabel != '{HOSTNAME}' || a == self.levels[size(self.levels) - 1])",
        f"{HOSTNAME} can only be the last level",
    ),
)


class Topology(Object):
    """The node labels that describe the network, such as blocks and racks."""

    spec: Annotated[TopologySpec, _RULES]
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


class OthersTopology(Object):
    spec: TopologySpec


class WantedTopology(FrozenWire, frozen=True):
    required: Annotated[NodeLabel, Meta(description="All on nodes with one value of this label.")] = ""
    preferred: Annotated[NodeLabel, Meta(description="On as few values of this label as can be.")] = ""


TOPOLOGIES = Kind(API, "Topology", "topologies", Topology)
TOPOLOGY_DEFINITION = CustomKind(TOPOLOGIES, (Column("Levels", ".spec.levels[*].nodeLabel"),))
OTHERS_TOPOLOGIES = tuple(
    Kind(api_version, "Topology", "topologies", OthersTopology)
    for api_version in ("kueue.x-k8s.io/v1beta2", "kueue.x-k8s.io/v1beta1", "kai.scheduler/v1alpha1")
)
