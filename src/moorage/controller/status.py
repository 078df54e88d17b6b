"""What `moorage status` shows: who holds each card, and which pods wait."""

from collections.abc import Iterator

import msgspec

from moorage.api.meta import find_condition
from moorage.api.nodes import NODES
from moorage.api.pods import Pod
from moorage.ledger.account import Account
from moorage.ledger.amounts import LOOSE_CARDS, NO_SHARE
from moorage.runtime.runtime import Runtime
from moorage.scheduling.settings import SchedulingSettings


class Holder(msgspec.Struct, rename="camel"):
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
    holders: list[Holder]


class NodeStatus(msgspec.Struct, rename="camel"):
    name: str
    plugin: str
    problem: str
    cards: list[CardStatus]


class WaitingPod(msgspec.Struct):
    name: str
    reason: str
    message: str


class FleetStatus(msgspec.Struct):
    nodes: list[NodeStatus]
    waiting: list[WaitingPod]


def fleet_status(runtime: Runtime) -> FleetStatus:
    names, now = (
        runtime.settings.section("scheduling", SchedulingSettings).scheduler_names,
        runtime.ledger.now,
    )
    nodes = (account for account in runtime.ledger.accounts() if account.host.kind == NODES.name)
    return FleetStatus(
        [_node(account, now) for account in sorted(nodes, key=lambda a: a.host.name)],
        [
            _waiting(pod)
            for _, pod in sorted(runtime.pods.items.items())
            if pod.spec.scheduler_name in names and not (pod.spec.node_name or pod.ended or pod.terminating)
        ],
    )


def _waiting(pod: Pod) -> WaitingPod:
    condition = find_condition(pod.status.conditions, "PodScheduled")
    if condition is None:
        return WaitingPod(pod.key, "Queued", "no decision has been reported yet")
    return WaitingPod(pod.key, condition.reason, condition.message)


def _node(account: Account, now: float) -> NodeStatus:
    host, used = account.host, account.occupied(now)
    claims = sorted((c for c in account.claims.values() if c.lasts(now).covers(now)), key=lambda c: c.owner)
    loose: Iterator[tuple[str, str]] = (
        (claim.owner.kind, str(claim.owner))
        for claim in claims
        for _ in range(claim.amounts.resources.get(LOOSE_CARDS, 0))
    )
    cards = []
    for card, use in zip(host.cards, account.card_use(used), strict=True):
        holders = [
            Holder(claim.owner.kind, str(claim.owner), share.memory_mib, share.cores)
            for claim in claims
            if (share := claim.amounts.cards.get(card.id))
        ]
        if use != used.cards.get(card.id, NO_SHARE) and (owner := next(loose, None)):
            holders.append(Holder(*owner, card.memory_mib, card.cores))
        facts = (card.id, card.index, card.model, card.memory_mib, use.memory_mib, use.cores)
        cards.append(CardStatus(*facts, card.healthy, card.cordoned, holders))
    closures = (claim.closure.message for claim in claims if claim.closure)
    return NodeStatus(host.name, host.handover, host.card_fault or next(closures, ""), cards)
