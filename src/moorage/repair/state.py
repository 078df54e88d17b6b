"""What repair knows of the cluster, and the claims that it keeps in the ledger.

A budget must hold even if a write's reply is lost. So a turn counts from the moment that it is decided on.
"""

import math
from collections.abc import Iterable
from typing import TypeVar

from moorage import clock
from moorage.api.k8s.nodes import Node
from moorage.api.meta import SYSTEM_NAMESPACE, moment
from moorage.api.v1alpha1.faults import FAULTS, Action, Fault, FaultPhase, FaultSpec, repair_note_of
from moorage.containment import Listeners
from moorage.disruption.closing import DRAIN, block_claim, card_count, commitments_on, describe_shortage
from moorage.disruption.settings import MaintenanceSettings
from moorage.disruption.turns import ceiling_of, set_turn, turns
from moorage.disruption.windows import opens_at
from moorage.ledger.claims import ALWAYS, Claim, HostBlock, Owner, Window
from moorage.ledger.hosts import Host
from moorage.placement.model.pausable import finish
from moorage.placement.reservations.moves import left_short
from moorage.placement.sources.nodes import node_host
from moorage.repair.decisions.breaker import why_it_trips
from moorage.repair.decisions.jobs import FAULT_LABEL, REPAIR_JOBS, RepairJob
from moorage.repair.decisions.node_marks import closes_all_cards, holds_turn, is_under_repair
from moorage.repair.decisions.phases import Wait
from moorage.repair.decisions.remedies import Remedy, next_remedy, repairs_since
from moorage.repair.decisions.signals import (
    BURN_IN,
    NodeSignals,
    burn_in,
    lost_registration,
    offered_gpus,
    read_signals,
)
from moorage.repair.settings import RepairMode, RepairSettings
from moorage.runtime.runtime import Runtime

T = TypeVar("T")

NO_NODE = ""
"""The breaker's Faults are kept under this name."""

_RECHECK_SECONDS = 10


def _all_but_heartbeat(node: Node) -> tuple[object, ...]:
    meta = node.metadata
    return meta.uid, meta.labels, meta.annotations, node.spec, node.status


