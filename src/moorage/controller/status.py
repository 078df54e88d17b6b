"""What `moorage status` shows: how the cards stand, who holds each, and which pods wait."""

from collections import defaultdict
from collections.abc import Iterable

import msgspec

from moorage.api.k8s.nodes import NODES
from moorage.controller.status_filter import EVERYTHING, StatusFilter
from moorage.ledger.card_states import WHOLE
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger
from moorage.runtime.card_statistics import CardCount, count_cards, total
from moorage.runtime.holders import holders
from moorage.runtime.runtime import Runtime
from moorage.runtime.unbound import why_waiting


class CardHolder(msgspec.Struct, rename="camel"):
    kind: str
    name: str
    memory_mib: int
    cores: int


class CardStatus(msgspec.Struct, rename="camel"):
    id: str
    index: int
    model: str
    memory_mib: int
    used_memory_mib: int
    used_cores: int
    healthy: bool
    cordoned: bool
    holders: list[CardHolder]


class NodeCardsStatus(msgspec.Struct, rename="camel"):
    name: str
    plugin: str
    problem: str
    cards: list[CardStatus]


class WaitingPod(msgspec.Struct):
    name: str
    reason: str
    message: str


class CardFigures(msgspec.Struct, rename="camel"):
    """In cards, of which a share is a fraction. The six states add up to `cards`."""

    cards: int
    used: float
    committed: float
    lent: float
    draining: float
    broken: float
    free: float
    lendable: float
    """The part of `committed` in which a preemptible pod could start."""
    whole_free: int

    @classmethod
    def of(cls, counts: Iterable[CardCount]) -> "CardFigures":
        count = total(counts)
        states = {state: part / WHOLE for state, part in count.split._asdict().items()}
        return cls(count.cards, **states, lendable=count.lendable / WHOLE, whole_free=count.whole_free)


class Summary(msgspec.Struct, rename="camel"):
    """Of the cards that the filter lets through."""

    total: CardFigures
    by_model: dict[str, CardFigures]
    by_node: dict[str, CardFigures]


class FleetStatus(msgspec.Struct):
    summary: Summary
    nodes: list[NodeCardsStatus]
    waiting: list[WaitingPod]
    states: dict[str, list[list[str]]]
    """By node, and then for each of its cards in order: the states that it is in."""


def fleet_status(runtime: Runtime, wanted: StatusFilter = EVERYTHING) -> FleetStatus:
    ledger = runtime.ledger
    wanted.check(ledger)
    nodes = []
    by_model = defaultdict[str, list[CardCount]](list)
    by_node: dict[str, list[CardCount]] = {}
    for host_state in sorted(ledger.host_states(), key=lambda one: one.host.name):
        if host_state.host.kind != NODES.name or not wanted.takes_node(host_state.host.name):
            continue
        node, counts = _node(ledger, host_state, wanted)
        if node.cards or wanted.takes_node_without_cards(host_state.host):
            nodes.append(node)
            by_node[node.name] = counts
        for card, count in zip(node.cards, counts, strict=True):
            by_model[card.model].append(count)

    summary = Summary(
        total=CardFigures.of(count for counts in by_node.values() for count in counts),
        by_model={model: CardFigures.of(by_model[model]) for model in sorted(by_model)},
        by_node={name: CardFigures.of(counts) for name, counts in by_node.items()},
    )
    waiting = [
        WaitingPod(pod.key, *why_waiting(pod))
        for pod in sorted(runtime.unbound.values(), key=lambda pod: pod.key)
        if wanted.takes_namespace(ledger.teams, pod.metadata.namespace)
    ]
    states = {name: [count.states for count in counts] for name, counts in by_node.items()}
    return FleetStatus(summary, nodes, waiting, states)


def _node(
    ledger: Ledger, host_state: HostState, wanted: StatusFilter
) -> tuple[NodeCardsStatus, list[CardCount]]:
    """With only the cards that are wanted, and their counts."""
    host = host_state.host
    now = ledger.now
    claims = [claim for claim in host_state.claims.values() if claim.lasts(now).covers(now)]
    claims.sort(key=lambda claim: claim.owner)
    used = host_state.card_use(host_state.occupied(now))
    columns = zip(host.cards, used, holders(host_state, claims), count_cards(host_state, now), strict=True)

    cards = []
    counts = []
    for card, use, held, count in columns:
        if wanted.takes_card(card, count) and wanted.takes_holders(ledger.teams, [one for one, _ in held]):
            listed = [CardHolder(claim.owner.kind, str(claim.owner), *share[:2]) for claim, share in held]
            facts = (card.id, card.index, card.model, card.memory_mib, use.memory_mib, use.cores)
            cards.append(CardStatus(*facts, card.healthy, card.cordoned, listed))
            counts.append(count)
    blocks = (claim.block.message for claim in claims if claim.block)
    problem = host.card_fault or next(blocks, "")
    return NodeCardsStatus(host.name, host.handover.plugin, problem, cards), counts
