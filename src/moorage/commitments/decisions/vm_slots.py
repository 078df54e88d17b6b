"""Cuts a commitment to a flavor group's memory into slots on Hypervisors."""

from collections.abc import Iterator, Sequence

import msgspec

from moorage.api import quantity
from moorage.api.meta import moment
from moorage.api.v1alpha1.commitments import CommitmentSpec, ResourceType
from moorage.api.v1alpha1.flavors import MIB, Flavor, FlavorGroup
from moorage.api.v1alpha1.reservations import (
    Allocation,
    ReservationSpec,
    SlotType,
    VmSlot,
    read_resources,
    written_resources,
)
from moorage.commitments.claims import hypervisor_host, vm_claims
from moorage.commitments.decisions.draft import Draft, RejectionError
from moorage.commitments.decisions.nova.cases import Intent, Options, Vm
from moorage.commitments.decisions.nova.ranking import group_hosts, rank_hosts
from moorage.commitments.state import CommitmentsState, Server
from moorage.errors import InputError, quoted
from moorage.ledger.amounts import CPU, MEMORY, Amounts
from moorage.placement.model.pausable import Steps
from moorage.placement.sources.pods import slot_id

MOST_SLOTS = 1500
"""A batch is stored as one object, which has room for about this many."""


def amount_of(spec: CommitmentSpec) -> int:
    """In MiB, rounded up, or in whole cores."""
    amount = quantity.amount(MEMORY, str(spec.amount or 0))
    return -(-amount // MIB) if spec.resource_type is ResourceType.MEMORY else amount


def mib_of(slot: ReservationSpec) -> int:
    return read_resources(slot.resources).get(MEMORY, 0) // MIB


def group_of(state: CommitmentsState, name: str) -> FlavorGroup:
    group = state.groups().get(name)
    if group is None or not group.spec.flavors:
        raise InputError(f"spec.flavorGroupName: there is no FlavorGroup {quoted(name)} with flavors")
    return group


def flavor_of(state: CommitmentsState, slot: VmSlot) -> Flavor | None:
    groups = [g for name, g in state.groups().items() if slot.resource_group in ("", name)]
    return next((f for group in groups for f in group.flavors if f.name == slot.resource_name), None)


def cut(flavors: Sequence[Flavor], mib: int) -> Iterator[tuple[Flavor, int]]:
    """The largest flavors that fit, and then the smallest with whatever memory is left."""
    for flavor in flavors:
        while mib >= flavor.memory_mib:
            mib -= flavor.memory_mib
            yield flavor, flavor.memory_mib
    if mib:
        yield flavors[-1], mib


def host_trouble(state: CommitmentsState, slot: ReservationSpec) -> str:
    """Why a placed slot is of no use where it is, or ""."""
    host = state.hypervisors.get(slot.target_host)
    if host is None:
        return f"hypervisor {slot.target_host} is gone"
    occupied = slot.committed_resource_reservation and slot.committed_resource_reservation.allocations
    return "" if host.in_service or occupied else f"hypervisor {slot.target_host} is out of service"


def _vm_for(slot: ReservationSpec, flavor: Flavor, domain: str) -> Vm:
    project = slot.committed_resource_reservation.project_id if slot.committed_resource_reservation else ""
    hints = {"domain_name": domain} if domain else {}
    return Vm(flavor, project, zone=slot.availability_zone, intent=Intent.COMMITTED, hints=hints)


def _is_on_wrong_host(draft: Draft, name: str, slot: ReservationSpec) -> bool:
    """Whether an empty slot has come to a domain whose VMs the pipeline keeps off its host."""
    state, part = draft.state, slot.committed_resource_reservation or VmSlot()
    before = state.slots[name].committed_resource_reservation if name in state.slots else None
    if not part.domain_name or part.allocations or (before and before.domain_name == part.domain_name):
        return False
    flavor, host_state = flavor_of(state, part), draft.view.host_state(hypervisor_host(slot.target_host))
    if flavor is None or host_state is None:
        return False
    options = Options(assume_empty_hosts=True, ignored_reservation_types=tuple(SlotType))
    pipeline, offered = state.settings.vm_pipeline(flavor.group), {slot.target_host: 0.0}

    def passes(domain: str) -> bool:
        ranked = rank_hosts(draft, _vm_for(slot, flavor, domain), pipeline, options, offered=offered)
        return bool(ranked.allowed[host_state.row])

    return not passes(part.domain_name) and passes("")


def place_slot(draft: Draft, name: str, slot: ReservationSpec) -> bool:
    """Give a slot a host, or a new one. It stays as it is if there is none."""
    state, part = draft.state, slot.committed_resource_reservation
    if part is None or (flavor := flavor_of(state, part)) is None:
        return False
    vm = _vm_for(slot, flavor, part.domain_name)
    options = Options(lock_reservations=True)
    pipeline = state.settings.vm_pipeline(flavor.group)
    ranked = rank_hosts(draft, vm, pipeline, options, amounts=read_resources(slot.resources))
    target = next((draft.view.at(row).host.bare_name for row in ranked.order(1)), "")
    draft.decisions[name] = ranked.decision(target)
    if target:
        empty = msgspec.structs.replace(part, allocations={})
        draft.put(
            name, msgspec.structs.replace(slot, target_host=target, committed_resource_reservation=empty)
        )
    return bool(target)


def check_cores(
    state: CommitmentsState, name: str, spec: CommitmentSpec, others: Sequence[CommitmentSpec]
) -> None:
    """Cores are only arithmetic: the group's total must cover every commitment to them."""
    hosts = group_hosts(state, group_of(state, spec.flavor_group_name), spec.availability_zone)
    total = sum(host_state.host.resources.get(CPU, 0) for host_state in hosts) // 1000
    taken = sum(
        amount_of(other)
        for other in others
        if other.resource_type is ResourceType.CORES
        and other.holds(state.now)
        and other.flavor_group_name == spec.flavor_group_name
        and spec.availability_zone in ("", other.availability_zone)
    )
    if amount_of(spec) > (free := max(total - taken, 0)):
        raise RejectionError(f"insufficient capacity: {free} of {amount_of(spec)} cores are uncommitted")


class VmCutter:
    def __init__(self, draft: Draft, name: str, spec: CommitmentSpec, *, rejectable: bool) -> None:
        self._draft, self._name, self._spec, self._rejectable = draft, name, spec, rejectable
        group = draft.state.groups().get(spec.flavor_group_name)
        self._flavors = group.flavors if group else []
        self._counts = (0, 0)
        self.wanted = amount_of(spec)

    def size(self, slot: ReservationSpec) -> int:
        return mib_of(slot)

    def suits(self, slot: ReservationSpec) -> bool:
        part, spec = slot.committed_resource_reservation, self._spec
        place = (spec.flavor_group_name, spec.availability_zone)
        return part is not None and (part.resource_group, slot.availability_zone) == place

    def dressed(self, slot: ReservationSpec) -> ReservationSpec:
        spec, old = self._spec, slot.committed_resource_reservation or VmSlot()
        allocations = old.allocations if old.project_id == spec.owner else {}
        return ReservationSpec(
            commitment=self._name,
            availability_zone=spec.availability_zone,
            resources=slot.resources,
            start_time=spec.start,
            end_time=spec.end,
            target_host=slot.target_host,
            committed_resource_reservation=VmSlot(
                old.resource_name,
                spec.flavor_group_name,
                spec.commitment_uuid,
                spec.owner,
                spec.domain_id,
                allocations,
                spec.domain_name,
            ),
        )

    def clashes(self, name: str, slot: ReservationSpec) -> bool:
        if _is_on_wrong_host(self._draft, name, slot):
            return True
        view = self._draft.view
        host_state, old = view.host_state(hypervisor_host(slot.target_host)), view.claim(slot_id(name))
        claim = vm_claims(name, slot, self._draft.state.listed.get(slot.target_host, ()))[0]
        # Holds on a Hypervisor have all begun, so a later end takes nothing from any of them.
        if old and old.window.end > view.now and claim.amounts.beyond(old.amounts) == Amounts():
            return False
        if host_state is None:
            return True
        used = host_state.promised(claim.window, view.now, claim.id).copy()
        used.add(claim.amounts)
        return not claim.amounts.resources.keys().isdisjoint(host_state.excess(used).resources)

    def idle(self, name: str, slot: ReservationSpec) -> int:
        part = slot.committed_resource_reservation or VmSlot()
        used = sum(read_resources(a.resources).get(MEMORY, MIB) for a in part.allocations.values())
        return max(self.size(slot) - used // MIB, 0)

    def lacks(self, name: str, slot: ReservationSpec) -> int:
        return self.size(slot) if host_trouble(self._draft.state, slot) else 0

    def divide(self, name: str, slot: ReservationSpec, off: int) -> tuple[ReservationSpec, ReservationSpec]:
        whole, cpu = self.size(slot), read_resources(slot.resources).get(CPU, 0)
        part = slot.committed_resource_reservation or VmSlot()

        def piece(mib: int, millicores: int, allocations: dict[str, Allocation]) -> ReservationSpec:
            flavor = next(cut(self._flavors, mib))[0].name if self._flavors else part.resource_name
            return msgspec.structs.replace(
                slot,
                resources=written_resources({CPU: millicores, MEMORY: mib * MIB}),
                committed_resource_reservation=msgspec.structs.replace(
                    part, resource_name=flavor, allocations=allocations
                ),
            )

        shed = cpu * off // whole
        return piece(whole - off, cpu - shed, part.allocations), piece(off, shed, {})

    def _slot(self, flavor: Flavor, mib: int) -> ReservationSpec:
        resources = written_resources(flavor.amounts | {MEMORY: mib * MIB})
        return self.dressed(
            ReservationSpec(resources=resources, committed_resource_reservation=VmSlot(flavor.name))
        )

    def fill(self, gap: int) -> Steps[None]:
        draft, state, names = self._draft, self._draft.state, self._draft.new_names(self._name)
        if gap and self._flavors:
            if state.settings.enable_payg_pre_allocation:
                gap = self._wrap_running(gap, names)
            most = min(
                (self._rejectable and state.settings.max_slots_per_commitment) or MOST_SLOTS, MOST_SLOTS
            )
            for count, (flavor, mib) in enumerate(cut(self._flavors, gap), len(draft.slots_of(self._name))):
                if count >= most:
                    raise InputError(f"spec.amount: it takes more than the limit of {most} slots")
                draft.put(next(names), self._slot(flavor, mib))
        slots, hopeless = draft.slots_of(self._name), []
        for name, slot in slots.items():
            if (not slot.target_host or host_trouble(state, slot)) and slot.resources not in hopeless:
                if not place_slot(draft, name, slot):
                    hopeless.append(slot.resources)
                yield
        self._counts = (
            sum(bool(slot.target_host) for slot in draft.slots_of(self._name).values()),
            len(slots),
        )

    def _wrap_running(self, gap: int, names: Iterator[str]) -> int:
        """Put slots around the project's VMs that are in none. Returns the gap that is left."""
        draft, state, spec = self._draft, self._draft.state, self._spec
        slots = (slot for slot in (state.slots | draft.changed).values() if slot)
        charged = {vm for s in slots if (part := s.committed_resource_reservation) for vm in part.allocations}

        def unwrapped(vm: Server) -> bool:
            ours = (vm.project, vm.flavor.group) == (spec.owner, spec.flavor_group_name)
            here = spec.availability_zone in ("", vm.zone) and vm.id in state.listed.get(vm.host, ())
            return ours and here and vm.id not in charged

        vms = sorted(filter(unwrapped, state.servers().values()), key=lambda v: (-v.flavor.memory_mib, v.id))
        while gap and vms:
            vms.remove(vm := next((vm for vm in vms if vm.flavor.memory_mib <= gap), vms[-1]))
            slot = self._slot(vm.flavor, min(vm.flavor.memory_mib, gap))
            assert slot.committed_resource_reservation is not None
            allocation = Allocation(moment(state.now), written_resources(vm.flavor.amounts))
            slot.committed_resource_reservation.allocations = {vm.id: allocation}
            slot.target_host = vm.host
            draft.put(next(names), slot)
            gap -= self.size(slot)
        return gap

    def rejection(self, held: int, fresh: bool) -> Steps[RejectionError]:
        yield
        placed, slots = self._counts
        return RejectionError(f"insufficient capacity: {placed}/{slots} reservation slots could be placed")
