"""The breaker. Many nodes that fail together have a common cause, such as a job, and no repair cures that.

A trip is stored as a Fault that has no node, and a person resets it by clearing that.
"""

import math
from collections import Counter
from collections.abc import Iterable

from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.faults import Action, Fault, FaultSource, FaultSpec, Signal
from moorage.repair.decisions.signals import BURN_IN
from moorage.repair.settings import BreakerSettings

BREAKER_TRIPPED = "BreakerTripped"

_FEWEST_OPEN = 3


def is_failure(fault: Fault) -> bool:
    signal = fault.spec.signal
    return bool(fault.spec.node) and signal.action.closes and signal.cause != BURN_IN


def why_it_trips(faults: Iterable[Fault], gpu_nodes: int, reset_at: float, settings: BreakerSettings) -> str:
    """Empty if it does not. A person who has reset it has seen the faults from before."""
    failures = sorted(
        (f for f in faults if is_failure(f) and f.created_at > reset_at), key=lambda f: f.created_at
    )
    within: Counter[str] = Counter()
    oldest = 0
    for fault in failures:
        within[fault.spec.node] += 1
        while failures[oldest].created_at < fault.created_at - settings.seconds:
            within -= Counter([failures[oldest].spec.node])
            oldest += 1
        if len(within) >= settings.nodes:
            return f"{settings.nodes} nodes or more had a fault within {settings.seconds} s"
    failing = len({fault.spec.node for fault in failures if fault.is_open})
    if failing >= max(math.ceil(gpu_nodes * settings.percent / 100), _FEWEST_OPEN):
        return f"{failing} of {gpu_nodes} GPU nodes have an open fault"
    return ""


def trip(why: str, earlier: Iterable[Fault]) -> Fault:
    occurrence = max((fault.spec.occurrence for fault in earlier), default=0) + 1
    signal = Signal(BREAKER_TRIPPED, BREAKER_TRIPPED, Action.PERSON, why)
    return Fault(
        ObjectMeta(f"breaker-{occurrence}"), FaultSpec(FaultSource.CONTROLLER, signal, occurrence=occurrence)
    )
