"""What `moorage rollout status` shows."""

import asyncio
from collections.abc import Callable

import msgspec

from moorage.api.nodes import NODES, Node
from moorage.api.rollouts import ROLLOUTS, NodeRollout, Status
from moorage.kube.client import Client
from moorage.kube.informer import Informer
from moorage.maintenance.rollout import Rollout
from moorage.maintenance.settings import MaintenanceSettings
from moorage.maintenance.standing import standing_of


class NodeProgress(msgspec.Struct):
    name: str
    status: Status
    batch: int
    stages: list[str]
    problem: str


class Progress(msgspec.Struct, rename="camel"):
    name: str
    status: Status
    complete_nodes: str
    packages: str
    message: str
    nodes: list[NodeProgress]


def _summary(stored: NodeRollout) -> Progress:
    status = stored.status
    if status.status is None or status.observed_generation != stored.metadata.generation:
        return Progress(stored.key, Status.UNKNOWN, "", "", "the controller has not seen its latest spec", [])
    return Progress(stored.key, status.status, status.complete_nodes, status.package_list, status.message, [])


async def progress(client: Client, name: str | None) -> list[Progress]:
    """Of all rollouts, or of one with its nodes."""
    stored = [rollout for rollout in await client.list(ROLLOUTS) if name in (None, rollout.key)]
    found = [_summary(rollout) for rollout in stored]
    if name and stored:
        rollout = Rollout(stored[0], None, MaintenanceSettings().taint)
        found[0].nodes = [_node(rollout, node) for node in await client.list(NODES) if rollout.selects(node)]
    return found


def _node(rollout: Rollout, node: Node) -> NodeProgress:
    standing = standing_of(rollout, node)
    stages = [
        f"{e.name}:{e.version} {e.stage} {e.state}" for e in standing.entries.values() if not e.superseded
    ]
    problem = standing.failure or (standing.obstacle.message if standing.obstacle else "")
    # The policy is not loaded here, which would make every waiting node look blocked.
    status = Status.WAITING if standing.status is Status.BLOCKED and not problem else standing.status
    return NodeProgress(node.key, status, standing.turn.batch if standing.turn else 0, stages, problem)


async def follow(client: Client, name: str | None, tell: Callable[[str], None]) -> None:
    """Tell each change, and return once no rollout is getting on by itself."""
    informer = Informer(client, ROLLOUTS, params={"fieldSelector": f"metadata.name={name}"} if name else None)
    changed, told = asyncio.Event(), dict[str, str]()
    informer.subscribe(lambda *_: changed.set())
    await informer.load()
    watching = asyncio.create_task(informer.run())
    try:
        while True:
            changed.clear()
            summaries = list(map(_summary, informer.items.values()))
            for summary in summaries:
                line = f"{summary.name}: {summary.status} {summary.complete_nodes} {summary.message}".rstrip()
                if told.get(summary.name) != line:
                    tell(line)
                    told[summary.name] = line
            if all(summary.status in (Status.COMPLETE, Status.ERRORING) for summary in summaries):
                return
            await changed.wait()
    finally:
        watching.cancel()
