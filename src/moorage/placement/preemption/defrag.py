"""The fewest evictions that leave whole cards, whole nodes or a whole rack idle.

A target is freed only if each of its pods is placed again, by the scheduler's own pipeline, on room that is
partly used already. Moving a pod on to another idle card would gain nothing.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from moorage.api.v1alpha1.defrag import Goal
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, NO_SHARE, Amounts
from moorage.ledger.claims import Claim, Owner, Window
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Ledger, LedgerView, Transaction
from moorage.placement.engine.engine import Engine
from moorage.placement.model.placement import Placement
from moorage.placement.model.requests import Models, Request
from moorage.placement.model.reserved_room import NOTHING_RESERVED, ReservedRoom
from moorage.placement.model.topology import Domain, Levels, domain_of
from moorage.placement.packing.shapes import shape_of

DEFRAG = "Defrag"


class Move(msgspec.Struct, rename="camel"):
    pod: str
    to_node: str
    to_cards: list[str]


class DefragTarget(msgspec.Struct):
    """A card or a node, and the evictions that free it."""

    node: str
    cards: list[str]
    moves: list[Move]
    domain: str = ""
    """The rack that it is freed with, all at once."""


Spot = tuple[str, tuple[str, ...]]
"""A node, and some of its cards."""


class Proposal(NamedTuple):
    targets: list[DefragTarget]
    obstacles: Counter[str]
    """Why other cards or nodes cannot be freed, and how many for each reason."""


def tightly(
    engine: Engine, view: LedgerView, goal: Goal, reserved: ReservedRoom = NOTHING_RESERVED
) -> ReservedRoom:
    """`reserved`, and with it all that is idle."""
    if goal is Goal.CARDS:
        return reserved._replace(idle_cards=True)

    def idle(host_state: HostState) -> bool:
        return not any(claim.running and claim.amounts.card_count for claim in host_state.claims.values())

    rows = engine.cycle_state(view, Request()).count_in_host_states("idle", idle).nonzero()[0].tolist()
    return reserved._replace(rows=[*reserved.rows, *rows])


def defrag_hold(host: Host, cards: tuple[str, ...], until: float) -> Claim:
    """Keeps new pods off cards that are being freed."""
    shares = {card.id: card.whole for card in host.cards if card.id in cards}
    amounts = Amounts({CARDS_WITHOUT_IDS: len(shares)}) if host.counted else Amounts({}, shares)
    return Claim(
        f"defrag/{host.name}", Owner(DEFRAG, "", host.name), host.name, amounts, Window(end=until), False
    )


class Defrag:
    """`again` gives the request with which a pod would come back, or why it must not be moved.

    `retries` gives a pod's Job, and how many evictions that could survive. With `levels`, the goal is to free
    every node of a domain at the last of them.
    """

    def __init__(
        self,
        engine: Engine,
        ledger: Ledger,
        goal: Goal,
        models: Models,
        again: Callable[[Claim], Request | str],
        retries: Callable[[Claim], tuple[str, float]] = lambda _: ("", math.inf),
        levels: Levels = (),
    ) -> None:
        self._levels = levels
        self._engine = engine
        self._ledger = ledger
        self._goal = goal
        self._models = models
        self._again = again
        self._retries = retries

    def propose(self, wanted: int, most_evictions: int) -> Proposal:
        """Up to `wanted` cards, nodes or domains, cheapest first."""
        plan = self._ledger.transaction()
        proposal = Proposal([], Counter())
        spent = Counter[str]()
        freed = 0
        for domain, spots in sorted(self._candidates(), key=lambda candidate: self._cost(candidate[1])):
            pods = _pods_in(plan, spots)
            if freed == wanted:
                break
            if not pods or any(pod.id in plan.changes for pod in pods):
                # An earlier move has emptied it, or has put a pod there.
                continue
            if sum(len(target.moves) for target in proposal.targets) + len(pods) > most_evictions:
                proposal.obstacles["it would take more evictions than --max-evictions allows"] += 1
                continue
            trial = plan.transaction()
            spending = spent.copy()
            moves = self._too_many(pods, spending) or self._moves(trial, spots)
            if isinstance(moves, str):
                proposal.obstacles[moves] += 1
                continue
            trial.commit()
            spent = spending
            freed += 1
            for node, cards in spots:
                leaving = {str(pod.owner) for pod in pods if pod.host == node}
                own = [move for move in moves if move.pod in leaving]
                proposal.targets.append(DefragTarget(node, list(cards), own, domain))
        return proposal

    def prove(self, spots: Sequence[Spot]) -> list[Move] | str:
        """Where their pods would go now, or why they cannot all."""
        if not all(self._ledger.host_state(node) for node, _ in spots):
            return "the node is gone"
        return self._moves(self._ledger.transaction(), spots)

    def idle(self) -> int:
        """How many cards, nodes with cards, or domains of those no pod uses."""
        if self._levels:
            return sum(not _pods_in(self._ledger, spots) for spots in self._domains().values())
        count = 0
        for host_state in self._ledger.host_states():
            used = Amounts.sum(claim.amounts for claim in host_state.claims.values() if claim.running)
            cards = [use == NO_SHARE for use in host_state.card_use(used)]
            count += sum(cards) if self._goal is Goal.CARDS else bool(cards) and all(cards)
        return count

    def _too_many(self, pods: list[Claim], spent: Counter[str]) -> str:
        """Why the pods cannot all be evicted, if so. `spent` is counted on, by disruption budget and Job."""
        if self._engine.listers.disruptions.refused(pods, spent):
            return "a PodDisruptionBudget protects a pod"
        for job, to_spare in map(self._retries, pods):
            spent[job] += 1
            if spent[job] > to_spare:
                return "a pod's Job has no retry left, and would fail for good (see --force)"
        return ""

    def _cost(self, spots: Sequence[Spot]) -> tuple[int, int, Sequence[Spot]]:
        pods = _pods_in(self._ledger, spots)
        cards = {card for _, own in spots for card in own}
        held = sum(
            share.memory_mib for pod in pods for card, share in pod.amounts.cards.items() if card in cards
        )
        return len(pods), held, spots

    def _candidates(self) -> Iterator[tuple[str, Sequence[Spot]]]:
        """Each with the name of its domain, if domains are the goal."""
        if self._levels:
            for domain, spots in self._domains().items():
                yield "/".join(value or "-" for _, value in domain), spots
            return
        for host, good in self._hosts_with_good_cards():
            if self._goal is Goal.NODES:
                yield "", [_all_cards(host)]
            elif not host.counted:
                yield from (("", [(host.name, (card,))]) for card in good)

    def _domains(self) -> dict[Domain, list[Spot]]:
        domains: dict[Domain, list[Spot]] = {}
        for host, _ in self._hosts_with_good_cards():
            if domain := domain_of(host.labels, self._levels):
                domains.setdefault(domain, []).append(_all_cards(host))
        return domains

    def _hosts_with_good_cards(self) -> Iterator[tuple[Host, list[str]]]:
        now = self._ledger.now
        for host_state in self._ledger.host_states():
            host = host_state.host
            if host.card_fault or host_state.block(Window(now), now, wants_cards=True):
                continue
            good = [c.id for c in host.cards if c.healthy and not c.cordoned and self._models.accepts(c)]
            if good:
                yield host, good

    def _moves(self, trial: Transaction, spots: Sequence[Spot]) -> list[Move] | str:
        requests = []
        for node, cards in spots:
            host_state = trial.host_state(node)
            assert host_state is not None
            if any(
                claim.slot_group and _is_on(host_state, claim, cards) for claim in host_state.claims.values()
            ):
                return "it is promised to a team"
            for pod in pods_on(host_state, cards):
                if isinstance(request := self._again(pod), str):
                    return request
                requests.append((pod, request))
                trial.release(pod.id)
            hold = defrag_hold(host_state.host, cards, float("inf"))
            trial.put(msgspec.structs.replace(hold, id=f"{hold.id}/{cards[0]}"))
        moves = []
        for pod, request in sorted(requests, key=lambda pair: _size(pair[1]), reverse=True):
            outcome = self._engine.place(trial, request, reserved=tightly(self._engine, trial, self._goal))
            if self._levels and not isinstance(outcome, Placement):
                outcome = self._engine.place(trial, request, reserved=self._idle_domains(trial))
            if not isinstance(outcome, Placement):
                return "a pod fits nowhere that is in use already"
            trial.put(outcome.claim(pod.id, pod.owner, pod.priority))
            moves.append(Move(str(pod.owner), outcome.host.name, sorted(outcome.amounts.cards)))
        return moves

    def _idle_domains(self, view: LedgerView) -> ReservedRoom:
        idle_rows = list(tightly(self._engine, view, Goal.NODES).rows)
        in_use = np.ones(len(view.generations), np.int64)
        in_use[idle_rows] = 0
        paths = self._engine.listers.columns.paths(view, self._levels)
        return ReservedRoom(rows=np.flatnonzero((paths.totals(in_use) == 0) & (paths.codes != 0)).tolist())


def _all_cards(host: Host) -> Spot:
    return host.name, tuple(card.id for card in host.cards)


def _pods_in(view: LedgerView, spots: Sequence[Spot]) -> list[Claim]:
    host_states = ((view.host_state(node), cards) for node, cards in spots)
    return [pod for host_state, cards in host_states if host_state for pod in pods_on(host_state, cards)]


def _is_on(host_state: HostState, claim: Claim, cards: tuple[str, ...]) -> bool:
    without_ids = CARDS_WITHOUT_IDS in claim.amounts.resources and len(cards) == len(host_state.host.cards)
    return without_ids or not claim.amounts.cards.keys().isdisjoint(cards)


def pods_on(host_state: HostState, cards: tuple[str, ...]) -> list[Claim]:
    return [
        claim for claim in host_state.claims.values() if claim.running and _is_on(host_state, claim, cards)
    ]


def _size(request: Request) -> tuple[int, int]:
    card_request = shape_of(request).demand.card_request
    return card_request.count, card_request.memory_mib or 2**40
