"""A claim: somebody holds part of a host for a window of time."""

import math
from collections.abc import Mapping
from enum import Enum, StrEnum, auto
from typing import NamedTuple

import msgspec

from moorage.api.k8s.pods import ContainerPort
from moorage.api.k8s.selectors import Selector, matches
from moorage.ledger.amounts import Amounts
from moorage.ledger.devices import HeldDevices

RESOURCE_CLAIM = "ResourceClaim"
"""The kind of the owner of devices that are allocated while no pod runs on them."""


class Window(NamedTuple):
    """From `start` up to, and not including, `end`; Unix seconds."""

    start: float = -math.inf
    end: float = math.inf

    def covers(self, instant: float) -> bool:
        return self.start <= instant < self.end

    def overlaps(self, other: "Window") -> bool:
        return max(self.start, other.start) < min(self.end, other.end)

    def within(self, other: "Window") -> "Window":
        return Window(max(self.start, other.start), min(self.end, other.end))


ALWAYS = Window()


class Preemptibility(StrEnum):
    FIXED = "Fixed"
    MOVABLE = "Movable"
    EVICTABLE = "Evictable"
    PROTECTED = "Sheltered"
    """Safe while its parent lasts, and evictable at any other time."""


class Owner(NamedTuple):
    """The stored object that a claim is rebuilt from."""

    kind: str
    namespace: str
    name: str

    def __str__(self) -> str:
        return f"{self.namespace}/{self.name}" if self.namespace else self.name


class HostBlock(NamedTuple):
    """While its claim lasts, the host takes no new work, or none on its cards."""

    message: str
    cards_only: bool = False


class PodTerm(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """A set of pods, and the node label whose value says what counts as near them."""

    topology_key: str
    selector: Selector
    namespaces: tuple[str, ...] = ()
    namespace_selector: Selector | None = None

    def covers(self, namespace: str, namespace_labels: Mapping[str, Mapping[str, str]]) -> bool:
        if namespace in self.namespaces:
            return True
        selector = self.namespace_selector
        return selector is not None and matches(selector, namespace_labels.get(namespace, {}))

    def selects(self, pod_info: "PodInfo", namespace_labels: Mapping[str, Mapping[str, str]]) -> bool:
        return self.covers(pod_info.namespace, namespace_labels) and matches(
            self.selector, dict(pod_info.labels)
        )


class TermKind(Enum):
    """The two ways in which a placed pod's terms bear on a newcomer."""

    REPELS = auto()
    LIKES = auto()


class PodInfo(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """What other pods' constraints can see of a pod."""

    namespace: str
    labels: tuple[tuple[str, str], ...] = ()
    ports: tuple[ContainerPort, ...] = ()
    repels: tuple[PodTerm, ...] = ()
    likes: tuple[tuple[PodTerm, int], ...] = ()
    """Weights for being near other pods; a negative one is a wish to be apart."""
    volume_claims: tuple[str, ...] = ()
    terminating: bool = False
    gang: str = ""
    """`namespace/name` of the group that it starts and is preempted with."""
    guaranteed: bool = False
    """It is labelled not preemptible."""
    tied_to_node: bool = False
    """It is a DaemonSet's or a static pod, so no replacement could run elsewhere."""

    def weighted_terms(self, kind: TermKind) -> tuple[tuple[PodTerm, int], ...]:
        return self.likes if kind is TermKind.LIKES else tuple((term, 1) for term in self.repels)


class Claim(msgspec.Struct, frozen=True, gc=False):
    id: str
    owner: Owner
    host: str
    amounts: Amounts
    window: Window = ALWAYS
    running: bool = True
    """A workload is there. The clock never ends such a claim: `window.end` is only when it should end."""
    preemptibility: Preemptibility = Preemptibility.FIXED
    parent: str | None = None
    """A claim on the same host that this one lives inside, so that the two are charged once."""
    lent: bool = False
    """Evictable work may use whatever this claim's children leave idle."""
    team: str = ""
    """Set for claims with no namespace; otherwise the owner's namespace decides."""
    priority: int = 0
    block: HostBlock | None = None
    pod_info: PodInfo | None = None
    slot_group: str = ""
    """The holds of one slot group on a host act as one parent, so a pod may span several."""
    notice: float = 0.0
    """For this many seconds before a hold starts, it takes no borrower, and those there must leave."""
    terms: object = None
    """What a movable claim needs of another host. Only placement reads it."""
    displaces: tuple[str, ...] = ()
    """For a nomination: the claims that must end before its pod can start."""
    needs_idle_cards: bool = False
    """The pod asked to start only on cards that nobody uses."""
    started: float = 0.0
    """When a pod was placed."""
    stuck_from: float = math.inf
    """From then on, a pod that is being deleted is no longer counted on to go. It still holds its room."""
    devices: tuple[HeldDevices, ...] = ()
    """The ResourceClaims whose devices are charged to it."""
    sharers: tuple[str, ...] = ()
    """The other pods on those devices, by id. The devices are free only once all of them have gone too."""

    @property
    def instants(self) -> tuple[float, float, float]:
        """When it changes by the clock alone."""
        return self.window.start, self.window.end, self.stuck_from

    @property
    def pod_key(self) -> str:
        """Of the pod that it is for. A ResourceClaim that has outlived its pod may share that name."""
        return "" if self.owner.kind == RESOURCE_CLAIM else str(self.owner)

    @property
    def family(self) -> str:
        return self.slot_group or self.id

    def imminent(self, now: float) -> bool:
        return self.window.start - self.notice <= now < self.window.start

    def lasts(self, now: float) -> Window:
        """The window that others must plan around. Nobody knows when an overdue workload will end."""
        if not self.running:
            return self.window
        return Window(-math.inf, self.window.end if self.window.end > now else math.inf)
