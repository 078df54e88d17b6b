"""What `moorage rollout status` shows."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from moorage.api.k8s.nodes import NODES, Node
from moorage.api.v1alpha1.rollouts import RESET_BATCHES, ROLLOUTS, NodeRollout, Status
from moorage.disruption.settings import MaintenanceSettings
from moorage.errors import MoorageError
from moorage.kube.client import Client
from moorage.kube.informer import Informer
from moorage.maintenance.decisions.node_status import NodeRolloutStatus, node_status_of
from moorage.maintenance.decisions.rollout import Rollout

_ENDS = (Status.COMPLETE, Status.ERRORING)
_RECHECK_SECONDS = 5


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
    nodes = await client.list(NODES) if stored else []
    found = [progress_of(rollout, nodes) for rollout in stored]
    return found if name else [replace(one, nodes=[]) for one in found]


def progress_of(stored: NodeRollout, nodes: Iterable[Node]) -> Progress:
    """A rerun, a reset or a new node changes no generation, so an end is believed only if the nodes agree."""
    rollout, summary = Rollout(stored, None, MaintenanceSettings().taint), _summary(stored)
    node_statuses = {node.key: node_status_of(rollout, node) for node in nodes if rollout.selects(node)}
    rows = [_node(name, node_status) for name, node_status in node_statuses.items()]
    if summary.status in _ENDS and not _borne_out(stored, node_statuses.values()):
        message = "the controller has not seen the latest change to it or its nodes"
        return Progress(stored.key, Status.UNKNOWN, "", summary.packages, message, rows)
    return replace(summary, nodes=rows)


def _borne_out(stored: NodeRollout, node_statuses: Iterable[NodeRolloutStatus]) -> bool:
    status = stored.status
    if status.status is Status.COMPLETE:
        return all(node_status.status is Status.COMPLETE for node_status in node_statuses)
    if any(compartment.batch_state.should_stop for compartment in status.compartment_statuses.values()):
        return stored.metadata.annotations.get(RESET_BATCHES, "") == status.last_reset
    return any(node_status.failure for node_status in node_statuses)


def _node(name: str, node_status: NodeRolloutStatus) -> NodeProgress:
    stages = [
        f"{e.name}:{e.version} {e.stage} {e.state}" for e in node_status.entries.values() if not e.superseded
    ]
    problem = node_status.failure or (node_status.obstacle.message if node_status.obstacle else "")
    # The policy is not loaded here, which would make every waiting node look blocked.
    status = Status.WAITING if node_status.status is Status.BLOCKED and not problem else node_status.status
    return NodeProgress(name, status, node_status.turn.batch if node_status.turn else 0, stages, problem)


async def follow(client: Client, name: str | None, tell: Callable[[str], None]) -> list[Progress]:
    """Tell each change, and return the progress once every rollout is complete or erroring."""
    informer = Informer(client, ROLLOUTS, params={"fieldSelector": f"metadata.name={name}"} if name else None)
    changed, told = asyncio.Event(), dict[str, str]()
    informer.subscribe(lambda *_: changed.set())
    await informer.load()
    going = any(rollout.metadata.deletion_timestamp for rollout in informer.items.values())
    watching = asyncio.create_task(informer.run())
    try:
        while True:
            changed.clear()
            summaries = list(map(_summary, informer.items.values()))
            if seems_over := all(summary.status in _ENDS for summary in summaries):
                summaries = await progress(client, name)
            if name and not summaries and not going:
                raise MoorageError(f"rollout {name} was deleted before it was complete")
            for summary in summaries:
                parts = (summary.status, summary.complete_nodes, summary.message)
                line = f"{summary.name}: {' '.join(filter(None, parts))}"
                if told.get(summary.name) != line:
                    tell(line)
                    told[summary.name] = line
            if seems_over and all(summary.status in _ENDS for summary in summaries):
                return summaries
            # The nodes may come to agree without any change to the rollout.
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(changed.wait(), _RECHECK_SECONDS if seems_over else None)
    finally:
        watching.cancel()
