"""Adds to a gang's tree what its annotations ask for: topology levels, and slices.

Moorage's and KAI's levels are about the whole gang. Kueue's are about one role, where the owner has roles.
Slices always cut a role, or else the whole gang, into runs of consecutive indexes.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import msgspec

from moorage.api import durations
from moorage.api.k8s.pods import Pod
from moorage.api.operators import closeness as keys
from moorage.errors import InputError
from moorage.placement.gangs.groups import EACH, Group, Position
from moorage.scheduling.decisions.gang_readers.draft import (
    WHOLE_GANG,
    Draft,
    MemberTerms,
    Notes,
    agreed,
    count_in,
)

_MOST_NESTED_SLICES = 3


class _LevelKeys(NamedTuple):
    required: tuple[str, ...]
    preferred: tuple[str, ...]


_GANG_LEVELS = _LevelKeys((keys.REQUIRED, keys.KAI_REQUIRED), (keys.PREFERRED, keys.KAI_PREFERRED))
_ROLE_LEVELS = _LevelKeys((keys.KUEUE_REQUIRED,), (keys.KUEUE_PREFERRED,))


class _NestedSlice(msgspec.Struct):
    topology: str
    size: int


class _Slice(NamedTuple):
    size: int
    required: str
    preferred: str = ""


def with_closeness(draft: Draft, shared: Notes, members: Collection[MemberTerms]) -> Draft:
    """`shared` are the annotations of the PodGroup or the owner."""
    notes = [shared, *(member.notes for member in members)]
    root = _with_levels(draft.terms.root, notes, _GANG_LEVELS)
    if draft.role_sizes.keys() - {WHOLE_GANG}:
        root, slices = _role_by_role(root, draft.role_sizes, shared, members)
    else:
        slices = {WHOLE_GANG: _read_slices(notes)}
        size = draft.role_sizes.get(WHOLE_GANG, root.minimum)
        root = _with_levels(root, notes, _ROLE_LEVELS)
        root = _sliced(root, slices[WHOLE_GANG], size, members, start_whole=not draft.has_partial_slices)

    def locate(pod: Pod) -> Position:
        return _in_its_slices(draft.locate(pod), slices)

    terms = draft.terms._replace(
        root=root,
        topology=draft.terms.topology or agreed("topology", notes, keys.KAI_TOPOLOGY),
        patience_seconds=_patience_seconds(root, agreed(keys.TOPOLOGY_WAIT, notes, keys.TOPOLOGY_WAIT)),
        is_unconstrained=agreed(keys.KUEUE_UNCONSTRAINED, notes, keys.KUEUE_UNCONSTRAINED) == "true",
        mixes_models=draft.terms.mixes_models or agreed(keys.MIX_MODELS, notes, keys.MIX_MODELS) == "true",
    )
    return draft._replace(terms=terms, locate=locate)


def _patience_seconds(root: Group, duration: str) -> float:
    if not duration:
        return 0
    if not root.preferred or root.required:
        raise InputError(f"{keys.TOPOLOGY_WAIT} needs {keys.PREFERRED}, and no required level")
    try:
        return durations.seconds(duration)
    except InputError as error:
        raise InputError(f"{keys.TOPOLOGY_WAIT}: {error}") from error


def _role_by_role(
    root: Group, sizes: Mapping[str, int], shared: Notes, members: Collection[MemberTerms]
) -> tuple[Group, dict[str, list[_Slice]]]:
    """Also returns each role's slices. The owner's own slices cut every role that has more than one pod."""
    root = _with_levels(root, [shared], _ROLE_LEVELS)
    roles = []
    slices = {}
    for role in root.children:
        own = [member for member in members if member.role.lower() == role.name.lower()]
        notes = [member.notes for member in own]
        if agreed("group of roles", notes, keys.KUEUE_ROLES_TOGETHER):
            root = _with_levels(root, notes, _ROLE_LEVELS)
        size = sizes.get(role.name, 0)
        slices[role.name] = _read_slices([*notes, shared] if size > 1 else notes) if size else []
        roles.append(_sliced(_with_levels(role, notes, _ROLE_LEVELS), slices[role.name], size, own))
    return root._replace(children=tuple(roles)), slices


def _in_its_slices(position: Position, slices: Mapping[str, Sequence[_Slice]]) -> Position:
    role = () if WHOLE_GANG in slices else position.path[:1]
    own = slices.get(role[0] if role else WHOLE_GANG)
    if not own:
        return position
    index = position.rank[-1]
    assert isinstance(index, int)
    return position._replace(path=(*role, *(str(index // one.size) for one in own)))


def _with_levels(group: Group, notes: Sequence[Notes], level_keys: _LevelKeys) -> Group:
    required, preferred = level_keys
    already = ((required[0], group.required), (preferred[0], group.preferred))
    return group._replace(
        required=agreed("required topology", [already, *notes], *required),
        preferred=agreed("preferred topology", [already, *notes], *preferred),
    )


def _read_slices(notes: Sequence[Notes]) -> list[_Slice]:
    """Widest first."""
    if text := agreed("nested slices", notes, keys.KUEUE_NESTED_SLICES):
        try:
            nested = msgspec.json.decode(text, type=list[_NestedSlice])
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"{keys.KUEUE_NESTED_SLICES}: {error}") from error
        if len(nested) > _MOST_NESTED_SLICES:
            raise InputError(f"{keys.KUEUE_NESTED_SLICES} may have at most {_MOST_NESTED_SLICES} entries")
        return [_Slice(one.size, one.topology) for one in nested]

    size = agreed("slice size", notes, keys.SLICE_SIZE, keys.KUEUE_SLICE_SIZE, keys.KAI_SLICE_SIZE)
    required = agreed(
        "slices' topology", notes, keys.SLICE_REQUIRED, keys.KUEUE_SLICE_REQUIRED, keys.KAI_SLICE_REQUIRED
    )
    preferred = agreed("slices' preferred topology", notes, keys.KAI_SLICE_PREFERRED)
    if bool(size) != bool(required or preferred):
        raise InputError(f"slices need both a size and a level: {keys.SLICE_SIZE} and {keys.SLICE_REQUIRED}")
    return [_Slice(count_in("the slice size", size), required, preferred)] if size else []


def _sliced(
    group: Group,
    slices: Sequence[_Slice],
    size: int,
    members: Collection[MemberTerms],
    *,
    start_whole: bool = True,
) -> Group:
    if not slices:
        return group
    if group.children:
        raise InputError("it has both slices and subgroups. Give the subgroups a topology instead.")
    if not all(member.has_index for member in members):
        raise InputError("slices are cut by index, and its pods have none. Use completionMode: Indexed.")
    outer, *inner = slices
    if outer.size < 1 or size % outer.size:
        raise InputError(f"a slice of {outer.size} does not divide its {size} members")
    each = Group(EACH, outer.size if start_whole else 1, outer.required, outer.preferred)
    return group._replace(children=(_sliced(each, inner, outer.size, (), start_whole=start_whole),))
