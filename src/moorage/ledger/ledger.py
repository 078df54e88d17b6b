"""The ledger, and transactions on it.

Each host has a row that it keeps while it exists. `generations` and `host_generations` hold, by row, a number
that changes whenever the host state or the host does. Placement keeps its arrays up to date by comparing
them, so it reads a transaction exactly as it reads the ledger, and neither is ever copied whole.
"""

import heapq
import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from moorage.containment import Listeners, Subject
from moorage.errors import MoorageError
from moorage.ledger.allowances import summed
from moorage.ledger.bookings import BookingTotals
from moorage.ledger.claims import Claim, PodInfo, PodTerm, TermKind
from moorage.ledger.devices import DeviceTotals, HeldDevices
from moorage.ledger.host_state import HostState, new_generation
from moorage.ledger.hosts import Host
from moorage.ledger.pod_index import NamespaceLabels, PodIndex
from moorage.ledger.tally import CardTotals, PodTotals
from moorage.ledger.teams import Teams
from moorage.ledger.term_index import PlacedTerms, TermIndex, TermsAbout, merged

Generations = NDArray[np.int64]


class Change(NamedTuple):
    """A claim came, went or changed; or, with neither claim, the host itself did."""

    host: str
    old: Claim | None = None
    new: Claim | None = None

    def subject(self) -> Subject:
        claim = self.new or self.old
        return Subject(claim.owner.kind, str(claim.owner)) if claim else Subject("Node", self.host)


class LedgerView(Protocol):
    """What placement needs of the ledger or of a transaction."""

    @property
    def now(self) -> float: ...
    @property
    def generations(self) -> Generations: ...
    @property
    def host_generations(self) -> Generations: ...
    @property
    def teams(self) -> Teams: ...
    @property
    def base(self) -> "Ledger": ...
    def at(self, row: int) -> HostState: ...
    def host_state(self, host: str) -> HostState | None: ...
    def claim(self, claim_id: str) -> Claim | None: ...
    def terms_about(self, kind: TermKind, pod_info: PodInfo, labels: NamespaceLabels) -> TermsAbout: ...
    def slot_group_hosts(self, slot_group: str) -> Iterable[str]: ...
    def held_by(self, team: str) -> Mapping[str, int]: ...
    def guaranteed_to(self, team: str) -> Mapping[str, int]: ...
    def fleet_wide_use(self, resource: str) -> int: ...
    def devices_of(self, resource_claim: str) -> HeldDevices | None: ...
    def is_nominated(self, resource_claim: str) -> bool: ...
    def transaction(self) -> "Transaction": ...
    def put(self, claim: Claim) -> None: ...
    def release(self, claim_id: str) -> None: ...


def _terms(claim: Claim) -> list[tuple[TermKind, PodTerm, int]]:
    pod_info = claim.pod_info
    if pod_info is None or not (pod_info.repels or pod_info.likes):
        return []
    return [(kind, term, weight) for kind in TermKind for term, weight in pod_info.weighted_terms(kind)]


def _count_devices(totals: DeviceTotals, claim: Claim, sign: int) -> None:
    for held in claim.devices:
        totals.count(claim.id, held, sign, is_running=claim.running)


