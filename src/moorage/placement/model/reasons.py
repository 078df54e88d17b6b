"""Why a host cannot take a request. The card reasons keep HAMi's names."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray


class Reason(StrEnum):
    NO_NODES = "NoNodes"
    NODE_CORDONED = "NodeCordoned"
    NODE_CLOSED = "NodeClosed"
    UNTOLERATED_TAINT = "UntoleratedTaint"
    NODE_AFFINITY = "NodeAffinityMismatch"
    OUTSIDE_DOMAIN = "OutsideTopologyDomain"
    HOST_PORT = "HostPortInUse"
    POD_AFFINITY = "PodAffinityMismatch"
    POD_ANTI_AFFINITY = "PodAntiAffinityConflict"
    TOPOLOGY_SPREAD = "TopologySpreadViolated"
    VOLUME_NOT_READY = "VolumeNotReady"
    VOLUME_IN_USE = "VolumeInUse"
    VOLUME_UNREACHABLE = "VolumeUnreachable"
    VOLUME_ATTACH_LIMIT = "VolumeAttachLimit"
    OUTSIDE_PARENT = "OutsideReservation"
    BOOKED = "NodeBooked"
    RECLAIMING = "Reclaiming"
    PREEMPTING = "Preempting"
    KEPT = "KeptForEarlierWork"
    TEAM_LIMIT = "TeamLimitReached"
    TEAM_QUOTA = "TeamQuotaReached"
    TEAM_BUDGET = "TeamBudgetSpent"
    TEAM_AMBIGUOUS = "NamespaceInTwoTeams"
    TEAM_UNREADABLE = "TeamUnreadable"
    GANG_MISSING = "PodGroupMissing"
    GANG_INVALID = "PodGroupInvalid"
    GANG_INCOMPLETE = "GangIncomplete"
    GANG_TOO_LARGE = "GangTooLarge"
    GANG_NO_ROOM = "GangDoesNotFit"
    GANG_SEARCH_LIMIT = "GangSearchLimitReached"
    UNKNOWN_LEVEL = "UnknownTopologyLevel"
    OWNER_UNREADABLE = "OwnerUnreadable"
    PIPELINE_FAILED = "PipelineFailed"
    INTERNAL_ERROR = "SchedulerError"
    FILTERED = "Filtered"
    INSUFFICIENT_CPU = "InsufficientCpu"
    INSUFFICIENT_MEMORY = "InsufficientMemory"
    INSUFFICIENT_RESOURCE = "InsufficientResource"
    TOO_MANY_PODS = "TooManyPods"
    CARDS_UNAVAILABLE = "NodeCardsUnavailable"
    NODE_INSUFFICIENT_DEVICE = "NodeInsufficientDevice"
    WHOLE_CARDS_ONLY = "WholeCardsOnly"
    CARD_NOT_HEALTH = "CardNotHealth"
    CARD_CORDONED = "CardCordoned"
    CARD_TYPE_MISMATCH = "CardTypeMismatch"
    NUMA_NOT_FIT = "NumaNotFit"
    CARD_UUID_MISMATCH = "CardUuidMismatch"
    CARD_TIME_SLICING_EXHAUSTED = "CardTimeSlicingExhausted"
    EXCLUSIVE_CONFLICT = "ExclusiveDeviceAllocateConflict"
    CARD_INSUFFICIENT_MEMORY = "CardInsufficientMemory"
    CARD_INSUFFICIENT_CORE = "CardInsufficientCore"
    CARD_COMPUTE_UNITS_EXHAUSTED = "CardComputeUnitsExhausted"
    CARD_MIG_INFEASIBLE = "CardMigTopologyInfeasible"
    QUOTA = "ResourceQuotaNotFit"
    HANDOVER = "HandoverMismatch"
    CARD_BY_CLAIM_ONLY = "CardByClaimOnly"
    CARDS_PUBLISHED_TWICE = "CardsPublishedTwice"
    NO_MATCHING_DEVICE = "NoMatchingDevice"
    DEVICES_IN_USE = "DevicesInUse"
    DEVICE_TAINTED = "DeviceTainted"
    DEVICE_CAPACITY = "DeviceCapacityNotFit"
    DEVICE_CONSTRAINT = "DeviceConstraintNotMet"
    DEVICE_POOL_UNUSABLE = "DevicePoolUnusable"
    DEVICE_SELECTOR = "DeviceSelectorFailed"
    DEVICE_SEARCH_LIMIT = "DeviceSearchLimitReached"
    CLAIM_ELSEWHERE = "ClaimAllocatedElsewhere"
    CLAIM_PROMISED = "ClaimDevicesPromised"
    CLAIM_NOMINATED = "ClaimAwaitsPreemption"


ABOUT_OTHER_PODS = frozenset(
    {
        Reason.HOST_PORT,
        Reason.POD_AFFINITY,
        Reason.POD_ANTI_AFFINITY,
        Reason.TOPOLOGY_SPREAD,
        Reason.VOLUME_IN_USE,
    }
)
ABOUT_THE_TEAM = frozenset(
    {Reason.TEAM_LIMIT, Reason.TEAM_QUOTA, Reason.TEAM_BUDGET, Reason.TEAM_AMBIGUOUS, Reason.TEAM_UNREADABLE}
)
NOT_ABOUT_ROOM = ABOUT_THE_TEAM | {Reason.QUOTA, Reason.DEVICE_SELECTOR, Reason.CLAIM_NOMINATED}
"""Neither another node nor more room would help."""


class Rejection(NamedTuple):
    """One host's answer: what is wrong, and what change would put it right."""

    reason: Reason
    problem: str
    fix: str


class Obstacle(msgspec.Struct):
    reason: Reason
    problem: str
    fix: str


class RefusedGroup(msgspec.Struct, rename="camel"):
    """Hosts that give the same reasons. The words are those of `closest`, where the least has to change."""

    nodes: list[str]
    closest: str
    obstacles: list[Obstacle]


@dataclass(frozen=True)
class Refusal:
    reasons: dict[Reason, int]
    """Hosts by the first reason that they gave, commonest first."""
    filtered: NDArray[np.bool_]
    """The hosts that passed the pipeline's filter masks: on any other, more room alone is no help."""
    note: str = ""
    """Says it all, where the hosts' reasons do not."""
    member: str = ""
    """The name of the member of a gang that it is about."""

    @property
    def reason(self) -> Reason:
        return next(iter(self.reasons), Reason.NO_NODES)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {reason}" for reason, count in self.reasons.items())
        return self.note or f"0/{sum(self.reasons.values())} nodes fit: {counts or Reason.NO_NODES}"


def refusal(reason: Reason, note: str) -> Refusal:
    """One that is not about any host."""
    return Refusal({reason: 1}, np.zeros(0, np.bool_), note)
