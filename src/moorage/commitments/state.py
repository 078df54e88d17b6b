"""All that this component's decisions read besides the ledger, and the one place where slots enter the
ledger.
"""

import math
from collections import defaultdict
from datetime import datetime
from typing import NamedTuple

from moorage.api.operators.hypervisors import Hypervisor
from moorage.api.v1alpha1.commitments import Commitment
from moorage.api.v1alpha1.flavors import Flavor, FlavorGroup, ProjectQuota
from moorage.api.v1alpha1.reservations import ReservationSpec
from moorage.commitments import claims
from moorage.commitments.settings import CommitmentSettings
from moorage.containment import Listeners
from moorage.ledger.ledger import Ledger, LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.reservations.from_quota import give_way
from moorage.placement.reservations.offers import SlotTerms
from moorage.placement.reservations.settling import settle
from moorage.placement.sources.pods import slot_id
from moorage.placement.teams.borrowers import GangMinimum


class Server(NamedTuple):
    """A VM that exists."""

    id: str
    project: str
    flavor: Flavor
    host: str
    zone: str
    created: datetime
    name: str = ""
    status: str = "ACTIVE"
    os_type: str = "unknown"


class CommitmentsState:
    def __init__(
        self,
        ledger: Ledger,
        engine: Engine,
        settings: CommitmentSettings,
        gang_minimum: GangMinimum = lambda _: math.inf,
    ) -> None:
        self.ledger, self.engine, self.settings = ledger, engine, settings
        self.commitments: dict[str, Commitment] = {}
        self.flavor_groups: dict[str, FlavorGroup] = {}
        self.quotas: dict[str, ProjectQuota] = {}
        self.hypervisors: dict[str, Hypervisor] = {}
        self.listed: dict[str, frozenset[str]] = {}
        """The VMs that each Hypervisor reports."""
        self.inventory: dict[str, Server] = {}
        """Nova's own list of VMs, if it is configured."""
        self.slots: dict[str, ReservationSpec] = {}
        """As decided, which may be ahead of what is stored."""
        self.listeners = Listeners[[str]]()
        """Told the name of each slot that changes."""
        self._by_commitment: dict[str, set[str]] = defaultdict(set)
        self._by_hypervisor: dict[str, set[str]] = defaultdict(set)
        self._hosts_of: dict[str, set[str]] = defaultdict(set)
        self.gang_minimum = gang_minimum
        ledger.teams.listeners.append(self._on_teams)

    @property
    def now(self) -> float:
        return self.ledger.now

    def slots_of(self, commitment: str) -> dict[str, ReservationSpec]:
        """Oldest first. A slot belongs to the commitment that its spec names, whatever it is called."""
        names = sorted(self._by_commitment.get(commitment, ()), key=lambda name: (len(name), name))
        return {name: self.slots[name] for name in names}

    def slots_on(self, hypervisor: str) -> dict[str, ReservationSpec]:
        return {name: self.slots[name] for name in sorted(self._by_hypervisor.get(hypervisor, ()))}

    def hosts_listing(self, vm: str) -> list[str]:
        return sorted(self._hosts_of.get(vm, ()))

    def groups(self) -> dict[str, FlavorGroup]:
        """By group name. Of two objects that claim one, the first by name has it."""
        return {group.name: group for _, group in sorted(self.flavor_groups.items(), reverse=True)}

    def servers(self) -> dict[str, Server]:
        """Nova's list, and every VM that was placed here and has arrived."""
        found = {}
        for spec in self.slots.values():
            if (flight := spec.in_flight_reservation) and flight.arrived_at:
                vm, host = flight.instance_uuid, self.hypervisors.get(flight.host)
                seen = next((i for i in host.status.instances if i.id == vm), None) if host else None
                found[vm] = Server(
                    vm,
                    flight.project_id,
                    flight.flavor,
                    flight.host,
                    host.zone if host else spec.availability_zone,
                    flight.arrived_at,
                    seen.name if seen else "",
                    "UNKNOWN" if seen is None else "ACTIVE" if seen.active else "SHUTOFF",
                )
        return found | self.inventory

    def terms(self, spec: ReservationSpec) -> SlotTerms:
        return claims.terms_of(spec, self.ledger.teams, self.settings)

    def put_slot(self, name: str, spec: ReservationSpec | None) -> None:
        old = self.slots.get(name)
        if old == spec:
            return
        if old:
            del self.slots[name]
            _leave(self._by_commitment, old.commitment, name)
            _leave(self._by_hypervisor, old.target_host, name)
        if spec:
            self.slots[name] = spec
            self._by_commitment[spec.commitment].add(name)
            if spec.on_hypervisor and spec.target_host:
                self._by_hypervisor[spec.target_host].add(name)
        self.charge(self.ledger, name, spec)
        self.listeners.notify(name)

    def charge(self, view: LedgerView, name: str, spec: ReservationSpec | None) -> None:
        """Make a book hold what a slot does, and nothing else under its name."""
        old, new = view.claim(slot_id(name)), []
        if spec and claims.is_placed(spec) and spec.on_hypervisor:
            new = claims.vm_claims(name, spec, self.listed.get(spec.target_host, ()))
        elif spec and claims.is_placed(spec):
            new = [claims.node_claim(name, spec, self.terms(spec))]
        for claim in new:
            view.put(claim)
        for claim_id in {slot_id(name), claims.expected_id(name)} - {claim.id for claim in new}:
            view.release(claim_id)
        for host in {claim.host for claim in (old, *new) if claim and claim.slot_group}:
            settle(view, host)
            give_way(view, host, self.gang_minimum)

    def put_hypervisor(self, name: str, hypervisor: Hypervisor | None) -> None:
        self.hypervisors.pop(name, None)
        for vm in self.listed.pop(name, ()):
            _leave(self._hosts_of, vm, name)
        if hypervisor:
            self.hypervisors[name] = hypervisor
            self.listed[name] = frozenset(instance.id for instance in hypervisor.status.instances)
            for vm in self.listed[name]:
                self._hosts_of[vm].add(name)
            host, used = claims.hypervisor_state(hypervisor)
            self.ledger.put_host(host)
            self.ledger.put(used)
        else:
            self.ledger.release(claims.hypervisor_host(name))
            self.ledger.remove_host(claims.hypervisor_host(name))
        for slot, spec in self.slots_on(name).items():
            self.charge(self.ledger, slot, spec)

    def _on_teams(self) -> None:
        hosts = set()
        for name, spec in self.slots.items():
            if not spec.on_hypervisor and (claim := self.ledger.claim(slot_id(name))):
                hosts.add(claim.host)
                if claim.team != claims.team_of(self.ledger.teams, spec.team):
                    self.charge(self.ledger, name, spec)
        for host in hosts:
            settle(self.ledger, host)


def _leave(index: dict[str, set[str]], key: str, member: str) -> None:
    if key in index:
        index[key].discard(member)
        if not index[key]:
            del index[key]
