"""One step of `moorage drain`: move the node's slots off, cordon it, and evict its pods."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.drains import (
    DRAIN_REQUEST,
    DrainProgress,
    DrainRequest,
    drain_progress_of,
    drain_request_of,
)
from moorage.disruption.closing import next_cordon
from moorage.disruption.drain import DrainRules, drain_of

_FORCE_AFTER_SECONDS = 10
"""Even a forced drain lets the slots that can move do so first."""


class NodeDrainStep(NamedTuple):
    progress: DrainProgress | None
    cordoned: bool
    evict: Sequence[Pod] = ()
    wake_at: float = math.inf


def next_step(
    node: Node, slots: Sequence[str], pods: Sequence[Pod], refusals: dict[str, str], now: float
) -> NodeDrainStep:
    """`slots` are the commitments that still have a slot on it."""
    request = drain_request_of(node)
    progress = drain_progress_of(node) or DrainProgress(int(now))
    if request is None:
        cordoned, _ = next_cordon(node, is_wanted=False, is_ours=progress.owns_cordon)
        if DRAIN_REQUEST not in node.metadata.annotations:
            return NodeDrainStep(None, cordoned)
        problem = f"{DRAIN_REQUEST} to be one of: {', '.join(DrainRequest)}"
        return NodeDrainStep(DrainProgress(progress.began_at, waits_for=problem), cordoned)

    patient_until = progress.began_at + _FORCE_AFTER_SECONDS if request is DrainRequest.FORCE else math.inf
    if slots and not progress.cordoned_at and now < patient_until:
        waiting = replace(progress, waits_for=f"the slots of {', '.join(slots)} to move off it")
        return NodeDrainStep(waiting, node.spec.unschedulable, wake_at=patient_until)
    if not (progress.cordoned_at and node.spec.unschedulable):
        _, owns_cordon = next_cordon(node, is_wanted=True, is_ours=progress.owns_cordon)
        return NodeDrainStep(DrainProgress(progress.began_at, int(now), owns_cordon), cordoned=True)

    drain = drain_of(DrainRules(cordoned_at=progress.cordoned_at), pods, now - progress.cordoned_at)
    progress = replace(progress, done=drain.done, waits_for="" if drain.done else drain.remaining(refusals))
    return NodeDrainStep(progress, True, drain.evict, progress.cordoned_at + drain.next_handover)
