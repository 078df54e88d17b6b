"""What the states of a Job's pods mean to the person who waits for it."""

import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from moorage.api.k8s.pods import DISRUPTION_TARGET
from moorage.api.meta import Condition, Kind, Object, Wire, find_condition
from moorage.launch.manifests import CONTAINER, RANK

TIMED_OUT = 124
"""The exit code at the time limit, as that of `timeout`."""

_NO_OBSTACLE = ("", "ContainerCreating", "PodInitializing")
_OBSTACLE_EVENTS = ("FailedCreate", "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")


class StateDetails(Wire):
    reason: str = ""
    message: str = ""
    exit_code: int = 0


class MemberState(Wire):
    waiting: StateDetails | None = None
    running: StateDetails | None = None
    terminated: StateDetails | None = None


class MemberContainer(Wire):
    name: str
    state: MemberState = msgspec.field(default_factory=MemberState)
    container_id: str = msgspec.field(name="containerID", default="")


class MemberStatus(Wire):
    phase: str = ""
    reason: str = ""
    message: str = ""
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[MemberContainer, ...] = ()


class MemberSpec(Wire):
    node_name: str = ""


class Member(Object):
    """One of the Job's pods, with the reasons and messages that the scheduler's `Pod` leaves out."""

    spec: MemberSpec = msgspec.field(default_factory=MemberSpec)
    status: MemberStatus = msgspec.field(default_factory=MemberStatus)

    @property
    def container(self) -> MemberContainer:
        own = (status for status in self.status.container_statuses if status.name == CONTAINER)
        return next(own, MemberContainer(CONTAINER))

    @property
    def rank(self) -> str:
        """Empty outside a gang."""
        return self.metadata.annotations.get(RANK, "")

    @property
    def has_started(self) -> bool:
        state = self.container.state
        # The kubelet also marks a container terminated that it never made.
        return bool(state.running or (state.terminated and self.container.container_id))

    @property
    def eviction(self) -> Condition | None:
        condition = find_condition(self.status.conditions, DISRUPTION_TARGET)
        return condition if condition and condition.status == "True" else None


class InvolvedObject(Wire):
    uid: str = ""


class WarningEvent(Object):
    involved_object: InvolvedObject = msgspec.field(default_factory=InvolvedObject)
    reason: str = ""
    message: str = ""


MEMBERS = Kind("v1", "Pod", "pods", Member, namespaced=True)
WARNINGS = Kind("v1", "Event", "events", WarningEvent, namespaced=True)


class Outcome(NamedTuple):
    exit_code: int
    why: str = ""


def news_of(pod: Member) -> str:
    """Where it stands, or "" if there is nothing to say."""
    if eviction := pod.eviction:
        return f"Pod {pod.metadata.name} is evicted: {eviction.message or eviction.reason}"
    if pod.metadata.deletion_timestamp:
        return ""
    if not pod.spec.node_name:
        scheduled = find_condition(pod.status.conditions, "PodScheduled")
        # Every gang is incomplete for a moment. If it stays so, FailedCreate says why.
        if scheduled is None or scheduled.reason == "GangIncomplete":
            return ""
        return f"Waiting: {scheduled.message or scheduled.reason}"
    waiting = pod.container.state.waiting
    if waiting and waiting.reason not in _NO_OBSTACLE:
        return f"It cannot start yet: {_explained(waiting)}"
    return f"Pod {pod.metadata.name} is on {pod.spec.node_name}."


def obstacle_in(event: WarningEvent) -> str:
    """What keeps a pod from being made or started, where only an Event tells. Otherwise ""."""
    if event.reason not in _OBSTACLE_EVENTS:
        return ""
    # Each try has another pod's name in it, and would read as news.
    message = re.sub(
        r'^(\(combined from similar events\): )?Error creating: (pods "[^"]*" is )?', "", event.message
    )
    return f"It cannot start yet: {event.reason}: {message}"


def failure_of(pods: Iterable[Member]) -> Outcome:
    """Why a Job has failed. `pods` are in the order in which they last changed."""
    failed = [pod for pod in pods if pod.status.phase == "Failed"]
    if any(pod.status.reason == "DeadlineExceeded" for pod in failed):
        return Outcome(TIMED_OUT, "it reached its --time")
    if not failed:
        return Outcome(1, "its pod was deleted")
    # Evictions are forgiven, and the other members are deleted only because one has failed.
    pod = min(failed, key=lambda pod: (bool(pod.eviction), bool(pod.metadata.deletion_timestamp)))
    who = f"rank {pod.rank}" if pod.rank else "its command"
    ended = pod.container.state.terminated
    if ended is None or not ended.exit_code or pod.status.reason:
        why = ": ".join(filter(None, (pod.status.reason, pod.status.message)))
        return Outcome(1, f"pod {pod.metadata.name} was stopped: {why or 'no reason is given'}")
    details = "" if ended.reason in ("", "Error") else f" ({_explained(ended)})"
    # Some runtimes give -1 for a command that could not start.
    return Outcome(ended.exit_code % 256 or 1, f"{who} exited with {ended.exit_code}{details}")


def _explained(state: StateDetails) -> str:
    return f"{state.reason}: {state.message}" if state.message else state.reason
