"""Adds to a gang's tree what its annotations ask for: topology levels, and slices.

Moorage's and KAI's levels are about the whole gang. Kueue's are about one role, where the owner has roles.
Slices always cut a role, or else the whole gang, into runs of consecutive indexes.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.api.operators import closeness as keys
from moorage.errors import InputError
from moorage.placement.gangs.groups import EACH, Group, Position
from moorage.scheduling.decisions.gang_readers.draft import Draft, MemberTerms, Notes, agreed, count_in

_MOST_NESTED_SLICES = 3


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
    root = _with_levels(
        draft.terms.root, notes, (keys.REQUIRED, keys.KAI_REQUIRED), (keys.PREFERRED, keys.KAI_PREFERRED)
    )
    sizes = dict(draft.role_sizes) or {"": root.minimum}
    slices: dict[str, list[_Slice]] = {}

    def as_role(group: Group, own: Collection[MemberTerms], own_notes: Sequence[Notes]) -> Group:
        group = _with_levels(group, own_notes, (keys.KUEUE_REQUIRED,), (keys.KUEUE_PREFERRED,))
        slices[group.name] = _read_slices(own_notes)
        return _sliced(group, slices[group.name], sizes[group.name], own)

    if "" in sizes:
        root = as_role(root, members, notes)
    else:
        root = _with_levels(root, [shared], (keys.KUEUE_REQUIRED,), (keys.KUEUE_PREFERRED,))
        children = []
        for child in root.children:
            own = [member for member in members if member.role.lower() == child.name.lower()]
            own_notes = [member.notes for member in own]
            if agreed("group of roles", own_notes, keys.KUEUE_ROLES_TOGETHER):
                root = _with_levels(root, own_notes, (keys.KUEUE_REQUIRED,), (keys.KUEUE_PREFERRED,))
            if sizes.get(child.name, 0) > 1:
                own_notes.append(tuple(note for note in shared if "slice" in note[0] or "segment" in note[0]))
            children.append(as_role(child, own, own_notes) if child.name in sizes else child)
        root = root._replace(children=tuple(children))

    def locate(pod: Pod) -> Position:
        position = draft.locate(pod)
        role = "" if "" in sizes or not position.path else position.path[0]
        if not slices.get(role):
            return position
        index = position.rank[-1]
        assert isinstance(index, int)
        numbers = (str(index // one.size) for one in slices[role])
        return position._replace(path=(role, *numbers) if role else tuple(numbers))

    terms = draft.terms._replace(
        root=root,
        topology=draft.terms.topology or agreed("topology", notes, keys.KAI_TOPOLOGY),
        is_unconstrained=agreed(keys.KUEUE_UNCONSTRAINED, notes, keys.KUEUE_UNCONSTRAINED) == "true",
        mixes_models=draft.terms.mixes_models or agreed(keys.MIX_MODELS, notes, keys.MIX_MODELS) == "true",
    )
    return draft._replace(terms=terms, locate=locate)


def _with_levels(
    group: Group, notes: Sequence[Notes], required: tuple[str, ...], preferred: tuple[str, ...]
) -> Group:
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


def _sliced(group: Group, slices: Sequence[_Slice], size: int, members: Collection[MemberTerms]) -> Group:
    if not slices:
        return group
    if group.children:
        raise InputError("it has both slices and subgroups. Give the subgroups a topology instead.")
    if not all(member.has_index for member in members):
        raise InputError("slices are cut by index, and its pods have none. Use completionMode: Indexed.")
    outer, *inner = slices
    if outer.size < 1 or size % outer.size:
        raise InputError(f"a slice of {outer.size} does not divide its {size} members")
    each = _sliced(Group(EACH, outer.size, outer.required, outer.preferred), inner, outer.size, ())
    return group._replace(children=(each,))
