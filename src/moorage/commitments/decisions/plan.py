"""Plans a batch of changes to commitments in one ledger transaction.

Every commitment first gives up what it no longer needs. Then each keeps its slots where they are, takes over
what the others gave up, which is how a move or a split keeps its hosts, and only then looks for new room.
"""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from moorage.api.fields import seconds
from moorage.api.v1alpha1.commitments import (
    LONGEST_NAME,
    ChangeEntry,
    Commitment,
    CommitmentReason,
    CommitmentSpec,
    ResourceType,
)
from moorage.api.v1alpha1.reservations import ReservationSpec
from moorage.commitments.claims import is_placed
from moorage.commitments.decisions.draft import Cutter, Draft, RejectionError
from moorage.commitments.decisions.gpu_slots import GpuCutter, check_model, check_quota
from moorage.commitments.decisions.vm_slots import VmCutter, amount_of, check_cores, group_of
from moorage.commitments.state import CommitmentsState
from moorage.errors import InputError, quoted
from moorage.placement.framework.steps import StepError
from moorage.placement.model.pausable import Steps

LARGEST_CHANGE = 2**20


class DesiredSpec(NamedTuple):
    name: str
    spec: CommitmentSpec | None
    """None holds nothing."""
    firm: bool = False
    """Reject the batch unless all of this can be promised. Otherwise hold what fits."""
    write: bool = False
    """The Commitment is yet to be given this spec, or with None to be deleted."""


@dataclass(frozen=True)
class ChangePlan:
    draft: Draft
    entries: tuple[ChangeEntry, ...]
    """Only for the commitments that change."""


def current_spec(state: CommitmentsState, name: str) -> DesiredSpec:
    """To keep what is promised already."""
    commitment = state.commitments.get(name)
    alive = commitment and not commitment.metadata.deletion_timestamp
    return DesiredSpec(name, commitment.status.accepted_spec if commitment and alive else None)


def undecided(commitment: Commitment) -> bool:
    verdict = commitment.verdict
    answered = commitment.spec == commitment.status.accepted_spec or (
        verdict and verdict.reason == CommitmentReason.REJECTED
    )
    return not answered and not commitment.metadata.deletion_timestamp


def desired_specs(state: CommitmentsState, name: str, spec: CommitmentSpec) -> list[DesiredSpec]:
    """The batch that granting a new spec takes. Raises InputError."""
    desired = DesiredSpec(name, spec, firm=spec.allow_rejection)
    if not spec.split_from or current_spec(state, name).spec:
        return [desired]
    stored, source = state.commitments.get(spec.split_from), current_spec(state, spec.split_from).spec
    if not (stored and source and source.gpus and spec.gpus and source == stored.spec):
        raise InputError(f"spec.splitFrom: {quoted(spec.split_from)} is not an accepted Commitment to GPUs")
    left = source.gpus.count - spec.gpus.count
    if msgspec.structs.replace(spec.gpus, count=source.gpus.count) != source.gpus:
        raise InputError(f"spec.gpus: all but the count must be as in {spec.split_from}")
    if left < 1:
        raise InputError(
            f"spec.gpus.count: it must be less than the {source.gpus.count} of {spec.split_from}"
        )
    rest = msgspec.structs.replace(source, gpus=msgspec.structs.replace(source.gpus, count=left))
    return [DesiredSpec(spec.split_from, rest, firm=True, write=True), desired]


