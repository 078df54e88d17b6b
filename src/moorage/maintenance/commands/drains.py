"""What `moorage drain` and `undrain` do."""

import asyncio
from collections.abc import Callable

import msgspec

from moorage import clock
from moorage.api.k8s.nodes import NODES, Node
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.drains import DRAIN_PROGRESS, DRAIN_REQUEST, DrainRequest, drain_progress_of
from moorage.disruption.closing import commitments_on, pods_on
from moorage.disruption.drain import DrainRules, drain_of, handover_seconds
from moorage.errors import MoorageError, quoted
from moorage.kube.client import Client
from moorage.ledger.claims import ALWAYS
from moorage.placement.model.pausable import finish
from moorage.placement.reservations.moves import left_short
from moorage.runtime.runtime import Runtime

_LOOK_SECONDS = 0.25


class DrainPlan(msgspec.Struct, rename="camel"):
    node: str
    moves_slots_of: list[str]
    leaves_short: dict[str, int]
    replaces: list[str]
    """Pods whose owner starts another first."""
    evicts: list[str]
    unowned: list[str]
    """Those of `evicts` that nothing will make again."""
    breaks_gangs: list[str]
    """Those that it leaves short. One whose replacements find no room is rolled back whole."""


async def machine_named(client: Client, name: str) -> Node:
    nodes = await client.list(NODES, params={"fieldSelector": f"metadata.name={name}"})
    if not nodes:
        raise MoorageError(f"there is no node {quoted(name)}")
    if nodes[0].virtual:
        raise MoorageError(f"node {name} stands for a cloud, and cannot be drained")
    return nodes[0]


def plan_drain(runtime: Runtime, name: str) -> DrainPlan:
    ledger = runtime.ledger
    going = drain_of(DrainRules(), pods_on(ledger, runtime.pods.items, name)).evict
    evicted = [pod for pod in going if not handover_seconds(pod)]
    return DrainPlan(
        node=name,
        moves_slots_of=commitments_on(ledger, name, ALWAYS),
        leaves_short=finish(left_short(runtime.engine, ledger, [name])),
        replaces=[pod.key for pod in going if handover_seconds(pod)],
        evicts=[pod.key for pod in evicted],
        unowned=[pod.key for pod in evicted if not any(o.controller for o in pod.metadata.owner_references)],
        breaks_gangs=_gangs_left_short(runtime, evicted),
    )


def _gangs_left_short(runtime: Runtime, evicted: list[Pod]) -> list[str]:
    going = {pod.metadata.uid for pod in evicted}
    short = []
    for key in sorted(set(map(runtime.gang_of, evicted))):
        gang = runtime.cycle.gangs.get(key)
        if gang and gang.lacking(claim.id for claim in gang.running(runtime.ledger) if claim.id not in going):
            short.append(key)
    return short


async def request_drain(client: Client, node: Node, request: DrainRequest | None) -> None:
    """None takes the request back."""
    await client.patch(NODES, node, {"metadata": {"annotations": {DRAIN_REQUEST: request}}})


def _drain_waits_for(node: Node) -> str:
    if DRAIN_REQUEST not in node.metadata.annotations:
        raise MoorageError(f"the drain of {node.key} was called off")
    progress = drain_progress_of(node)
    if progress is None:
        return "the controller to begin"
    return "" if progress.done else progress.waits_for or "the cordon"


def _undrain_waits_for(node: Node) -> str:
    return "the controller to lift the cordon" if DRAIN_PROGRESS in node.metadata.annotations else ""


async def follow(
    client: Client, name: str, seconds: float, tell: Callable[[str], None], *, drains: bool
) -> Node:
    """Tell what the drain or the undrain waits for, until it is done. The node is returned as it is then."""
    deadline = clock.monotonic() + seconds
    told = ""
    while True:
        node = await machine_named(client, name)
        waits_for = _drain_waits_for(node) if drains else _undrain_waits_for(node)
        if not waits_for:
            return node
        if clock.monotonic() >= deadline:
            raise MoorageError(f"node {name} still waits for {waits_for}. The request stands.")
        if waits_for != told:
            tell(f"Waiting for {waits_for}.")
            told = waits_for
        await asyncio.sleep(_LOOK_SECONDS)
