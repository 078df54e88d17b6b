"""The gang members that a node's faults send away. The scheduler keeps room for their replacements."""

from collections.abc import Callable, Collection, Sequence

from moorage.api.k8s.pods import Pod
from moorage.api.operators.gangs import role_of
from moorage.api.v1alpha1.faults import MOST_LOST_MEMBERS, LostMember

# A kubelet allows any grace period, and the room is idle all that time.
_LONGEST_GRACE_SECONDS = 600


def with_evicted(
    noted: Sequence[LostMember],
    evicted: Sequence[Pod],
    gang_of: Callable[[Pod], str],
    size_of: Callable[[str], int],
    until: float,
) -> tuple[LostMember, ...]:
    """`until` is when a pod that ended at once would lose its room."""
    known = {member.uid for member in noted}
    new = (
        LostMember(
            gang=gang_of(pod),
            uid=pod.metadata.uid,
            size=size_of(gang_of(pod)),
            until=int(until) + min(pod.spec.termination_grace_period_seconds, _LONGEST_GRACE_SECONDS),
            role=role_of(pod),
        )
        for pod in evicted
        if gang_of(pod) and pod.metadata.uid not in known
    )
    return (*noted, *new)[:MOST_LOST_MEMBERS]


def still_noted(
    noted: Sequence[LostMember], evictable: Collection[str], now: float
) -> tuple[LostMember, ...]:
    """One whose eviction is refused stays noted, or each new try would keep room for it again."""
    return tuple(member for member in noted if member.until > now or member.uid in evictable)
