"""A second ledger, in which Moorage places the GPU pods that another scheduler has really placed.

All else is copied as it is. A pod that Moorage could not have placed is counted against it: see `report`.
"""

from typing import NamedTuple

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.errors import InputError
from moorage.ledger.amounts import NO_SHARE
from moorage.ledger.claims import Claim
from moorage.ledger.ledger import Change, Ledger
from moorage.placement.engine.engine import Engine
from moorage.placement.model.placement import Placement
from moorage.placement.model.requests import InjectionMode, Request
from moorage.placement.sources.card_requests import GpuDefaults
from moorage.placement.sources.pods import pod_owner, pod_request


class ShadowPlacement(msgspec.Struct, rename="camel"):
    pod: str
    node: str
    """Where it is. Empty for a pod that waits."""
    would_use: str
    cards: list[str]
    reason: str = ""
    """Why Moorage would have left it waiting, if so."""


class Idle(NamedTuple):
    cards: int
    nodes: int


class Report(msgspec.Struct, rename="camel"):
    idle_cards: int
    idle_cards_with_moorage: int
    idle_nodes: int
    idle_nodes_with_moorage: int
    cards_freed: int
    """The gain in wholly idle cards, less one for each card of a pod that Moorage could not have placed."""
    unplaced: int
    waiting_that_would_fit: int
    pods: list[ShadowPlacement]


class Shadow:
    def __init__(self, real: Ledger, engine: Engine, pods: dict[str, Pod], defaults: GpuDefaults) -> None:
        """`engine` must be the shadow's alone, since its caches follow one ledger."""
        self.ledger, self.moves = Ledger(real.now), dict[str, ShadowPlacement]()
        self._real, self._engine, self._pods, self._defaults = real, engine, pods, defaults
        self._missed: dict[str, int] = {}
        self._queued: dict[str, None] = {}
        for host_state in real.host_states():
            self.ledger.put_host(host_state.host)
        for claim in sorted(real.claims.values(), key=self._age):
            self._on_change(Change(claim.host, new=claim))
        real.listeners.append(self._on_change)

    def _age(self, claim: Claim) -> float:
        pod = self._pods.get(claim.pod_key)
        return pod.metadata.creation_timestamp.timestamp() if pod and pod.metadata.creation_timestamp else 0

    def _on_change(self, change: Change) -> None:
        host, old, new = change
        if new and new.id not in self.moves:
            if new.owner.kind == "Pod" and self._request(self._pods.get(str(new.owner))):
                self._queued[new.id] = None
            else:
                self.ledger.put(new)
        elif old and not new:
            self.ledger.release(old.id)
            for known in (self.moves, self._missed, self._queued):
                known.pop(old.id, None)
        elif not new:
            host_state = self._real.host_state(host)
            if host_state and host_state.known:
                self.ledger.put_host(host_state.host)
            else:
                self.ledger.remove_host(host)

    def _request(self, pod: Pod | None) -> Request | None:
        try:
            request = pod_request(pod, self._defaults) if pod else None
        except InputError:
            return None
        if request is None or not request.card_requests:
            return None
        # Had Moorage been installed, its webhook would have seen the pod.
        return msgspec.structs.replace(
            request, rules=msgspec.structs.replace(request.rules, injection_mode=InjectionMode.ANY)
        )

    def step(self, now: float) -> ShadowPlacement | None:
        """Place the oldest pod that is not placed yet, if there is one."""
        if not self._queued:
            return None
        del self._queued[uid := next(iter(self._queued))]
        claim = self._real.claims[uid]
        pod = self._pods[str(claim.owner)]
        request = self._request(pod)
        if request is None:
            self.ledger.put(claim)
            return self.step(now)
        self.ledger.advance(now)
        self._engine.listers.packer.observe(request)
        outcome = self._engine.place(self.ledger, request)
        if isinstance(outcome, Placement):
            self.ledger.put(outcome.claim(uid, claim.owner, claim.priority))
            self.moves[uid] = _move(pod, outcome)
        else:
            self._missed[uid] = sum(card_request.count for card_request in request.card_requests)
            self.moves[uid] = ShadowPlacement(pod.key, claim.host, "", [], str(outcome))
        return self.moves[uid]

    def report(self) -> Report:
        real, own = _idle(self._real), _idle(self.ledger)
        trial, fitting = self.ledger.transaction(), []
        for pod in self._pods.values():
            if pod.unbound and (request := self._request(pod)):
                outcome = self._engine.place(trial, request)
                if isinstance(outcome, Placement):
                    trial.put(outcome.claim(pod.metadata.uid, pod_owner(pod)))
                    fitting.append(_move(pod, outcome))
        freed = own.cards - real.cards - sum(self._missed.values())
        counts = (real.cards, own.cards, real.nodes, own.nodes, freed, len(self._missed), len(fitting))
        return Report(*counts, [*self.moves.values(), *fitting])


def _move(pod: Pod, placement: Placement) -> ShadowPlacement:
    cards = sorted({grant.card for entry in placement.grants for grant in entry})
    return ShadowPlacement(pod.key, pod.spec.node_name, placement.host.name, cards)


def _idle(ledger: Ledger) -> Idle:
    cards = nodes = 0
    for host_state in ledger.host_states():
        host, use = host_state.host, host_state.card_use(host_state.occupied(ledger.now))
        idle = [card for card, share in zip(host.cards, use, strict=True) if share == NO_SHARE]
        if host.cards and not host.card_fault:
            cards += sum(card.healthy and not card.cordoned for card in idle)
            nodes += len(idle) == len(host.cards)
    return Idle(cards, nodes)