class Ledger:
    """Records what is so, and refuses nothing: a claim that over-books a card still holds it."""

    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self.teams = Teams()
        self.tally = PodTotals(self.teams)
        self.cards = CardTotals()
        self.devices = DeviceTotals()
        self.bookings = BookingTotals(self.teams, self.host_state, lambda: self.now)
        self.generations: Generations = np.zeros(0, np.int64)
        self.host_generations: Generations = np.zeros(0, np.int64)
        self.listeners = Listeners[[Change]](Change.subject)
        self.rewinds = Listeners[[]]()
        """Told when the clock has gone back."""
        self.claims: dict[str, Claim] = {}
        self.pods = PodIndex()
        self.terms = {kind: PlacedTerms() for kind in TermKind}
        self._rows: list[HostState] = []
        self._spare_rows: list[int] = []
        self._host_states: dict[str, HostState] = {}
        self._by_holder: dict[str, set[str]] = {}
        self._boundaries: list[tuple[float, str]] = []
        self._scheduled: dict[tuple[float, str], int] = {}
        """How many claims on a host start or end at an instant. The heap may still have others."""
        self.slot_groups: dict[str, dict[str, str]] = {}
        """The hosts of the holds that have begun and not ended, by slot group and claim id."""
        self._slots = 0
        self.teams.listeners.append(self._on_teams)

    @property
    def has_slots(self) -> bool:
        """Begun or not."""
        return self._slots > 0

    @property
    def base(self) -> "Ledger":
        """The ledger under any transactions. Only it has the indexes."""
        return self

    def at(self, row: int) -> HostState:
        return self._rows[row]

    def host_state(self, host: str) -> HostState | None:
        return self._host_states.get(host)

    def host_states(self) -> Iterator[HostState]:
        """The states of the hosts that exist."""
        return (host_state for host_state in self._host_states.values() if host_state.known)

    def claim(self, claim_id: str) -> Claim | None:
        return self.claims.get(claim_id)

    def claims_of(self, team: str) -> Iterator[Claim]:
        holders = {team, *(f"namespace:{name}" for name in self.teams.namespaces(team))}
        return (self.claims[claim] for holder in holders for claim in self._by_holder.get(holder, ()))

    def pods_in(self, namespaces: Iterable[str]) -> Iterator[Claim]:
        """The claims of the pods, and of their nominations, in no order."""
        ids = (claim for name in namespaces for claim in self._by_holder.get(f"namespace:{name}", ()))
        return (claim for claim in map(self.claims.__getitem__, ids) if claim.pod_info)

    def terms_about(self, kind: TermKind, pod_info: PodInfo, labels: NamespaceLabels) -> TermsAbout:
        """The terms of placed pods that select a newcomer."""
        return self.terms[kind].index.about(pod_info, labels)

    def slot_group_hosts(self, slot_group: str) -> Iterable[str]:
        return dict.fromkeys(self.slot_groups.get(slot_group, {}).values())

    def held_by(self, team: str) -> Mapping[str, int]:
        """Millionths of a GPU, by model, with what the teams below it hold."""
        return self.tally.held.of(team)

    def guaranteed_to(self, team: str) -> Mapping[str, int]:
        """What no quota could take back from it: its slots, and its pods that are not preemptible."""
        return summed((self.tally.guaranteed.of(team), self.bookings.cards(team)))

    def fleet_wide_use(self, resource: str) -> int:
        """Of a device that several hosts can reach."""
        return self.devices.fleet_wide[resource]

    def devices_of(self, resource_claim: str) -> HeldDevices | None:
        return self.devices.held_by(resource_claim)

    def is_nominated(self, resource_claim: str) -> bool:
        """Whether room is being cleared for its devices."""
        return resource_claim in self.devices.nominations

    def put_host(self, host: Host) -> None:
        host_state = self._open(host.name)
        if not host_state.known or host_state.host != host:
            self._set_host(host_state, host, known=True)

    def remove_host(self, name: str) -> None:
        """Its claims stay: the pods may still be running, and the node may come back."""
        host_state = self._host_states.get(name)
        if host_state and host_state.known:
            self._set_host(host_state, Host(name), known=False)
            self._close_if_unused(host_state)

    def put(self, claim: Claim) -> None:
        """Add a claim, or replace the one with its id."""
        old = self.claims.get(claim.id)
        if old == claim:
            return
        if old:
            self._drop(old)
        host_state = self._open(claim.host)
        host_state.add(claim)
        self.tally.count(host_state.host, claim, 1)
        _count_devices(self.devices, claim, 1)
        self.bookings.note_change(host_state)
        self.generations[host_state.row] = host_state.generation
        self.claims[claim.id] = claim
        self._by_holder.setdefault(_holder(claim), set()).add(claim.id)
        if claim.pod_info:
            self.pods.add(claim.id, claim.pod_info, host_state.row)
        self._count_terms(claim, host_state.row, 1)
        if claim.slot_group:
            self._slots += 1
            self._index(claim, claim.window.covers(self.now))
        for instant in claim.instants:
            if self.now < instant < math.inf:
                self._schedule((instant, claim.host), 1)
        if old and old.host != claim.host:
            self.listeners.notify(Change(old.host, old=old))
            old = None
        self.listeners.notify(Change(claim.host, old, claim))

    def release(self, claim_id: str) -> None:
        if old := self.claims.get(claim_id):
            self._drop(old)
            self.listeners.notify(Change(old.host, old=old))

    def advance(self, now: float) -> None:
        """Move the clock forward. Claims whose windows open or close count as changed."""
        before = self.now
        self.now = max(before, now)
        while self._boundaries and self._boundaries[0][0] <= self.now:
            boundary = heapq.heappop(self._boundaries)
            host_state = self._host_states.get(boundary[1])
            if self._scheduled.pop(boundary, 0) and host_state is not None:
                self._note_time_passed(host_state, before, self.now)

    def rewind(self, now: float) -> None:
        """Move the clock back, after it has been ahead. Holds that it had ended hold again."""
        ahead = self.now
        self.now = now
        for claim in self.claims.values():
            for instant in claim.instants:
                if now < instant <= ahead:
                    self._schedule((instant, claim.host), 1)
        for host_state in list(self._host_states.values()):
            self._note_time_passed(host_state, now, ahead)
        self.rewinds.notify()

    def _note_time_passed(self, host_state: HostState, earlier: float, later: float) -> None:
        host_state.generation = new_generation()
        self.generations[host_state.row] = host_state.generation
        self.bookings.note_change(host_state)
        for claim in list(host_state.claims.values()):
            if any(earlier < instant <= later for instant in claim.instants):
                if claim.slot_group:
                    self._index(claim, claim.window.covers(self.now))
                self.listeners.notify(Change(claim.host, claim, claim))

    @property
    def next_boundary(self) -> float:
        """When `advance` may next have something to do."""
        return self._boundaries[0][0] if self._boundaries else math.inf

    def transaction(self) -> "Transaction":
        return Transaction(self)

    def notify(self) -> None:
        """Rouse the listeners after a change to something that placement reads besides the ledger."""
        self.listeners.notify(Change(""))

    def _schedule(self, boundary: tuple[float, str], sign: int) -> None:
        if boundary not in self._scheduled:
            heapq.heappush(self._boundaries, boundary)
        if claims := self._scheduled.pop(boundary, 0) + sign:
            self._scheduled[boundary] = claims
        # Most pods end long before their deadlines.
        if len(self._boundaries) > 2 * len(self._scheduled) + 64:
            self._boundaries = sorted(self._scheduled)

    def _index(self, claim: Claim, begun: bool) -> None:
        if begun:
            self.slot_groups.setdefault(claim.slot_group, {})[claim.id] = claim.host
        elif (
            self.slot_groups.get(claim.slot_group, {}).pop(claim.id, None)
            and not self.slot_groups[claim.slot_group]
        ):
            del self.slot_groups[claim.slot_group]

    def _on_teams(self) -> None:
        """Whose pods may use a slot group's holds has changed."""
        for host in {host for hosts in self.slot_groups.values() for host in hosts.values()}:
            self.listeners.notify(Change(host))

    def _open(self, name: str) -> HostState:
        host_state = self._host_states.get(name)
        if host_state is None:
            if not self._spare_rows:
                self._grow()
            row = heapq.heappop(self._spare_rows)
            host_state = self._host_states[name] = self._rows[row] = HostState(name, row)
            self.generations[row] = self.host_generations[row] = host_state.generation
        return host_state

    def _grow(self) -> None:
        rows = range(len(self._rows), len(self._rows) + max(8, len(self._rows) // 8))
        blanks = [HostState("", row) for row in rows]
        self._rows += blanks
        self._spare_rows += rows
        self.generations = np.append(self.generations, [blank.generation for blank in blanks])
        self.host_generations = np.append(self.host_generations, [blank.generation for blank in blanks])

    def _set_host(self, host_state: HostState, host: Host, *, known: bool) -> None:
        for claim in host_state.claims.values():
            self.tally.count(host_state.host, claim, -1)
            self.tally.count(host, claim, 1)
        self.cards.count(host_state.host, -1)
        self.cards.count(host, 1)
        self.bookings.note_change(host_state)
        host_state.host, host_state.known, host_state.generation = host, known, new_generation()
        self.generations[host_state.row] = self.host_generations[host_state.row] = host_state.generation
        self.listeners.notify(Change(host.name))

    def _drop(self, claim: Claim) -> None:
        host_state = self._host_states[claim.host]
        host_state.remove(claim.id)
        self.tally.count(host_state.host, claim, -1)
        _count_devices(self.devices, claim, -1)
        self.bookings.note_change(host_state)
        self.generations[host_state.row] = host_state.generation
        del self.claims[claim.id]
        for instant in claim.instants:
            if self.now < instant < math.inf:
                self._schedule((instant, claim.host), -1)
        if claim.slot_group:
            self._slots -= 1
            self._index(claim, False)
        held = self._by_holder[_holder(claim)]
        held.discard(claim.id)
        if not held:
            del self._by_holder[_holder(claim)]
        if claim.pod_info:
            self.pods.remove(claim.id, claim.pod_info)
        self._count_terms(claim, host_state.row, -1)
        self._close_if_unused(host_state)

    def _count_terms(self, claim: Claim, row: int, sign: int) -> None:
        for kind, term, weight in _terms(claim):
            self.terms[kind].count(term, weight, row, sign)

    def _close_if_unused(self, host_state: HostState) -> None:
        if not host_state.known and not host_state.claims:
            del self._host_states[host_state.host.name]
            heapq.heappush(self._spare_rows, host_state.row)


def _holder(claim: Claim) -> str:
    return claim.team or f"namespace:{claim.owner.namespace}"


class StalePlanError(MoorageError):
    """The ledger moved under a transaction in a way that breaks its plan. Nothing was changed."""


class Transaction:
    """Changes on an overlay. The ledger may keep moving meanwhile; dropping the object leaves no trace.

    A transaction on a transaction tries a step that may be taken back.
    """

    def __init__(self, ledger: LedgerView) -> None:
        self._ledger = ledger
        self._tally = PodTotals(ledger.teams)
        self._devices = DeviceTotals()
        self._device_changes_before = ledger.base.devices.changes
        self.rows: dict[int, int] = {}
        """The generation of each row that has been touched."""
        self._host_states: dict[int, HostState] = {}
        self._based_on: dict[int, tuple[int, Host]] = {}
        self._terms: dict[TermKind, TermIndex] = {}
        self._replaced: dict[str, Claim | None] = {}
        self.changes: dict[str, Claim | None] = {}
        """The claims put, and None for those released, by id."""

    @property
    def now(self) -> float:
        return self._ledger.now

    @property
    def teams(self) -> Teams:
        return self._ledger.teams

    @property
    def base(self) -> Ledger:
        return self._ledger.base

    @property
    def host_generations(self) -> Generations:
        return self._ledger.host_generations

    @property
    def generations(self) -> Generations:
        generations = self._ledger.generations.copy()
        generations[list(self.rows)] = list(self.rows.values())
        return generations

    def at(self, row: int) -> HostState:
        base = self._ledger.at(row)
        own = self._host_states.get(row)
        if own and own.host is not base.host:
            # Columns cached by host generation must describe the ledger's host. This plan will not commit.
            own.host, own.known, own.generation = base.host, base.known, new_generation()
            self.rows[row] = own.generation
        return own or base

    def host_state(self, host: str) -> HostState | None:
        base = self._ledger.host_state(host)
        return base and self.at(base.row)

    def slot_group_hosts(self, slot_group: str) -> Iterable[str]:
        own = (claim.host for claim in self.changes.values() if claim and claim.slot_group == slot_group)
        return dict.fromkeys((*self._ledger.slot_group_hosts(slot_group), *own))

    def claim(self, claim_id: str) -> Claim | None:
        return self.changes[claim_id] if claim_id in self.changes else self._ledger.claim(claim_id)

    def terms_about(self, kind: TermKind, pod_info: PodInfo, labels: NamespaceLabels) -> TermsAbout:
        """With those of pods that it has released, which then count for nothing."""
        found = self._ledger.terms_about(kind, pod_info, labels)
        own = self._terms.get(kind)
        return merged(found, own.about(pod_info, labels)) if own else found

    def held_by(self, team: str) -> Mapping[str, int]:
        return summed((self._ledger.held_by(team), self._tally.held.of(team)))

    def guaranteed_to(self, team: str) -> Mapping[str, int]:
        return summed((self._ledger.guaranteed_to(team), self._tally.guaranteed.of(team)))

    def fleet_wide_use(self, resource: str) -> int:
        return self._ledger.fleet_wide_use(resource) + self._devices.fleet_wide[resource]

    def devices_of(self, resource_claim: str) -> HeldDevices | None:
        return self._devices.held_by(resource_claim) or self._ledger.devices_of(resource_claim)

    def is_nominated(self, resource_claim: str) -> bool:
        is_released_here = self._devices.nominations[resource_claim] < 0
        return self._ledger.is_nominated(resource_claim) and not is_released_here

    def transaction(self) -> "Transaction":
        return Transaction(self)

    def put(self, claim: Claim) -> None:
        self.release(claim.id)
        (host_state := self._own(claim.host)).add(claim)
        self._counted(host_state, claim, 1)
        for kind, term, _ in _terms(claim):
            self._terms.setdefault(kind, TermIndex()).add(term)
        self.changes[claim.id] = claim

    def release(self, claim_id: str) -> None:
        self._replaced.setdefault(claim_id, self._ledger.claim(claim_id))
        if claim := self.claim(claim_id):
            host_state = self._own(claim.host)
            if claim_id in host_state.claims:
                host_state.remove(claim_id)
                self._counted(host_state, claim, -1)
            self.changes[claim_id] = None

    def check(self) -> None:
        """Raise StalePlanError if the plan no longer holds."""
        for claim_id, old in self._replaced.items():
            # Putting a claim that has ended meanwhile would bring it back for good.
            if self.changes.get(claim_id) and self._ledger.claim(claim_id) != old:
                raise StalePlanError(f"claim {claim_id} changed while the plan was being made")
        for row, (generation, host) in self._based_on.items():
            base = self._ledger.at(row)
            if base.generation != generation and not (base.host is host and self._still_fits(base)):
                raise StalePlanError(f"host {host.name} changed while the plan was being made")
        self._check_devices()

    def _check_devices(self) -> None:
        """These can be taken from a host that the plan has not touched."""
        has_fleet_changed = self.base.devices.changes != self._device_changes_before
        for claim_id, claim in self.changes.items():
            if claim is None or self._replaced[claim_id] is not None:
                continue
            for held in claim.devices:
                if (held.fleet_wide and has_fleet_changed) or self._ledger.devices_of(held.key):
                    raise StalePlanError("devices were allocated while the plan was being made")

    def commit(self) -> None:
        """Apply every change, or raise StalePlanError and apply none."""
        self.check()
        for claim_id, claim in self.changes.items():
            if claim is None:
                self._ledger.release(claim_id)
            else:
                self._ledger.put(claim)

    def _counted(self, host_state: HostState, claim: Claim, sign: int) -> None:
        self._tally.count(host_state.host, claim, sign)
        _count_devices(self._devices, claim, sign)
        self.rows[host_state.row] = host_state.generation

    def _still_fits(self, base: HostState) -> bool:
        trial = base.copy()
        for claim_id in self.changes.keys() & base.claims.keys():
            trial.remove(claim_id)
        for claim in self.changes.values():
            if claim and claim.host == base.host.name:
                # Ports, anti-affinity and counters are not amounts, so only a new plan can check them.
                pod_info = claim.pod_info
                apart = pod_info and (
                    pod_info.ports or any(_terms(c) for c in (claim, *base.claims.values()))
                )
                if apart or claim.devices or not trial.admits(claim, self.now):
                    return False
                trial.add(claim)
        return True

    def _own(self, host: str) -> HostState:
        base = self._ledger.host_state(host)
        if base is None:
            raise StalePlanError(f"host {host} is gone")
        if base.row not in self._host_states:
            self._host_states[base.row] = base.copy()
            self._based_on[base.row] = (base.generation, base.host)
        return self.at(base.row)