def plan(
    state: CommitmentsState, batch: Sequence[DesiredSpec], released: Iterable[str] = ()
) -> Steps[ChangePlan]:
    """`released` are claims to plan without. Raises RejectionError, or StalePlanError if the ledger moves."""
    draft = Draft(state)
    for claim_id in released:
        draft.view.release(claim_id)
    spare: list[ReservationSpec] = []
    parts = []
    for desired in batch:
        with _blaming(desired):
            parts.append(_Part(draft, desired, batch))
            parts[-1].give_up(spare)
    for step in (_Part.keep, _Part.take_over):
        for part in parts:
            with _blaming(part.desired):
                step(part, spare)
        yield
    for part in parts:
        with _blaming(part.desired):
            yield from part.fill()
    entries = tuple(filter(None, (part.entry() for part in parts)))
    if (size := len(msgspec.json.encode(entries))) > LARGEST_CHANGE:
        raise RejectionError(
            f"the change takes {size >> 10} KiB to store, and the limit is 1024. Make it in parts."
        )
    draft.view.check()
    return ChangePlan(draft, entries)


@contextlib.contextmanager
def _blaming(desired: DesiredSpec) -> Iterator[None]:
    try:
        yield
    except (InputError, StepError, RejectionError) as error:
        rejection = error if isinstance(error, RejectionError) else RejectionError(str(error))
        rejection.commitment = desired.name
        if rejection is error:
            raise
        raise rejection from error


def check_names(state: CommitmentsState, name: str, spec: CommitmentSpec) -> None:
    """Raises InputError if the spec names something new that does not exist."""
    before = current_spec(state, name).spec
    if spec.gpus and not (before and before.gpus and before.gpus.model == spec.gpus.model):
        check_model(state, spec.gpus)
    if not spec.gpus and not (before and amount_of(spec) <= amount_of(before)):
        group_of(state, spec.flavor_group_name)
    teams = state.ledger.teams
    if spec.gpus and spec.owner not in teams and (team := teams.find(spec.owner)) and team in teams:
        raise InputError(f"spec.team: the namespace {spec.owner} is in the Team {team}. Name that.")


