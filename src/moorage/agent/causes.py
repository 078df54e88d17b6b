"""What can be wrong with a card, and what each cause calls for unless the settings say otherwise.

The Xids follow the immediate actions in NVIDIA's catalogue.
"""

import re
from enum import StrEnum
from typing import NamedTuple

from moorage.api.v1alpha1.faults import Action

APPLICATION_XIDS = (13, 31, 43, 45, 68)
"""The default of `agent.ignoredXids`. The table leaves them out, so a list without one closes its card."""
FALLEN_OFF_THE_BUS = 79

_RECOVERY_XID = 154
_NVLINK_XIDS = range(144, 151)
_HARMLESS = (37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 121, 137, 141, 152, 153, 157, 160, 161)
_ENDS_THE_APPLICATION = (
    *(8, 11, 25, 32, 39, 40, 41, 60, 69, 70, 71, 72, 75, 76, 77, 80, 88, 89, 94, 139),
    *range(82, 87),
    *range(96, 106),
    *range(126, 136),
)
_XIDS = {
    Action.NONE: (*_HARMLESS, *_ENDS_THE_APPLICATION, _RECOVERY_XID),
    Action.RECORD: (*_NVLINK_XIDS, 159, *range(162, 173)),
    Action.RESET: (46, 48, 62, 64, 74, 95, 109, 110, 119, 120, 136, 140, 143, 155, 156, 158),
    Action.REBOOT: (FALLEN_OFF_THE_BUS, 151),
    Action.PERSON: (54, 78, 142),
}


class Check(StrEnum):
    """The causes that are states of a card. Each lasts for as long as NVML shows it."""

    CARD_LOST = "CardLost"
    CARD_HANGS = "CardHangs"
    NEEDS_RESET = "DriverAsksForReset"
    NEEDS_REBOOT = "DriverAsksForReboot"
    NEEDS_OTHER_RECOVERY = "DriverAsksForRecovery"
    UNCORRECTED_ECC = "UncorrectedEcc"
    REMAP_PENDING = "RemapPending"
    REMAP_FAILED = "RemapFailed"
    NARROW_LINK = "NarrowLink"
    NVLINK_DOWN = "NvLinkDown"


FATAL_NVLINK_ERROR = "FatalNvLinkError"

DEFAULT_ACTIONS: dict[str, Action] = {
    **{f"Xid{xid}": action for action, xids in _XIDS.items() for xid in xids},
    FATAL_NVLINK_ERROR: Action.RESET,
    Check.CARD_LOST: Action.REBOOT,
    Check.CARD_HANGS: Action.REBOOT,
    Check.NEEDS_RESET: Action.RESET,
    Check.NEEDS_REBOOT: Action.REBOOT,
    Check.NEEDS_OTHER_RECOVERY: Action.RECORD,
    Check.UNCORRECTED_ECC: Action.RECORD,
    Check.REMAP_PENDING: Action.RESET_WHEN_IDLE,
    Check.REMAP_FAILED: Action.PERSON,
    Check.NARROW_LINK: Action.RECORD,
    Check.NVLINK_DOWN: Action.RECORD,
}

# NVML's recovery actions: 1 is a reset and 4 a drain and a reset; 2 and 7 are reboots.
_RECOVERIES = {1: Check.NEEDS_RESET, 4: Check.NEEDS_RESET, 2: Check.NEEDS_REBOOT, 7: Check.NEEDS_REBOOT}


class XidError(NamedTuple):
    xid: int
    text: str = ""
    """The kernel's line. NVML's events have none."""

    @property
    def cause(self) -> str:
        if self.xid in _NVLINK_XIDS and re.search(r"\sFatal\s", self.text):
            return FATAL_NVLINK_ERROR
        asked = re.search(r"recovery action changed from .* to 0x([0-9a-f]{1,2})\b", self.text)
        if self.xid == _RECOVERY_XID and asked and (code := int(asked[1], 16)):
            # A name of its own, since an old driver's NVML does not show it as a state.
            return f"{recovery_check(code)}InLog"
        return f"Xid{self.xid}"


def recovery_check(code: int) -> Check:
    return _RECOVERIES.get(code, Check.NEEDS_OTHER_RECOVERY)


def is_cause(name: str) -> bool:
    return name in DEFAULT_ACTIONS or bool(re.fullmatch("Xid(0|[1-9][0-9]{0,8})", name))


def action_for(cause: str, own_actions: dict[str, Action], ignored_xids: tuple[int, ...]) -> Action:
    """An unknown code closes its card, and leaves the rest to a person."""
    cause = cause.removesuffix("InLog")
    if cause in own_actions:
        return own_actions[cause]
    if cause in {f"Xid{xid}" for xid in ignored_xids}:
        return Action.NONE
    return DEFAULT_ACTIONS.get(cause, Action.PERSON)
