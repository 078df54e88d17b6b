"""What the readers are given, and what they give."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from moorage.api.k8s.pods import GANG_MINIMUM, Pod
from moorage.api.operators import closeness, owners
from moorage.api.operators.gangs import Convention, convention_of, role_of, said
from moorage.api.operators.owners import DerivedGang, derived_gang
from moorage.errors import InputError, quoted
from moorage.placement.gangs.groups import MOST_MEMBERS, GangTerms, Position
from moorage.scheduling.decisions.gangs import is_live

Notes = tuple[tuple[str, str], ...]
"""Labels or annotations, in order."""

WHOLE_GANG = ""
"""The one role of a gang that has none."""

_INDEX_KEYS = (
    f"{owners.LWS}worker-index",
    f"{owners.KUBEFLOW}replica-index",
    owners.COMPLETION_INDEX,
    "volcano.sh/task-index",
    "kueue.x-k8s.io/pod-group-pod-index",
    "apps.kubernetes.io/pod-index",
    f"{owners.RAY}replica-host-index",
)
_GANG_KEYS = closeness.ALL_KEYS | {
    *owners.JOB_MINIMUMS,
    f"{owners.LWS}size",
    f"{owners.LWS}exclusive-topology",
}


class MemberTerms(NamedTuple):
    """What one member says of its gang. A gang has few different ones, however many members it has."""

    source: Convention | DerivedGang
    role: str
    has_index: bool
    notes: Notes


class Draft(NamedTuple):
    terms: GangTerms
    locate: Callable[[Pod], Position]
    """Where a member is in the tree. The last number of its rank is its index in its role."""
    role_sizes: Mapping[str, int] = {}
    """How many pods each role has, by the name of its group below the root, or by `WHOLE_GANG`."""
    has_partial_slices: bool = False
    """Whether some indexes run at other times than their neighbours, so no slice can wait for all."""


def member_terms_of(pod: Pod) -> MemberTerms:
    """For a pod that is in a gang."""
    source = convention_of(pod) or derived_gang(pod)
    assert source is not None
    written = pod.metadata.annotations | pod.metadata.labels
    keys = _GANG_KEYS | {source.minimum_key} if isinstance(source, Convention) else _GANG_KEYS
    notes = {key: written[key] for key in keys & written.keys()}
    if GANG_MINIMUM in written and is_live(pod):
        notes[GANG_MINIMUM] = written[GANG_MINIMUM]
    if closeness.PLACED_BY_KUEUE in written:
        notes = {key: text for key, text in notes.items() if not key.startswith(f"{closeness.KUEUE}podset-")}
    return MemberTerms(source, role_of(pod), index_of(pod) is not None, tuple(sorted(notes.items())))


def index_of(pod: Pod) -> int | None:
    return number(next(filter(None, (said(pod, key) for key in _INDEX_KEYS)), ""))


def number(text: str) -> int | None:
    return int(text) if text.isascii() and text.isdecimal() and len(text) < 10 else None


def count_in(key: str, text: str) -> int:
    count = number(text)
    if count is None:
        raise InputError(f"{key}: {quoted(text)} is not a number of pods")
    return count


def bounded(minimum: int, field: str) -> int:
    if minimum > MOST_MEMBERS:
        raise InputError(f"{field} is {minimum}, and a gang's minimum may be at most {MOST_MEMBERS}")
    return max(minimum, 0)


def agreed(what: str, notes: Collection[Notes], *keys: str) -> str:
    """The one value that all of these give to any of the keys, or "" if none gives any."""
    given = sorted({text for one in notes for key, text in one if key in keys and text})
    if len(given) > 1:
        raise InputError(f"it is given both {quoted(given[0])} and {quoted(given[1])} as its {what}")
    return given[0] if given else ""
