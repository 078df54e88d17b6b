"""What the steps of a Nova pipeline are asked to judge."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property

import msgspec

from moorage.api.operators.hypervisors import Hypervisor
from moorage.api.v1alpha1.flavors import Flavor
from moorage.api.v1alpha1.reservations import ReservationSpec, SlotType
from moorage.commitments.claims import expected_id
from moorage.commitments.state import CommitmentsState
from moorage.ledger.amounts import CPU, MEMORY, Amounts
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.sources.pods import slot_id


class Intent(StrEnum):
    CREATE = "create"
    REBUILD = "rebuild"
    RESIZE = "resize"
    LIVE_MIGRATE = "live_migrate"
    EVACUATE = "evacuate"
    FAILOVER = "reserve_for_failover"
    REUSE_FAILOVER = "reuse_failover_reservation"
    COMMITTED = "reserve_for_committed_resource"
    PROBE = "capacity_probe"


OF_NO_PROJECT = frozenset({Intent.FAILOVER, Intent.REUSE_FAILOVER, Intent.PROBE})
INTERNAL = OF_NO_PROJECT | {Intent.COMMITTED}


@dataclass(frozen=True)
class ServerGroup:
    policy: str = ""
    hosts: frozenset[str] = frozenset()
    members: frozenset[str] = frozenset()
    most_per_host: int = 1


@dataclass(frozen=True)
class Vm:
    flavor: Flavor
    project: str = ""
    id: str = ""
    zone: str = ""
    is_of_batch: bool = False
    """Whether it was booted with others. Nova still asks for each by itself, on every later move too."""
    intent: Intent = Intent.CREATE
    hints: dict[str, str] = field(default_factory=dict)
    image: dict[str, str] = field(default_factory=dict)
    group: ServerGroup = ServerGroup()
    ignore_hosts: frozenset[str] = frozenset()
    force_hosts: frozenset[str] = frozenset()
    destination: str = ""
    aggregates: tuple[str, ...] = ()


class Options(msgspec.Struct, frozen=True):
    read_only: bool = False
    assume_empty_hosts: bool = False
    lock_reservations: bool = False
    ignored_reservation_types: tuple[SlotType, ...] | None = None
    max_candidates: int = 0
    skip_history: bool = False
    skip_inflight: bool = False
    skip_committed_resource_tracking: bool = False


def flight_name(vm: str) -> str:
    """The Reservation that holds room for a VM, and records it."""
    return f"vm-{vm}"


@dataclass(frozen=True)
class Case:
    """The `subject` of a `CycleState` in the nova domain."""

    state: CommitmentsState
    vm: Vm
    options: Options
    amounts: dict[str, int]
    """All the room that is asked for, in the ledger's units."""
    drafted: Mapping[str, ReservationSpec | None] = field(default_factory=dict)
    """The slots that the plan in hand has changed."""

    @classmethod
    def of(cls, cycle_state: CycleState) -> "Case":
        assert isinstance(cycle_state.subject, Case)
        return cycle_state.subject

    @cached_property
    def own_hold(self) -> str:
        """The hold from an earlier answer about this VM, which a new answer replaces."""
        return slot_id(flight_name(self.vm.id))

    def hypervisor(self, host_state: HostState) -> Hypervisor:
        return self.state.hypervisors[host_state.host.bare_name]

    def slots(self, host_state: HostState) -> list[tuple[Claim, ReservationSpec]]:
        """The slots that hold room on a host now."""
        holds = (claim for claim in host_state.claims.values() if not claim.running)
        return [
            (claim, spec)
            for claim in holds
            if claim.id == slot_id(claim.owner.name)
            and claim.window.covers(self.state.now)
            and (spec := self.drafted.get(claim.owner.name) or self.state.slots.get(claim.owner.name))
        ]

    def owns(self, spec: ReservationSpec) -> bool:
        part = spec.committed_resource_reservation
        return part is not None and (part.project_id, part.resource_group) == (
            self.vm.project,
            self.vm.flavor.group,
        )

    def covered_by(self, spec: ReservationSpec) -> bool:
        return spec.failover_reservation is not None and self.vm.id in spec.failover_reservation.allocations

    def room_in(self, host_state: HostState, slot: Claim) -> Amounts:
        """What a slot has left after the VMs that are in it or on their way to it."""
        inside = (c for c in host_state.claims.values() if c.parent == slot.id and c.id != self.own_hold)
        return slot.amounts.beyond(Amounts.sum(c.amounts for c in inside if c.window.covers(self.state.now)))

    def best_slot(self, host_state: HostState) -> str:
        """The project's slot that covers most of the VM; then the one left with least room; then by name."""
        rooms = {
            c.owner.name: self.room_in(host_state, c).resources
            for c, s in self.slots(host_state)
            if self.owns(s)
        }
        wanted = self.amounts.get(MEMORY, 0)
        ranks = [(-min(r[MEMORY], wanted), r[MEMORY], name) for name, r in rooms.items() if MEMORY in r]
        return min(ranks)[2] if ranks else ""

    def has_room(self, host_state: HostState, *, locked: bool, empty: bool, ignored: frozenset[str]) -> bool:
        gone, intent = {self.own_hold}, self.vm.intent
        for claim, spec in self.slots(host_state):
            if spec.type in ignored:
                gone |= {claim.id, expected_id(claim.owner.name)}
            elif intent in (Intent.EVACUATE, Intent.REUSE_FAILOVER) and self.covered_by(spec):
                gone.add(claim.id)
            elif not locked and intent not in INTERNAL and self.owns(spec):
                # Its children stay, so the room that is promised to other VMs is not unlocked.
                gone.add(claim.id)
        used = host_state.charged(
            claim
            for claim in host_state.claims.values()
            if (not empty if claim.running else claim.id not in gone and claim.window.covers(self.state.now))
        ).resources
        offered = host_state.host.resources
        return all(0 < offered.get(r, 0) >= used.get(r, 0) + self.amounts.get(r, 0) for r in (CPU, MEMORY))
