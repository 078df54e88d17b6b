"""The fewest evictions that leave whole cards, or whole nodes, idle.

A target is freed only if each of its pods is placed again, by the scheduler's own pipeline, on room that is
partly used already. Moving a pod on to another idle card would gain nothing.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import msgspec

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

    `retries` gives a pod's Job, and how many evictions that could survive.
    """

    def __init__(
        self,
        engine: Engine,
        ledger: Ledger,
        goal: Goal,
        models: Models,
        again: Callable[[Claim], Request | str],
        retries: Callable[[Claim], tuple[str, float]] = lambda _: ("", math.inf),
    ) -> None:
        self._engine = engine
        self._ledger = ledger
        self._goal = goal
        self._models = models
        self._again = again
        self._retries = retries

    def propose(self, wanted: int, most_evictions: int) -> Proposal:
        """Up to `wanted` targets, cheapest first."""
        plan, proposal, spent = self._ledger.transaction(), Proposal([], Counter()), Counter[str]()
        for _, _, name, cards in sorted(self._candidates()):
            host_state = plan.host_state(name)
            assert host_state is not None
            pods = pods_on(host_state, cards)
            if len(proposal.targets) == wanted:
                break
            if not pods or any(pod.id in plan.changes for pod in pods):
                # An earlier move has emptied it, or has put a pod there.
                continue
            if sum(len(target.moves) for target in proposal.targets) + len(pods) > most_evictions:
                proposal.obstacles["it would take more evictions than --max-evictions allows"] += 1
                continue
            trial, spending = plan.transaction(), spent.copy()
            moves = self._too_many(pods, spending) or self._moves(trial, host_state, cards, pods)
            if isinstance(moves, str):
                proposal.obstacles[moves] += 1
                continue
            trial.commit()
            spent = spending
            proposal.targets.append(DefragTarget(name, list(cards), moves))
        return proposal

    def prove(self, host: str, cards: tuple[str, ...]) -> list[Move] | str:
        """Where one target's pods would go now, or why they cannot all."""
        host_state = self._ledger.host_state(host)
        if host_state is None:
            return "the node is gone"
        return self._moves(self._ledger.transaction(), host_state, cards, pods_on(host_state, cards))

    def idle(self) -> int:
        """How many cards, or nodes with cards, no pod uses."""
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

    def _candidates(self) -> Iterator[tuple[int, int, str, tuple[str, ...]]]:
        now = self._ledger.now
        for host_state in self._ledger.host_states():
            host = host_state.host
            if host.card_fault or host_state.block(Window(now), now, wants_cards=True):
                continue
            good = [c.id for c in host.cards if c.healthy and not c.cordoned and self._models.accepts(c)]
            whole = [tuple(card.id for card in host.cards)] if good else []
            for cards in (
                whole if self._goal is Goal.NODES else [(card,) for card in good if not host.counted]
            ):
                if pods := pods_on(host_state, cards):
                    held = sum(
                        pod.amounts.cards.get(card, NO_SHARE).memory_mib for pod in pods for card in cards
                    )
                    yield len(pods), held, host.name, cards

    def _moves(
        self, trial: Transaction, host_state: HostState, cards: tuple[str, ...], pods: list[Claim]
    ) -> list[Move] | str:
        if any(claim.slot_group and _is_on(host_state, claim, cards) for claim in host_state.claims.values()):
            return "it is promised to a team"
        requests = []
        for pod in pods:
            if isinstance(request := self._again(pod), str):
                return request
            requests.append((pod, request))
            trial.release(pod.id)
        hold = defrag_hold(host_state.host, cards, float("inf"))
        trial.put(msgspec.structs.replace(hold, id=f"{hold.id}/{cards[0]}"))
        moves = []
        for pod, request in sorted(requests, key=lambda pair: _size(pair[1]), reverse=True):
            outcome = self._engine.place(trial, request, reserved=tightly(self._engine, trial, self._goal))
            if not isinstance(outcome, Placement):
                return "a pod fits nowhere that is in use already"
            trial.put(outcome.claim(pod.id, pod.owner, pod.priority))
            moves.append(Move(str(pod.owner), outcome.host.name, sorted(outcome.amounts.cards)))
        return moves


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
