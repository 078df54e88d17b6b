"""What a host offers."""

import math
from enum import StrEnum

import msgspec

from moorage.api.hami import mig
from moorage.api.hami.mig import Profile
from moorage.api.hami.vendors import NVIDIA
from moorage.api.k8s.nodes import Taint
from moorage.ledger.amounts import Share
from moorage.ledger.card_fit import share_verdict
from moorage.ledger.devices import DevicePool

WHOLE_ONLY = "whole"
"""The mode of a card that its node cannot share."""
PARTITIONED = "partitioned"
"""The mode of a card that a DRA driver cuts into MIG devices on demand."""


class Handover(StrEnum):
    """How a node gives cards to a container. Nodes are told apart by what they publish."""

    NONE = "none"
    STOCK = "stock"
    HAMI = "hami"
    AGENT = "agent"
    CDI = "cdi"
    ENV_ONLY = "env-only"
    SIMULATED = "simulated"
    DRA = "dra"

    @property
    def plugin(self) -> "Handover":
        """What serves the cards to the kubelet. Moorage's agent has three ways to hand them over."""
        return Handover.AGENT if self in (Handover.CDI, Handover.ENV_ONLY) else self


class Card(msgspec.Struct, frozen=True, gc=False):
    id: str
    index: int
    model: str
    memory_mib: int
    cores: int = 100
    seats: int = 10
    numa: int = 0
    mode: str = "hami-core"
    healthy: bool = True
    cordoned: bool = False
    vendor: str = NVIDIA.word
    profiles: tuple[Profile, ...] | None = None
    """Set for a card in dynamic MIG mode, which is handed out only by these."""
    is_only_tainted: bool = False
    """It is cordoned for its DRA device's taints alone, which a claim may tolerate."""
    by_claim_only: bool = False
    """A DRA driver publishes it, on a node whose device plugin does not."""

    @property
    def whole(self) -> Share:
        return Share(self.memory_mib, self.cores, self.seats)

    @property
    def is_instance(self) -> bool:
        """Whether it is a MIG instance that exists, and is offered as a card of its own."""
        return (self.mode == mig.MODE and self.profiles is None) or "-MIG-" in self.model

    def verdict(self, used: Share, wanted: Share) -> int:
        """`card_fit.FITS`, or why `wanted` does not fit beside `used`."""
        return share_verdict(
            self.cores,
            self.seats,
            self.memory_mib - used.memory_mib,
            self.cores - used.cores,
            self.seats - used.seats,
            *wanted,
        )

    def fraction(self, share: Share) -> float:
        """How many cards `share` counts as: the larger of its parts of the memory and of the cores."""
        return max(share.memory_mib / (self.memory_mib or 1), share.cores / (self.cores or 100))


class Host(msgspec.Struct, frozen=True, gc=False):
    name: str
    resources: dict[str, int] = {}
    cards: tuple[Card, ...] = ()
    labels: dict[str, str] = {}
    taints: tuple[Taint, ...] = ()
    links: dict[str, dict[str, int]] = {}
    handover: Handover = Handover.NONE
    card_fault: str = ""
    """Why none of this host's cards can be handed out, if so."""
    kind: str = "Node"
    failed_at: float = -math.inf
    """When a fault last took it, or one of its cards, out of use."""
    pools: tuple[DevicePool, ...] = ()
    """Of the DRA devices that are this node's alone."""

    @property
    def bare_name(self) -> str:
        """The object's name. Hosts that are not Nodes have a prefix, since a Node may share their name."""
        return self.name.rpartition("/")[2]

    @property
    def counted(self) -> bool:
        """Whether its cards are only counted: the kubelet chooses which, and gives them whole."""
        return self.handover is Handover.STOCK
