"""Finds the Topology that a gang's node labels are levels of."""

from collections.abc import Iterator, Mapping

from moorage.api.k8s.nodes import HOSTNAME
from moorage.api.v1alpha1.topologies import DEFAULT_TOPOLOGY
from moorage.errors import InputError, quoted, some
from moorage.placement.gangs.groups import GangTerms, Group
from moorage.placement.model.topology import Levels, levels_with


class UnknownLevelError(InputError):
    """A gang names a Topology, or a level of one, that there is not."""


class Topologies:
    """By name. Where a name is in both, Moorage's own wins over Kueue's and KAI's."""

    def __init__(self, own: Mapping[str, Levels], others: Mapping[str, Levels]) -> None:
        self.default = own.get(DEFAULT_TOPOLOGY, ())
        self._by_name = {**others, **own}
        self.in_order = (self.default, *(one[name] for one in (own, others) for name in sorted(one)))

    def label_of_tier(self, tier: int, name: str) -> str:
        """Volcano's tier 1 is the narrowest level above the node. Empty if there is no such level."""
        first = next(filter(None, self.in_order), ())
        tiers = [label for label in reversed(first) if label != HOSTNAME]
        if name:
            return next((label for label in tiers if name in (label, label.rpartition("/")[2])), "")
        return tiers[min(max(tier, 1), len(tiers)) - 1] if tiers else ""

    def resolve(self, terms: GangTerms) -> GangTerms:
        labels = tuple(dict.fromkeys(_labels(terms.root)))
        if not terms.topology:
            is_blind = terms.is_unconstrained and not labels
            return terms._replace(levels=() if is_blind else levels_with(labels, self.in_order))
        levels = self._by_name.get(terms.topology)
        if levels is None:
            raise UnknownLevelError(f"there is no Topology {quoted(terms.topology)}")
        for label in labels:
            if label not in (*levels, HOSTNAME):
                known = f"Its levels are {some(levels)}."
                raise UnknownLevelError(f"Topology {terms.topology} has no level {quoted(label)}. {known}")
        return terms._replace(levels=levels_with(labels, [levels]))


def _labels(group: Group) -> Iterator[str]:
    """Those of outer groups first."""
    yield from filter(None, (group.required, group.preferred))
    for child in group.children:
        yield from _labels(child)
