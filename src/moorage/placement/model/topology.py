"""The network as a tree of node labels.

A *level* is a label, such as the one for racks. A *domain* is one rack. It is the whole path of values from
the widest level down, since two blocks may each have a rack of the same name.
"""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from moorage.api.k8s.nodes import HOSTNAME
from moorage.api.k8s.selectors import Requirement, Selector
from moorage.placement.model.requests import Request

Levels = tuple[str, ...]
"""Node labels, widest first."""
Domain = tuple[tuple[str, str | None], ...]
"""Each level with its value. None is for a wider level whose label the nodes lack."""


def levels_with(labels: Sequence[str], topologies: Iterable[Levels]) -> Levels:
    """The first topology that has all the labels. Labels that none has are a tree of their own."""
    wider = [label for label in labels if label != HOSTNAME]
    node = [HOSTNAME] if HOSTNAME in labels else []
    levels = next((one for one in topologies if set(wider) <= set(one)), wider)
    return tuple(dict.fromkeys((*levels, *node)))


def down_to(levels: Levels, label: str) -> Levels:
    return levels[: levels.index(label) + 1]


def above_nodes(levels: Levels) -> Levels:
    return levels[:-1] if levels[-1:] == (HOSTNAME,) else levels


def domain_of(labels: Mapping[str, str], levels: Levels) -> Domain | None:
    """A node's, at the last of the levels. None if it lacks that label."""
    if levels[-1] not in labels:
        return None
    return tuple((label, labels.get(label)) for label in levels)


def selector_of(domain: Domain) -> Selector:
    return tuple(
        Requirement(label, "DoesNotExist") if value is None else Requirement(label, "In", (value,))
        for label, value in domain
    )


def any_domain_of(label: str) -> Selector:
    return (Requirement(label, "Exists"),)


def kept_within(request: Request, within: Selector) -> Request:
    return replace(request, within=within) if within != request.within else request
