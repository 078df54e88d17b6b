"""A task's progress: the sidecar that shows it, and how its lines are read. Pure.

A task replaces its progress file by a rename, which a mounted file does not allow. So the file is in a shared
folder, where a sidecar watches it. That prints each change to its log, and leaves the last one as its
termination message. It runs the task's own image, which is on the node already.
"""

from collections.abc import Iterable
from typing import Annotated, Any

import msgspec

from moorage.api.crd import Manifest
from moorage.api.v1alpha1.instances import ContainerReport, InstancePod
from moorage.api.v1alpha1.tasks import TaskResult, TaskStatus

SIDECAR = "progress"
MOST_RESULTS = 100
_SCRIPT = r"""
trap 'tail -c 4096 "$0" >/dev/termination-log; exit 0' TERM
while :; do
  now=`tail -c 4096 "$0" 2>/dev/null | tr '\r\n' '  '`
  [ "$now" = "$last" ] || printf '%s\n' "$now"
  last=$now
  sleep 1 & wait
done
"""
_CANNOT_START = ("StartError", "ContainerCannotRun", "RunContainerError", "CreateContainerError")


class Progress(msgspec.Struct, rename="camel"):
    percent_complete: Annotated[float, msgspec.Meta(ge=0, le=100)]
    name: str | None = None
    metadata: dict[str, Any] | None = None


def sidecar(main: Manifest, file: str, mount: Manifest) -> Manifest:
    """It has limits only where the task has, since a ResourceQuota then wants them of every container."""
    small = {"cpu": "50m", "memory": "32Mi"}
    return {
        "name": SIDECAR,
        "image": main["image"],
        "command": ["sh", "-c", _SCRIPT, file],
        "restartPolicy": "Always",
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "resources": {
            "limits": {name: n for name, n in small.items() if name in main["resources"]["limits"]}
        },
        "securityContext": main["securityContext"],
        "volumeMounts": [mount | {"readOnly": True}],
    }


def sidecar_report(pod: InstancePod) -> ContainerReport | None:
    return next((one for one in pod.status.init_container_statuses if one.name == SIDECAR), None)


def lacks_shell(pod: InstancePod) -> bool:
    """Whether the sidecar cannot start, and so keeps the task itself from starting."""
    report = sidecar_report(pod)
    if report is None or pod.status.phase != "Pending":
        return False
    states = (report.state.waiting, report.state.terminated, report.last_state.terminated)
    return any(state.reason in _CANNOT_START for state in states if state)


def with_progress(status: TaskStatus, texts: Iterable[str]) -> TaskStatus:
    """Each text is a state of the file, oldest first. One that is not NVCT's JSON says nothing."""
    percent = status.percent_complete
    results = {result.name: result for result in status.results}
    for text in texts:
        try:
            progress = msgspec.json.decode(text, type=Progress)
        except (msgspec.DecodeError, RecursionError):
            continue
        percent = max(percent or 0, int(progress.percent_complete))
        if progress.name:
            results[progress.name] = TaskResult(progress.name, progress.metadata or {})
    kept = tuple(results.values())[-MOST_RESULTS:]
    return msgspec.structs.replace(status, percent_complete=percent, results=kept)
