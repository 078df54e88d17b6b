"""Puts a gang's ranks in the order of the network, since each talks most to the ranks next to it."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from moorage.api.k8s.selectors import matches
from moorage.ledger.hosts import Host
from moorage.placement.gangs.bounds import Anchors
from moorage.placement.gangs.gang import PodSet
from moorage.placement.gangs.groups import all_groups
from moorage.placement.gangs.likeness import alike
from moorage.placement.model.topology import Levels
from moorage.placement.preemption.nominations import MemberFit
from moorage.placement.queue.equivalence import Equivalence
from moorage.placement.queue.waiting import Waiting


def in_rank_order(
    equivalence: Equivalence, pod_set: PodSet, member_fits: Sequence[MemberFit]
) -> list[MemberFit]:
    """The same places, dealt again among members that are alike. Every required level still holds."""
    members = [member_fit.member for member_fit in member_fits]
    across_groups = list(_dealt(pod_set, member_fits, alike(equivalence, members)))
    if _keeps_levels(pod_set, across_groups):
        return across_groups
    paths = {member.id: pod_set.position(member).path for member in members}
    return list(_dealt(pod_set, member_fits, alike(equivalence, members, paths)))


def _dealt(
    pod_set: PodSet, member_fits: Sequence[MemberFit], classes: Iterable[list[Waiting]]
) -> Iterator[MemberFit]:
    candidates = {member.id: candidate for member, candidate in member_fits}
    levels = pod_set.terms.levels
    for members in classes:
        by_rank = sorted(members, key=lambda member: pod_set.position(member).rank)
        by_path = sorted(
            (candidates[member.id] for member in members), key=lambda one: _path(one.placement.host, levels)
        )
        for member, candidate in zip(by_rank, by_path, strict=True):
            request = replace(candidate.placement.request, pod_info=member.request.pod_info)
            yield MemberFit(
                member, candidate._replace(placement=candidate.placement._replace(request=request))
            )


def _path(host: Host, levels: Levels) -> list[str]:
    return [*(host.labels.get(label, "") for label in levels), host.name]


def _keeps_levels(pod_set: PodSet, member_fits: Sequence[MemberFit]) -> bool:
    if not pod_set.terms.root.children:
        return True
    terms = pod_set.terms
    anchors = Anchors(terms, pod_set.running)
    for member, candidate in member_fits:
        path = pod_set.position(member).path
        host = candidate.placement.host
        if not matches(anchors.within(path), host.labels):
            return False
        anchors.count(path, host, 1)
    return not any(group.preferred for child in terms.root.children for group in all_groups(child))