class RepairState:
    def __init__(self, runtime: Runtime, settings: RepairSettings) -> None:
        self.runtime = runtime
        self.settings = settings
        self.maintenance = runtime.settings.section("maintenance", MaintenanceSettings)
        self.listeners = Listeners[[str]]()
        """Called with a node that needs another look."""
        self.jobs: dict[str, dict[str, RepairJob]] = {}
        self.open_nodes: set[str] = set()
        """Those with an open fault."""
        self._faults: dict[str, dict[str, Fault]] = {}
        self._repaired: dict[str, dict[str, Fault]] = {}
        """By card: the faults that have tried to cure it."""
        self._grants: dict[str, Fault] = {}
        """By node: the fault, as it was, that has been given the turn and is not yet seen to have it."""
        self._lost: dict[str, FaultSpec] = {}
        """By node: a lost registration, until its Fault is seen."""
        self._gpu_nodes: set[str] = set()
        self._trip: str | None = None
        """Why the breaker would trip. None after a change."""

        # A command may be newer than the install that it asks.
        self.faults = runtime.informer(FAULTS, optional=True)
        self.faults.subscribe(self._on_fault)
        own = {"namespace": SYSTEM_NAMESPACE, "params": {"labelSelector": FAULT_LABEL}}
        runtime.informer(REPAIR_JOBS, **own).subscribe(self._on_job)
        runtime.nodes.subscribe(self._on_node)

    @property
    def nodes_with_faults(self) -> Iterable[str]:
        return self._faults.keys() - {NO_NODE}

    def faults_on(self, node: str) -> list[Fault]:
        """The gravest first, and then the oldest."""
        faults = self._faults.get(node, {}).values()
        return sorted(faults, key=lambda fault: (-fault.spec.signal.action.rank, fault.created_at, fault.key))

    def pod_claims(self, node: str) -> list[Claim]:
        host_state = self.runtime.ledger.host_state(node)
        claims = host_state.claims.values() if host_state else ()
        return [claim for claim in claims if claim.running and claim.pod_info]

    def registered_host(self, node: Node) -> Host:
        """The ledger's host has the closures of faults in it."""
        host_state = self.runtime.ledger.host_state(node.key)
        note = repair_note_of(node)
        if host_state and not (note.closed or note.card_fault):
            return host_state.host
        return node_host(node, self.runtime.devices.feed.pools_on(node.key))

    def signals_of(self, node: Node, host: Host) -> NodeSignals:
        signals = read_signals(node, host, self.pod_claims(node.key), self.faults_on(node.key), self.settings)
        for spec in self._unstored(node):
            signals.present.setdefault(spec.signal.id, spec)
        return signals

    def remedy_for(self, fault: Fault, signals: NodeSignals) -> Remedy:
        since = clock.now() - self.settings.repeat_seconds
        card = fault.spec.signal.card
        of_card = [a for a in repairs_since(self._repaired.get(card, {}).values(), since) if card in a.cards]
        of_node = repairs_since(self.faults_on(fault.spec.node), since)
        # Any other device plugin holds its cards open.
        return next_remedy(fault, of_card, of_node, can_reset=signals.report is not None)

    # The breaker.

    @property
    def breaker_reset_at(self) -> float:
        return max(
            (fault.phase_began_at for fault in self.faults_on(NO_NODE) if not fault.is_open), default=0
        )

    def breaker(self) -> str:
        """Why it has tripped, whether or not that is stored yet."""
        for fault in self.faults_on(NO_NODE):
            if fault.is_open:
                return fault.spec.signal.message or fault.key
        if self._trip is None and self.settings.mode is not RepairMode.REPORT:
            recent = clock.now() - self.settings.breaker.seconds
            faults = (
                fault for fault in self.faults.items.values() if fault.is_open or fault.created_at > recent
            )
            self._trip = why_it_trips(
                faults, len(self._gpu_nodes), self.breaker_reset_at, self.settings.breaker
            )
        return self._trip or ""

    # Turns.

    def turn_wait(self, fault: Fault, remedy: Action) -> Wait | None:
        """Why the fault cannot have its node's turn now."""
        node = fault.spec.node
        ledger = self.runtime.ledger
        if fault.spec.signal.cause == BURN_IN:
            # The node is not in service yet, so it costs no budget.
            return None
        granted = self._grants.get(node)
        rivals = [other for other in self.faults_on(node) if holds_turn(other)] + (
            [granted] if granted else []
        )
        if rival := next((other for other in rivals if other.key != fault.key), None):
            return Wait(f"the fault {rival.key}")
        others = [turn for turn in turns(ledger) if (turn.host, turn.owner.kind) != (node, FAULTS.name)]
        if holder := next((turn.owner for turn in others if turn.host == node), None):
            return Wait(
                "`moorage undrain`"
                if holder.kind == DRAIN
                else f"the rollout {holder.name} to leave the node"
            )
        ceiling = ceiling_of(self.settings.budget, max(len(self._gpu_nodes), 1))
        if sum(turn.owner.kind == FAULTS.name for turn in others) >= ceiling:
            return Wait(f"room in repair.interruptionBudget, which is {ceiling}")
        out = {node, *(turn.host for turn in others)}
        if self.maintenance.cap.is_exceeded_by([card_count(ledger, name) for name in out]):
            return Wait("room under the fleet's cap on nodes in maintenance")
        return self._reboot_wait(node) if remedy is Action.REBOOT else None

    def _reboot_wait(self, node: str) -> Wait | None:
        now = clock.now()
        opens = opens_at(self.settings.maintenance_windows, now)
        if opens > now:
            return Wait(f"its maintenance window, at {moment(opens):%Y-%m-%d %H:%M} UTC", opens)
        ledger = self.runtime.ledger
        window = Window(end=now + self.settings.turn_seconds)
        if not commitments_on(ledger, node, window):
            return None
        short = finish(left_short(self.runtime.engine, ledger, [node], window))
        # Any pod's end could make room for a slot.
        return Wait(f"room: {describe_shortage(short)}", now + _RECHECK_SECONDS) if short else None

    def grant(self, fault: Fault) -> None:
        """It lasts until the stored fault has changed, one way or another."""
        self._grants[fault.spec.node] = fault
        self.claim(fault.spec.node)

    def slots_on(self, node: str) -> list[str]:
        block = self.runtime.ledger.claim(_claim_id(node))
        return commitments_on(self.runtime.ledger, node, block.window) if block else []

    def claim(self, name: str) -> None:
        """Bring the node's turn and its block in the ledger up to date."""
        ledger = self.runtime.ledger
        faults = self.faults_on(name)
        holders = [fault.key for fault in faults if holds_turn(fault)]
        if name in self._grants:
            holders.append(self._grants[name].key)
        set_turn(ledger, FAULTS.name, name, min(holders, default=""))

        node = self.runtime.nodes.get(name)
        on_cards = [fault.spec for fault in faults if closes_all_cards(fault)] + (
            self._unstored(node) if node else []
        )
        if closers := [fault for fault in faults if fault.status.closes_node]:
            owner = Owner(FAULTS.name, "", closers[0].key)
            block = HostBlock(f"it is closed for {closers[0].summary}: see the fault {owner.name}")
            window = Window(end=max(map(self._closed_until, closers)))
            ledger.put(block_claim(_claim_id(name), owner, name, block, window))
        elif on_cards:
            block = HostBlock(f"{on_cards[0].signal.cause}: {on_cards[0].signal.message}", cards_only=True)
            ledger.put(block_claim(_claim_id(name), Owner(FAULTS.name, "", name), name, block, ALWAYS))
        else:
            ledger.release(_claim_id(name))

    def _closed_until(self, fault: Fault) -> float:
        """Slots that start after a reboot's last deadline may stay. A person may take any time."""
        is_timed = is_under_repair(fault) and bool(fault.spec.signal.card)
        return fault.phase_began_at + self.settings.turn_seconds if is_timed else math.inf

    def _unstored(self, node: Node) -> list[FaultSpec]:
        """The two signals that close a node's cards before their Fault exists, ahead of the scheduler."""
        found = [self._lost.get(node.key)]
        host_state = self.runtime.ledger.host_state(node.key)
        if self.settings.burn_in and host_state:
            faults = self.faults_on(node.key)
            found.append(burn_in(node, host_state.host, self.pod_claims(node.key), faults, clock.now()))
        return [spec for spec in found if spec and self.settings.enabled]

    # Watches.

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        assert node is not None
        if node.virtual or (old and new and _all_but_heartbeat(old) == _all_but_heartbeat(new)):
            return
        name = node.key
        host_state = self.runtime.ledger.host_state(name)
        if new and host_state and host_state.host.cards:
            self._gpu_nodes.add(name)
        elif new is None:
            self._gpu_nodes.discard(name)
        if old and new and (lost := lost_registration(old, new)):
            self._lost[name] = lost
        elif name in self._lost:
            is_counted = host_state is not None and host_state.host.counted
            if not (new and is_counted and offered_gpus(new) == self._lost[name].offered):
                del self._lost[name]
        self.claim(name)
        self.listeners.notify(name)

    def _on_fault(self, old: Fault | None, new: Fault | None) -> None:
        if old:
            _discard(self._faults, old.spec.node, old.key)
            for card in _cards_repaired(old):
                _discard(self._repaired, card, old.key)
        if new:
            self._faults.setdefault(new.spec.node, {})[new.key] = new
            for card in _cards_repaired(new):
                self._repaired.setdefault(card, {})[new.key] = new
        self._trip = None
        for fault in filter(None, (old, new)):
            self._refresh(fault)

    def _refresh(self, fault: Fault) -> None:
        name = fault.spec.node
        if name != NO_NODE:
            if name in self._grants and self._grants[name].key == fault.key:
                del self._grants[name]
            if name in self._lost and fault.is_open and fault.spec.signal.id == self._lost[name].signal.id:
                del self._lost[name]
            if any(
                one.status.phase is not FaultPhase.RELEASED for one in self._faults.get(name, {}).values()
            ):
                self.open_nodes.add(name)
            else:
                self.open_nodes.discard(name)
            self.claim(name)
        self.listeners.notify(name)

    def _on_job(self, old: RepairJob | None, new: RepairJob | None) -> None:
        job = new or old
        assert job is not None
        if new:
            self.jobs.setdefault(job.node, {})[job.metadata.name] = new
        else:
            _discard(self.jobs, job.node, job.metadata.name)
        self.listeners.notify(job.node)


def _cards_repaired(fault: Fault) -> set[str]:
    return {card for attempt in fault.status.attempts for card in attempt.cards}


def _discard(index: dict[str, dict[str, T]], group: str, key: str) -> None:
    index.get(group, {}).pop(key, None)
    if not index.get(group):
        index.pop(group, None)


def _claim_id(node: str) -> str:
    return f"repair/{node}"
