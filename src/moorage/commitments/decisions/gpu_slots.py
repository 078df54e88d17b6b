"""Cuts a commitment to GPUs into slots on Nodes."""

import itertools
import math
from collections.abc import Callable, Iterator

import msgspec

from moorage.api.meta import moment
from moorage.api.models import is_model
from moorage.api.v1alpha1.commitments import Alternatives, CommitmentSpec
from moorage.api.v1alpha1.reservations import Gpus, ReservationSpec
from moorage.commitments.claims import holding, is_placed, node_claim
from moorage.commitments.decisions.draft import Draft, RejectionError
from moorage.commitments.state import CommitmentsState
from moorage.errors import InputError, quoted
from moorage.ledger.claims import Claim, Window
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import StalePlanError
from moorage.placement.model.pausable import Steps
from moorage.placement.reservations import from_quota, moves
from moorage.placement.reservations.holds import Holds, earliest_start, place_holds
from moorage.placement.reservations.offers import SlotTerms, overbooks, units_of
from moorage.placement.sources.pods import slot_id, slot_name


def template(name: str, spec: CommitmentSpec) -> ReservationSpec:
    """One unplaced slot for the whole of a commitment."""
    return ReservationSpec(
        commitment=name,
        team=spec.owner,
        availability_zone=spec.availability_zone,
        gpus=spec.gpus,
        start_time=spec.start,
        end_time=spec.end,
        lend=spec.lend,
        adopt=spec.adopt,
        node_selector=spec.node_selector,
        tolerations=spec.tolerations,
        topology=spec.topology,
    )


def check_model(state: CommitmentsState, gpus: Gpus) -> None:
    """Raises InputError unless some card in the fleet is of the model."""
    host_states = state.ledger.host_states
    if gpus.model and not any(is_model(c.model, gpus.model) for a in host_states() for c in a.host.cards):
        models = sorted({card.model for host_state in host_states() for card in host_state.host.cards})
        known = f"The fleet has: {', '.join(models[:20])}." if models else "The fleet has no cards."
        raise InputError(f"spec.gpus.model: no card is a {quoted(gpus.model)}. {known}")


def check_quota(draft: Draft, spec: CommitmentSpec) -> None:
    """Raises RejectionError unless all of the team's slots fit its quota throughout the window."""
    ledger = draft.state.ledger
    planned = (draft.view.claim(slot_id(name)) for name in draft.changed)
    slots = from_quota.slots_of(draft.view, spec.team, filter(None, planned))
    if not from_quota.is_within_quota(ledger, spec.team, slots, Window(*spec.window)):
        raise RejectionError(
            f"with this, team {spec.team} would have booked more than its quota of "
            f"{ledger.teams.tree.quota(spec.team)} for part of that time"
        )


def _sized(gpus: Gpus | None, count: int) -> Gpus | None:
    return gpus and msgspec.structs.replace(gpus, count=count)


def _unplaced(slot: ReservationSpec, count: int) -> ReservationSpec:
    return msgspec.structs.replace(
        slot, gpus=_sized(slot.gpus, count), target_host="", cards=(), resources={}
    )


def record(draft: Draft, model: ReservationSpec, placed: Holds) -> Steps[None]:
    """Write the holds that placement has put in the draft's book as slots like `model`."""
    for claim in placed.claims:
        name = slot_name(claim.id)
        draft.put(name, holding(model, claim.host, claim.amounts))
        draft.decisions[name] = msgspec.structs.replace(placed.decision, target_host=claim.host)
        yield


def repair(draft: Draft, name: str, slot: ReservationSpec, names: Iterator[str]) -> Steps[None]:
    """Move what is at fault in a placed slot, as far as there is room."""
    view, engine = draft.view, draft.state.engine
    claim, host_state = view.claim(slot_id(name)), view.host_state(slot.target_host)
    if claim and host_state and (found := moves.fault(host_state, claim, view.now)):
        placed = yield from moves.move(engine, view, claim, found, lambda: slot_id(next(names)))
        if placed:
            rest = view.claim(claim.id)
            draft.put(name, holding(slot, rest.host, rest.amounts) if rest else None)
            placed.decision.cause = found.why
            yield from record(draft, slot, placed)


