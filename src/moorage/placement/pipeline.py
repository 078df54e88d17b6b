"""A named list of filters and weighers."""

from dataclasses import dataclass

from moorage.placement import neighbours, node_rules, room, volumes
from moorage.placement.scene import Filter, Weigher


@dataclass(frozen=True)
class Pipeline:
    """A host must pass every filter. The highest sum of score times multiplier wins; ties go by row."""

    name: str
    filters: tuple[Filter, ...]
    weighers: tuple[Weigher, ...]
    domain: str = "pods"
    """What its steps can judge: pods, slots or nova."""
    ignore_preselection: bool = False


DEFAULT = Pipeline(
    "default",
    filters=(
        node_rules.TAINTS,
        node_rules.NODE_AFFINITY,
        volumes.VOLUMES,
        neighbours.HOST_PORTS,
        neighbours.POD_AFFINITY,
        neighbours.TOPOLOGY_SPREAD,
    ),
    # The multipliers of the preferences are kube-scheduler's, so that any of them outweighs packing.
    weighers=(
        room.PACKING,
        node_rules.PREFERRED_NODES,
        node_rules.SOFT_TAINTS,
        node_rules.NOT_NEXT_FOR_MAINTENANCE,
        neighbours.PREFERRED_PODS,
        neighbours.PREFERRED_SPREAD,
    ),
)
