"""A gang's terms, from whatever defines it."""

from collections.abc import Collection
from typing import NamedTuple

from moorage.api.meta import Object
from moorage.api.operators.gangs import AnyGroup, Convention
from moorage.api.operators.owners import DerivedGang
from moorage.placement.gangs.groups import size_of
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.scheduling.decisions.gang_readers import owners, pod_groups
from moorage.scheduling.decisions.gang_readers.closeness import with_closeness
from moorage.scheduling.decisions.gang_readers.draft import Draft, MemberTerms, bounded
from moorage.scheduling.decisions.gang_readers.levels import Topologies


class GangSources(NamedTuple):
    source: Convention | DerivedGang
    members: Collection[MemberTerms]
    definition: Object | None = None
    """Its PodGroup or its owner."""
    succeeded: int = 0


def read_gang(sources: GangSources, topologies: Topologies, defaults: GpuDefaults) -> Draft:
    """Raises InputError for whatever cannot be honoured."""
    source, members, definition, succeeded = sources
    if isinstance(source, DerivedGang):
        assert definition is not None
        draft = owners.from_owner(source, definition, members, succeeded, defaults)
    elif isinstance(definition, AnyGroup):
        draft = pod_groups.from_group(definition.spec, topologies)
    else:
        draft = pod_groups.from_members(source, members)

    meta = definition.metadata if definition else None
    draft = with_closeness(draft, tuple((meta.annotations | meta.labels).items()) if meta else (), members)
    terms = topologies.resolve(draft.terms)
    bounded(size_of(terms.root), "the size of its groups together")
    return draft._replace(terms=terms._replace(root=terms.root._replace(minimum=max(terms.root.minimum, 1))))