class GpuCutter:
    def __init__(self, draft: Draft, name: str, spec: CommitmentSpec) -> None:
        assert spec.gpus is not None
        self._draft, self._name, self._gpus = draft, name, spec.gpus
        self._template = template(name, spec)
        self._terms: SlotTerms = draft.state.terms(self._template)
        self.wanted = spec.gpus.count

    def size(self, slot: ReservationSpec) -> int:
        return slot.gpus.count if slot.gpus else 0

    def suits(self, slot: ReservationSpec) -> bool:
        def sort(spec: ReservationSpec) -> object:
            level = spec.topology.required if spec.topology else ""
            return _sized(spec.gpus, 1), spec.node_selector, spec.availability_zone, spec.tolerations, level

        return sort(slot) == sort(self._template)

    def dressed(self, slot: ReservationSpec) -> ReservationSpec:
        return msgspec.structs.replace(
            self._template,
            gpus=slot.gpus,
            target_host=slot.target_host,
            cards=slot.cards,
            resources=slot.resources,
        )

    def clashes(self, name: str, slot: ReservationSpec) -> bool:
        view = self._draft.view
        host_state = view.host_state(slot.target_host)
        return host_state is None or overbooks(view, host_state, node_claim(name, slot, self._terms))

    def _held(self, name: str, slot: ReservationSpec) -> tuple[HostState, Claim] | None:
        host_state = self._draft.view.host_state(slot.target_host) if is_placed(slot) else None
        return (host_state, node_claim(name, slot, self._draft.state.terms(slot))) if host_state else None

    def idle(self, name: str, slot: ReservationSpec) -> int:
        held = self._held(name, slot)
        busy = moves.busy_cards(*held)[1] if held else 0
        return 0 if busy and self._terms.per_node else self.size(slot) - busy

    def _fault(self, name: str, slot: ReservationSpec) -> moves.SlotFault | None:
        held = self._held(name, slot)
        return held and moves.fault(*held, self._draft.view.now)

    def lacks(self, name: str, slot: ReservationSpec) -> int:
        return found.units if (found := self._fault(name, slot)) else 0

    def divide(self, name: str, slot: ReservationSpec, off: int) -> tuple[ReservationSpec, ReservationSpec]:
        held = self._held(name, slot)
        if held is None:
            return _unplaced(slot, self.size(slot) - off), _unplaced(slot, off)
        found = self._fault(name, slot) if held[1].id in held[0].claims else None
        kept, shed = moves.divide(*held, off, found.cards if found else ())
        return holding(slot, slot.target_host, kept), holding(slot, slot.target_host, shed)

    def fill(self, gap: int) -> Steps[None]:
        draft, slots = self._draft, self._draft.slots_of(self._name)
        names = draft.new_names(self._name)
        waiting = [name for name, slot in slots.items() if not is_placed(slot)]
        for name, slot in slots.items():
            if name not in waiting:
                yield from repair(draft, name, slot, names)
                yield
        if not (gap := gap + sum(self.size(slots[name]) for name in waiting)):
            return
        taken: list[str] = []
        supply = itertools.chain(waiting, names)

        def new_id() -> str:
            taken.append(next(supply))
            return slot_id(taken[-1])

        near = {slot.target_host for slot in draft.state.slots_of(self._name).values()}
        placed = yield from place_holds(draft.state.engine, draft.view, self._terms, gap, new_id, near=near)
        yield from record(draft, self._template, placed)
        gap -= sum(map(units_of, placed.claims))
        if gap and draft.state.ledger.teams.tree.quota(self._terms.team).total:
            gap -= yield from self._fill_from_quota(gap, new_id, near)
        left = dict.fromkeys(name for name in (*waiting, *taken) if not draft.view.claim(slot_id(name)))
        for name in left:
            draft.put(name, None)
        if gap:
            name = next(iter(left), None) or next(supply)
            draft.put(name, _unplaced(self._template, gap))
            draft.decisions[name] = placed.decision

    def _fill_from_quota(self, gap: int, new_id: Callable[[], str], near: set[str]) -> Steps[int]:
        """Take cards that other teams have borrowed, as far as the quota goes. Returns the units held."""
        draft, terms = self._draft, self._terms
        ledger = draft.state.ledger
        trial = draft.view.transaction()
        pods = filter(None, map(trial.claim, list(ledger.claims)))
        for pod in from_quota.borrowers_among(ledger, terms.team, pods, draft.state.gang_minimum):
            trial.put(from_quota.evictable(pod))
        placed = yield from place_holds(draft.state.engine, trial, terms, gap, new_id, near=near)
        planned = (draft.view.claim(slot_id(name)) for name in draft.changed)
        slots = from_quota.slots_of(draft.view, terms.team, filter(None, planned))
        within: list[Claim] = []
        for claim in placed.claims:
            if from_quota.is_within_quota(ledger, terms.team, [*slots, *within, claim], terms.window):
                within.append(claim)
        yield from record(draft, self._template, Holds(within, placed.decision))
        for claim in within:
            host_state = draft.view.host_state(claim.host)
            if host_state is None or moves.fault(host_state, claim, ledger.now):
                raise StalePlanError(f"host {claim.host} changed while the plan was being made")
        return sum(map(units_of, within))

    def rejection(self, held: int, fresh: bool) -> Steps[RejectionError]:
        state, terms, what = self._draft.state, self._terms, f"{self._gpus.model or 'GPU'}"
        message = f"insufficient capacity: {held} of {self.wanted} {what} can be promised for that window"
        if level := terms.topology.required:
            is_known = state.engine.listers.columns.domains(state.ledger, level).codes.any()
            message += f" in one {level}" + ("" if is_known else " (no node has that label)")
        start = (yield from earliest_start(state.engine, state.ledger, terms, self.wanted)) if fresh else None
        if start is not None:
            message += f"; all {self.wanted} fit from {moment(start):%Y-%m-%dT%H:%M:%SZ}"
            if (length := terms.window.end - max(terms.window.start, state.now)) < math.inf:
                message += f" to {moment(start + length):%Y-%m-%dT%H:%M:%SZ}"
        elif fresh:
            message += ", and no later window has room for all"
        return RejectionError(message, Alternatives(None if start is None else moment(start), held))
