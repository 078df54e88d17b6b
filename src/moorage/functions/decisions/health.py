"""When an instance counts as failed. Pure."""

from collections.abc import Iterable
from typing import NamedTuple

from moorage.api.fields import READY
from moorage.api.meta import find_condition
from moorage.api.v1alpha1.instances import InstancePod, InstanceRequest

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull")
UNSCHEDULABLE = "unschedulable"
IMAGE_PULL = "image-pull-issues"
RESTART_LOOP = "container-restart-loop"
NEVER_READY_SECONDS, _UNREADY_SECONDS = 7200, 1800


class Trouble(NamedTuple):
    """If nothing changes, the instance fails at `at`."""

    at: float
    cause: str
    detail: str


def unhealthy(record: InstanceRequest, complaint: str, *, was_ready: bool) -> Trouble:
    """For an instance whose pods are ready, and whose health route has not passed."""
    ready = find_condition(record.status.conditions, READY)
    since = (ready and ready.last_transition_time) or record.metadata.creation_timestamp
    patience, cause = (_UNREADY_SECONDS, "degraded-worker") if was_ready else (NEVER_READY_SECONDS, "failed")
    return Trouble((since.timestamp() if since else 0) + patience, cause, complaint)


def troubles(pod: InstancePod, *, was_ready: bool) -> Iterable[Trouble]:
    status, created = pod.status, pod.metadata.creation_timestamp
    if pod.ready or created is None:
        return

    def since(name: str) -> float:
        condition = find_condition(status.conditions, name)
        return ((condition and condition.last_transition_time) or created).timestamp()

    began = (status.start_time or created).timestamp()
    if status.phase in ("Failed", "Succeeded"):
        yield Trouble(0, "failed", status.message or status.reason or "its pod ended")
    scheduled = find_condition(status.conditions, "PodScheduled")
    if scheduled and scheduled.status == "False":
        yield Trouble(since("PodScheduled") + 600, UNSCHEDULABLE, scheduled.message)
    for container in (*status.init_container_statuses, *status.container_statuses):
        if (waiting := container.state.waiting) and waiting.reason in _PULL_ERRORS:
            yield Trouble(began + 60, IMAGE_PULL, waiting.message or waiting.reason)
        if container.restart_count >= 3:
            last = container.last_state.terminated
            said = f" ({last.message.strip()[-300:]})" if last and last.message else ""
            yield Trouble(began + 600, RESTART_LOOP, f"{container.restart_count} restarts{said}")
    if was_ready:
        yield Trouble(since("Ready") + _UNREADY_SECONDS, "degraded-worker", "it is no longer ready")
    elif any(not container.state.terminated for container in status.init_container_statuses):
        yield Trouble(began + NEVER_READY_SECONDS, "init-container-stuck", "its init container does not end")
    else:
        yield Trouble(began + NEVER_READY_SECONDS, "failed", "it is not ready yet")
