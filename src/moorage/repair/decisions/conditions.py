"""The signals in the node conditions of NVSentinel and node-problem-detector."""

import re
from collections.abc import Iterator, Mapping, Sequence

from moorage.api.k8s.nodes import Node, NodeCondition
from moorage.api.v1alpha1.faults import FAULT_CONDITION, LONGEST_MESSAGE, Action, Signal
from moorage.disruption.host_jobs import digest
from moorage.ledger.hosts import Card

_OF_NVSENTINEL = frozenset(
    (
        *(f"Gpu{part}Watch" for part in ("Mem", "Nvlink", "Pcie", "Thermal", "Power", "Inforom", "Driver")),
        *("GpuXidError", "SysLogsXIDError", "SysLogsSXIDError", "SysLogsGPUFallenOff", "CSPMaintenance"),
    )
)
_ADVICE = {
    "NONE": Action.RECORD,
    "COMPONENT_RESET": Action.RESET,
    "RESTART_VM": Action.REBOOT,
    "RESTART_BM": Action.REBOOT,
}
_OF_NODE_PROBLEM_DETECTOR = {
    "KernelDeadlock": Action.REBOOT,
    "ReadonlyFilesystem": Action.PERSON,
    "CorruptDockerOverlay2": Action.RECORD,
    "FrequentUnregisterNetDevice": Action.RECORD,
    "FrequentKubeletRestart": Action.RECORD,
    "FrequentDockerRestart": Action.RECORD,
    "FrequentContainerdRestart": Action.RECORD,
    "KubeletUnhealthy": Action.RECORD,
    "ContainerRuntimeUnhealthy": Action.RECORD,
}
_MOST_ERRORS = 16
_MOST_READ = 16_384
_RECOMMENDED = re.compile(r"Recommended Action\W{1,3}([A-Z_]+)")
_CARD_ID = re.compile(r"GPU_UUID:([-\w]+)")
_CARD_INDEX = re.compile(r"\bGPU:([0-9]{1,3})\b")


def condition_signals(node: Node, cards: Sequence[Card], own: Mapping[str, Action]) -> Iterator[Signal]:
    """`cards` are those that have ids, and `own` is the user's table."""
    ready_since = next((c.last_transition_time for c in node.status.conditions if c.type == "Ready"), None)
    for condition in node.status.conditions:
        fixed = own.get(condition.type) or _OF_NODE_PROBLEM_DETECTOR.get(condition.type)
        if condition.status != "True" or condition.type == FAULT_CONDITION or fixed is Action.NONE:
            continue
        if not fixed and condition.type not in _OF_NVSENTINEL:
            continue
        since = condition.last_transition_time or ""
        for text, advice in _errors(condition):
            action = fixed or _ADVICE.get(advice, Action.PERSON)
            if action is not Action.RECORD and since < (ready_since or ""):
                # It may be left over from before a reboot that has cured it.
                action = Action.PERSON
            card = _card_named(text, cards)
            # Detectors reword a message while the same thing is wrong, so the id leaves it out.
            identity = digest(condition.type, since, card, advice)
            yield Signal(
                identity, condition.type, action, text[:LONGEST_MESSAGE], card, (card,) if card else ()
            )


def _errors(condition: NodeCondition) -> list[tuple[str, str]]:
    """The text and the advice of each. NVSentinel ends every error in a message with its advice."""
    parts = _RECOMMENDED.split(condition.message[:_MOST_READ])
    errors = [(text.strip(" ;,.\n"), advice) for text, advice in zip(parts[::2], parts[1::2], strict=False)]
    return errors[:_MOST_ERRORS] or [(condition.message, "")]


def _card_named(text: str, cards: Sequence[Card]) -> str:
    """Empty if it names none, or one that is not registered: then it is about the whole node."""
    if named := _CARD_ID.search(text):
        return next((card.id for card in cards if card.id == named[1]), "")
    numbered = _CARD_INDEX.search(text)
    # MIG instances take numbers of their own in the registration.
    if numbered and not any(card.is_instance for card in cards):
        return next((card.id for card in cards if card.index == int(numbered[1])), "")
    return ""
