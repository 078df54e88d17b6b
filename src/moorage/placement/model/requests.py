"""What is asked of the fleet. Requests are hashable: equal ones wait together and share cached scores."""

import math
from enum import StrEnum

import msgspec

from moorage.api.hami.vendors import NVIDIA
from moorage.api.k8s.pods import PreferredNodes, Toleration
from moorage.api.k8s.selectors import NodeSelector, Selector
from moorage.api.models import is_model
from moorage.ledger.amounts import Share
from moorage.ledger.claims import PodInfo, PodTerm, Window
from moorage.ledger.hosts import PARTITIONED, WHOLE_ONLY, Card
from moorage.placement.model.device_requests import DeviceNeeds


class NodePolicy(StrEnum):
    """How hosts are ranked. `fgd` and `bestfit` are published baselines, for the simulator."""

    DEFAULT = "default"
    FGD = "fgd"
    BESTFIT = "bestfit"
    BINPACK = "binpack"
    SPREAD = "spread"


class CardPolicy(StrEnum):
    BINPACK = "binpack"
    SPREAD = "spread"
    NUMA = "numa"
    MUTEX = "mutex"
    TOPOLOGY = "topology-aware"


class Role(StrEnum):
    INIT = "init"
    SIDECAR = "sidecar"
    APP = "app"


class CardRequest(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """One container's wish: `count` distinct cards, and this much of each."""

    count: int = 1
    memory_mib: int = 0
    memory_percent: int = 100
    """Used where `memory_mib` is 0."""
    cores: int = 0
    position: int = 0
    """The container's place in the pod, init containers first."""
    role: Role = Role.APP
    is_summary: bool = False
    """It only sums up a ResourceClaim's request: the least that it could take. The allocator chooses."""

    @property
    def whole(self) -> bool:
        return not self.memory_mib and self.memory_percent == 100 and self.cores == 100

    def suits_mode_of(self, card: Card, *, counted: bool) -> bool:
        """False for a share of a card that its node gives only whole, or only as claims cut it up."""
        return self.whole or self.is_summary or not (counted or card.mode in (WHOLE_ONLY, PARTITIONED))

    def memory_on(self, card: Card) -> int:
        # A container reads a limit of 0 MiB as no limit.
        return self.memory_mib or max(1, card.memory_mib * self.memory_percent // 100)

    def share_on(self, card: Card) -> Share:
        return Share(self.memory_on(card), self.cores, 1)


class Models(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    """Which sorts of card will do. `use` and `avoid` are lower-case parts of a model's name."""

    use: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    exact: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    vendor: str = NVIDIA.word
    named: str = ""
    """Whole words of the model's name, as Moorage's own fields give them."""
    no_instances: bool = False

    def accepts(self, card: Card) -> bool:
        if card.vendor != self.vendor or (self.modes and card.mode not in self.modes):
            return False
        if self.no_instances and card.is_instance:
            return False
        if self.exact and card.model not in self.exact:
            return False
        if not is_model(card.model, self.named):
            return False
        model = card.model.lower()
        wanted = not self.use or any(part in model for part in self.use)
        return wanted and not any(part in model for part in self.avoid)


class InjectionMode(StrEnum):
    """How a pod can be told of its cards, which decides the kinds of node that it can run on."""

    ANY = "any"
    """Not a pod yet, such as a hold."""
    ENV = "env"
    """By the env that the webhook injected, which overrides whatever a device plugin says."""
    PLUGIN = "plugin"
    OWN_ENV = "own-env"
    """By the plugin, but a container's own `env` or `envFrom` could override what the plugin says."""
    UNCONFINED = "unconfined"
    """It takes whole cards but can reach all of its node's, so it must keep off nodes that share theirs."""
    NONE = "none"
    """A container asks for a share but has no count, so the kubelet would not call the plugin."""


class CardRules(msgspec.Struct, frozen=True, gc=False):
    models: Models = Models()
    use_ids: tuple[str, ...] = ()
    avoid_ids: tuple[str, ...] = ()
    numa_bind: bool = False
    policies: tuple[CardPolicy, ...] = ()
    weights: tuple[int, int, int] = (1, 1, 1)
    """How much seats, cores and memory count in a card's score."""
    injection_mode: InjectionMode = InjectionMode.ANY
    scopes: tuple[str, ...] = ()
    """The ResourceQuota scopes that the pod is in."""


class Spread(msgspec.Struct, frozen=True, gc=False):
    term: PodTerm
    max_skew: int
    required: bool
    min_domains: int = 1
    honor_affinity: bool = True
    honor_taints: bool = False


class Request(msgspec.Struct, frozen=True, cache_hash=True, gc=False):
    resources: tuple[tuple[str, int], ...] = ()
    card_requests: tuple[CardRequest, ...] = ()
    rules: CardRules = CardRules()
    policy: NodePolicy | None = None
    """None leaves the choice to the engine."""

    running: bool = True
    """True for a workload that starts now; False for a hold, which needs only to be promised."""
    start: float = -math.inf
    seconds: float = math.inf
    evictable: bool = False
    parent: str | None = None
    """A hold, or a slot group of holds, to run inside."""
    overflow: bool = False
    """With `parent`: part of the request may lie outside it."""
    host_kind: str = "Node"

    tolerations: tuple[Toleration, ...] = ()
    node_selector: Selector = ()
    node_affinity: NodeSelector | None = None
    within: Selector = ()
    """The topology domain that its gang keeps it in."""
    preferred_nodes: tuple[PreferredNodes, ...] = ()
    pod_info: PodInfo | None = None
    needs: tuple[PodTerm, ...] = ()
    spreads: tuple[Spread, ...] = ()
    owned_claims: tuple[tuple[str, str], ...] = ()
    """Ephemeral volume claims, each with the UID of the pod that must own it."""
    devices: DeviceNeeds | None = None

    @property
    def may_take_cards(self) -> bool:
        """A claim may get cards although nothing can be said of them beforehand."""
        return bool(self.card_requests or self.devices)

    @property
    def container_card_requests(self) -> tuple[CardRequest, ...]:
        """Those that containers make by their limits. A pod that has any gets no summary of its claims."""
        return () if self.card_requests and self.card_requests[0].is_summary else self.card_requests

    def window(self, now: float) -> Window:
        start = max(self.start, now)
        return Window(start, start + self.seconds)
