"""The answer to `moorage queue`. It imports little, so that the command starts quickly."""

from collections.abc import Iterable
from datetime import datetime

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.runtime.unbound import why_waiting

MOST_ROWS = 1000


class QueueRow(msgspec.Struct, rename="camel", kw_only=True):
    namespace: str
    name: str
    """Of the pod, or of its gang."""
    pod: str
    pods: int = 1
    position: int | None = None
    """In the whole fleet's queue, from 1. None for what cannot be queued yet."""
    asked: str = ""
    """By each pod."""
    reason: str
    why: str
    since: datetime | None
    start: datetime | None = None
    room_is_kept: bool = False
    """If not, work that is ahead may take the room that `start` counts on."""


class TeamSummary(msgspec.Struct):
    """In GPUs. A fleet with no quotas has only `held` and `limit`."""

    name: str
    held: float
    quota: str | None = None
    share: float | None = None
    borrowed: float | None = None
    limit: float | None = None


class QueueView(msgspec.Struct, rename="camel"):
    rows: list[QueueRow]
    waiting: int
    """How many rows there would be with no limit."""
    fleet_waiting: int | None = None
    fleet_gpus: int | None = None
    team: TeamSummary | None = None


def from_the_pods_alone(pods: Iterable[Pod], limit: int) -> QueueView:
    """For when the controller cannot be asked: what it last wrote on each pod, oldest first."""
    waiting = [pod for pod in pods if pod.unbound]
    waiting.sort(key=lambda pod: (pod.metadata.creation_timestamp, pod.key))
    return QueueView([_row(pod) for pod in waiting[:limit]], len(waiting))


def _row(pod: Pod) -> QueueRow:
    meta = pod.metadata
    reason, why = why_waiting(pod)
    since = meta.creation_timestamp
    return QueueRow(
        namespace=meta.namespace, name=meta.name, pod=meta.name, reason=reason, why=why, since=since
    )
