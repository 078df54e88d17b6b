"""Why a pod waits or is where it is, as `moorage explain` and the dashboard show it."""

from datetime import datetime
from typing import TYPE_CHECKING

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.placement.model.reasons import RefusedGroup
from moorage.runtime.audience import Audience
from moorage.runtime.unbound import why_waiting

if TYPE_CHECKING:
    from moorage.runtime.runtime import Runtime


class Explanation(msgspec.Struct):
    pod: str
    state: str
    """Placed, Waiting, Invalid, Gated, Ended or NotOurs."""
    summary: str
    node: str = ""
    notes: list[str] = []
    refused: list[RefusedGroup] = []
    position: int | None = None
    """Its place in the queue, from 1."""
    start: datetime | None = None
    """When there is sure to be room, where deadlines and bookings say."""
    asked: str = ""
    """What a pod that waits has asked for, such as "2 whole GPUs and 8 CPUs"."""


async def explain_now(runtime: "Runtime", pod: Pod, audience: Audience | None = None) -> Explanation:
    """On the leader, from its own queue. It changes nothing."""
    for component in runtime.components:
        if explanation := await component.explanation(pod):
            return _concealed(explanation, audience or Audience.everyone())
    return from_the_pod_alone(pod)


def from_the_pod_alone(pod: Pod) -> Explanation:
    """For when no scheduler can be asked."""
    node = pod.spec.node_name
    if pod.ended:
        return Explanation(pod.key, "Ended", f"It has {pod.status.phase}.", node)
    if node:
        return Explanation(pod.key, "Placed", f"It is on {node}.", node)
    reason, message = why_waiting(pod)
    return Explanation(pod.key, "Waiting", f"{reason}: {message}")


def _concealed(explanation: Explanation, audience: Audience) -> Explanation:
    explanation.summary = audience.conceal(explanation.summary)
    explanation.notes = list(dict.fromkeys(map(audience.conceal, explanation.notes)))
    for group in explanation.refused:
        for obstacle in group.obstacles:
            obstacle.problem = audience.conceal(obstacle.problem)
            obstacle.fix = audience.conceal(obstacle.fix)
    return explanation