class _Part:
    """One commitment's part in a batch."""

    def __init__(self, draft: Draft, desired: DesiredSpec, batch: Sequence[DesiredSpec]) -> None:
        self.desired, self._draft = desired, draft
        state, name, spec = draft.state, desired.name, desired.spec
        self._before = state.slots_of(name)
        self._cutter: Cutter | None = None
        if spec is None or not spec.holds(state.now):
            return
        if len(name) > LONGEST_NAME:
            raise InputError(f"metadata.name: it may have at most {LONGEST_NAME} characters")
        if desired.firm:
            check_names(state, name, spec)
        if spec.gpus:
            self._cutter = GpuCutter(draft, name, spec)
        elif spec.resource_type is ResourceType.MEMORY:
            self._cutter = VmCutter(draft, name, spec, rejectable=desired.firm)
        elif desired.firm and not _within_cores(spec, current_spec(state, name).spec, state.now):
            specs = {other: current_spec(state, other).spec for other in state.commitments}
            specs |= {other.name: other.spec for other in batch} | {name: None}
            check_cores(state, name, spec, list(filter(None, specs.values())))

    def _slots(self) -> dict[str, ReservationSpec]:
        return self._draft.slots_of(self.desired.name)

    def _gap(self, cutter: Cutter) -> int:
        return cutter.wanted - sum(map(cutter.size, self._slots().values()))

    def give_up(self, spare: list[ReservationSpec]) -> None:
        """Shed empty slots first, unplaced among those first, then idle parts, and last what is in use."""
        draft, cutter = self._draft, self._cutter
        for name, slot in self._before.items():
            if not (cutter and cutter.suits(slot)):
                spare.append(slot)
                draft.put(name, None)
        if cutter is None or (excess := -self._gap(cutter)) <= 0:
            return

        def dearness(item: tuple[str, ReservationSpec]) -> tuple[bool, bool, bool]:
            placed = is_placed(item[1])
            return cutter.idle(*item) < cutter.size(item[1]), placed, not (placed and cutter.lacks(*item))

        for idle_only in (True, False):
            newest_first = reversed(self._slots().items())
            for name, slot in sorted(newest_first, key=dearness):
                size = cutter.size(slot)
                if off := min(excess, cutter.idle(name, slot) if idle_only else size):
                    kept, shed = cutter.divide(name, slot, off) if off < size else (None, slot)
                    draft.put(name, kept)
                    spare.append(shed)
                    excess -= off

    def keep(self, _: list[ReservationSpec]) -> None:
        """Give the slots the new owner and window where they are. An empty one that clashes is cut anew."""
        draft, cutter = self._draft, self._cutter
        for name, slot in self._slots().items() if cutter else ():
            if cutter is None or (dressed := cutter.dressed(slot)) == slot:
                continue
            if not is_placed(slot) or not cutter.clashes(name, dressed):
                draft.put(name, dressed)
            elif (
                self.desired.firm
                and _in_use(cutter, name, slot, draft.view.now)
                and slot.team == dressed.team != ""
            ):
                raise RejectionError(
                    f"insufficient capacity: slot {name} is in use on {slot.target_host}, "
                    "where its cards are promised to others for part of the new window"
                )
            else:
                draft.put(name, None)

    def take_over(self, spare: list[ReservationSpec]) -> None:
        draft, cutter = self._draft, self._cutter
        if cutter is None or not spare:
            return
        names, gap = draft.new_names(self.desired.name), self._gap(cutter)
        for slot in sorted(spare, key=lambda slot: -cutter.size(slot)):
            if gap > 0 and is_placed(slot) and cutter.suits(slot):
                name, over = next(names), cutter.size(slot) - gap
                part, rest = cutter.divide(name, slot, over) if over > 0 else (slot, None)
                if not cutter.clashes(name, part := cutter.dressed(part)):
                    draft.put(name, part)
                    spare.remove(slot)
                    spare += [rest] if rest else []
                    gap -= cutter.size(part)

    def fill(self) -> Steps[None]:
        cutter = self._cutter
        if cutter is None:
            return
        yield from cutter.fill(max(self._gap(cutter), 0))
        held = sum(cutter.size(slot) for slot in self._slots().values() if is_placed(slot))
        if not self.desired.firm or self._only_shrinks(cutter, held):
            return
        if self.desired.spec and self.desired.spec.booking:
            check_quota(self._draft, self.desired.spec)
        if held < cutter.wanted:
            raise (yield from cutter.rejection(held, not self._before))

    def _only_shrinks(self, cutter: Cutter, held: int) -> bool:
        """A commitment that is short already may still give capacity back."""
        before, spec = current_spec(self._draft.state, self.desired.name).spec, self.desired.spec
        slots = [slot for slot in self._before.values() if cutter.suits(slot)]
        if not (before and spec) or spec.window[0] < before.window[0] or spec.window[1] > before.window[1]:
            return False
        lacked = sum(cutter.size(slot) for slot in slots if not is_placed(slot))
        return cutter.wanted <= sum(map(cutter.size, slots)) and cutter.wanted - held <= lacked

    def entry(self) -> ChangeEntry | None:
        desired, before, slots = self.desired, self._before, self._slots()
        written = {name: slot for name, slot in slots.items() if before.get(name) != slot}
        released = tuple(name for name in before if name not in slots)
        if (
            written
            or released
            or desired.write
            or desired.spec != current_spec(self._draft.state, desired.name).spec
        ):
            stored = self._draft.state.commitments.get(desired.name)
            uid = stored.metadata.uid if stored and desired.write and desired.spec else ""
            return ChangeEntry(desired.name, desired.spec, desired.write, written, released, uid)
        return None


def _in_use(cutter: Cutter, name: str, slot: ReservationSpec, now: float) -> bool:
    return seconds(slot.start_time, now) <= now and cutter.idle(name, slot) < cutter.size(slot)


def _within_cores(spec: CommitmentSpec, before: CommitmentSpec | None, now: float) -> bool:
    if before is None or not before.holds(now) or amount_of(spec) > amount_of(before):
        return False
    place = ("resource_type", "flavor_group_name", "availability_zone")
    return all(getattr(spec, field) == getattr(before, field) for field in place)
