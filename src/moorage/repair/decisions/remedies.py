"""The ladder: a reset, then a reboot, then a person. Each repair that is remembered is a rung used up."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from moorage.api.v1alpha1.faults import Action, Fault, RepairAttempt

_MOST_REPAIRS_OF_A_NODE = 5


class Remedy(NamedTuple):
    action: Action
    why: str = ""
    """Why it takes a person, if its cause alone does not."""


def repairs_since(faults: Iterable[Fault], since: float) -> list[RepairAttempt]:
    attempts = (attempt for fault in faults for attempt in fault.status.attempts)
    return [one for one in attempts if one.remedy is not Action.VALIDATE and one.at.timestamp() > since]


def next_remedy(
    fault: Fault, of_card: Sequence[RepairAttempt], of_node: Sequence[RepairAttempt], *, can_reset: bool
) -> Remedy:
    """`of_card` are the remembered repairs of its card, on any node, and `of_node` those of its node."""
    signal = fault.spec.signal
    if signal.action in (Action.PERSON, Action.VALIDATE):
        return Remedy(signal.action)
    earlier = [*(of_card if signal.card else of_node), *fault.status.attempts]
    if reboot := next((attempt for attempt in earlier if attempt.remedy is Action.REBOOT), None):
        return Remedy(Action.PERSON, f"it is back after the reboot of {reboot.at:%Y-%m-%d %H:%M} UTC")
    if len(of_node) >= _MOST_REPAIRS_OF_A_NODE:
        return Remedy(Action.PERSON, f"its node has been repaired {len(of_node)} times lately")
    if signal.action is Action.REBOOT or earlier or not (signal.card and can_reset):
        return Remedy(Action.REBOOT)
    return Remedy(Action.RESET)
