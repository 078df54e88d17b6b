"""The kinds of GPU node. Each is known by what it publishes, and has its own way to give cards to a pod.

docs/architecture.md says what a new kind needs.
"""

from abc import ABC, abstractmethod
from functools import lru_cache
from typing import NamedTuple

from moorage.api import hami, quantity
from moorage.api.hami import mig
from moorage.api.hami.vendors import NVIDIA, VENDORS, Vendor
from moorage.api.k8s.nodes import SIMULATED, Node
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1 import handover
from moorage.api.v1alpha1.handover import AgentHandover, AgentState
from moorage.errors import InputError, quoted
from moorage.ledger.hosts import WHOLE_ONLY, Card, Handover, Host
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import InjectionMode

USE_THE_PLUGIN = f"create the pod with the annotation {handover.CHOICE}: {handover.HandoverChoice.PLUGIN}"
_USE_THE_ENV = f"create the pod with the annotation {handover.CHOICE}: {handover.HandoverChoice.ENV}"
NO_COUNT = Rejection(
    Reason.HANDOVER,
    "a container asks for a share with no count, so the kubelet would give it no card",
    f"add {hami.GPU}, or let the webhook see the pod",
)

# GPU Feature Discovery's come first; then GKE's, Karpenter's, EKS Auto Mode's and Cluster Autoscaler's.
_MODEL_LABELS = (
    "nvidia.com/gpu.product",
    "cloud.google.com/gke-accelerator",
    "karpenter.k8s.aws/instance-gpu-name",
    "eks.amazonaws.com/instance-gpu-name",
    "k8s.amazonaws.com/accelerator",
)
_MEMORY_LABELS = (
    "nvidia.com/gpu.memory",
    "karpenter.k8s.aws/instance-gpu-memory",
    "eks.amazonaws.com/instance-gpu-memory",
)
_GKE_PARTITION = "cloud.google.com/gke-gpu-partition-size"
# A counted card is only ever given whole, so where its size is not published any size will do.
_NOMINAL_MEMORY_MIB = 1

# Each kind that is asked about a node reads the same text.
_decode_registration = lru_cache(maxsize=1)(hami.decode_registration)


class NodeCards(NamedTuple):
    cards: tuple[Card, ...] = ()
    links: dict[str, dict[str, int]] = {}
    fault: str = ""
    """Why none of the cards can be handed out, if so."""


class NodeKind(ABC):
    handover: Handover
    wants_injected_env = False
    """Whether the webhook should inject the env into a pod that could run on such a node."""

    @abstractmethod
    def recognises(self, node: Node) -> bool:
        """Asked only of a node that no earlier kind in KINDS has recognised."""

    @abstractmethod
    def inventory(self, node: Node) -> NodeCards:
        """A node whose cards cannot be read has a fault, and raises nothing."""

    @abstractmethod
    def binding_annotations(
        self, pod: Pod, node: str, allocation: hami.Allocation, vendor: Vendor, now: float
    ) -> dict[str, str]:
        """What the Binding must record, so that the node gives the pod the cards that were chosen."""

    def takes_node_lock(self, *, injected: bool) -> bool:
        """Whether a pod with cards, with or without the injected env, is bound under HAMi's node lock."""
        return False

    def rejection(self, injection_mode: InjectionMode) -> Rejection | None:
        """Why such a node could not tell a pod's containers of their cards."""
        return None

    def can_give_instances(self, injection_mode: InjectionMode) -> bool:
        """Only the plugin learns a MIG instance's id, and injected env would override what it says."""
        return injection_mode is not InjectionMode.ENV


class RegisteringNode(NodeKind):
    """Lists its cards in HAMi's registration annotation, and is told of an allocation in HAMi's too."""

    def recognises(self, node: Node) -> bool:
        return _registered_vendor(node) is not None

    def inventory(self, node: Node) -> NodeCards:
        vendor = _registered_vendor(node)
        assert vendor is not None
        annotations = node.metadata.annotations
        cards: tuple[Card, ...] = ()
        try:
            cards = _registered_cards(node, vendor)
            links = hami.decode_links(annotations.get(hami.LINK_SCORES, "[]"))
        except InputError as error:
            return NodeCards(cards, fault=str(error))
        return NodeCards(cards, links, self._fault(node, vendor))

    def binding_annotations(
        self, pod: Pod, node: str, allocation: hami.Allocation, vendor: Vendor, now: float
    ) -> dict[str, str]:
        record = hami.encode_allocation(allocation, vendor)
        injected = handover.INJECTED in pod.metadata.annotations
        locked = self.takes_node_lock(injected=injected)
        annotations = {
            hami.ASSIGNED_NODE: node,
            hami.ASSIGNED_TIME: str(int(now)),
            vendor.allocated: record,
            vendor.to_allocate: record if locked else ";" * len(allocation),
            hami.BIND_TIME: str(int(now)),
            hami.BIND_PHASE: "allocating" if locked else "success",
        }
        instances = hami.instances_in(allocation)
        if instances or mig.ALLOCATIONS in pod.metadata.annotations:
            annotations[mig.ALLOCATIONS] = mig.encode_instances(instances)
        return annotations | _for_injected_env(pod, allocation)

    def rejection(self, injection_mode: InjectionMode) -> Rejection | None:
        if injection_mode is not InjectionMode.UNCONFINED:
            return None
        problem = f"the node shares its cards, and a container is privileged or sets {handover.DEVICES}"
        return Rejection(Reason.HANDOVER, problem, "remove that, or use a node with NVIDIA's stock plugin")

    def _fault(self, node: Node, vendor: Vendor) -> str:
        return _plugin_fault(node, vendor)


class AgentNode(RegisteringNode):
    """Runs Moorage's agent, on a runtime without CDI.

    A container learns its cards from the env that the webhook injected. Without that env, the agent can tell
    which pod it is asked about only by the node lock.
    """

    handover = Handover.AGENT
    wants_injected_env = True
    _says: str = AgentHandover.ENV

    def recognises(self, node: Node) -> bool:
        card = _card_of_agent(node)
        return card is not None and card.handover == self._says

    def takes_node_lock(self, *, injected: bool) -> bool:
        return not injected

    def rejection(self, injection_mode: InjectionMode) -> Rejection | None:
        if injection_mode is not InjectionMode.OWN_ENV:
            return super().rejection(injection_mode)
        problem = "the node has no CDI, and a container's env or envFrom could override its cards or limits"
        return Rejection(Reason.HANDOVER, problem, _USE_THE_ENV)

    def _fault(self, node: Node, vendor: Vendor) -> str:
        card = _card_of_agent(node)
        if card and card.agent != AgentState.READY:
            return f"its agent is not serving the kubelet: it last said {quoted(card.agent, limit=300)}"
        return super()._fault(node, vendor)


class CdiNode(AgentNode):
    """Runs Moorage's agent, which writes each container's cards into a CDI file before it starts."""

    handover = Handover.CDI
    wants_injected_env = False
    _says = AgentHandover.CDI

    def rejection(self, injection_mode: InjectionMode) -> Rejection | None:
        # The CDI file's env beats the container's own.
        if injection_mode is InjectionMode.OWN_ENV:
            return None
        return super().rejection(injection_mode)

    def takes_node_lock(self, *, injected: bool) -> bool:
        return False


class EnvOnlyNode(AgentNode):
    """Runs an agent that names no hand-over that is known here, such as the first release's."""

    handover = Handover.ENV_ONLY

    def recognises(self, node: Node) -> bool:
        return _card_of_agent(node) is not None

    def takes_node_lock(self, *, injected: bool) -> bool:
        return False

    def rejection(self, injection_mode: InjectionMode) -> Rejection | None:
        if injection_mode not in (InjectionMode.PLUGIN, InjectionMode.OWN_ENV):
            return super().rejection(injection_mode)
        problem = "the node's agent is an old one, and the pod lacks the env that the webhook injects"
        fix = "upgrade the agent, or create the pod again in a namespace that the webhook sees"
        return Rejection(Reason.HANDOVER, problem, fix)


class SimulatedNode(RegisteringNode):
    """A node of the sandbox, which runs no container."""

    handover = Handover.SIMULATED
    wants_injected_env = True

    def recognises(self, node: Node) -> bool:
        return node.simulated and super().recognises(node)

    def can_give_instances(self, injection_mode: InjectionMode) -> bool:
        return True


class HamiNode(RegisteringNode):
    """Runs HAMi's device plugin, which serves the pod that the node lock names."""

    handover = Handover.HAMI

    def takes_node_lock(self, *, injected: bool) -> bool:
        return True

    def inventory(self, node: Node) -> NodeCards:
        found = super().inventory(node)
        if not found.fault and found.cards and all(card.profiles == () for card in found.cards):
            fault = (
                "its cards are in MIG mode and list no migProfiles: upgrade HAMi's plugin to 2.10 or later"
            )
            return found._replace(fault=fault)
        return found


class StockNode(NodeKind):
    """Runs NVIDIA's own device plugin. Its cards are only counted, and the kubelet chooses among them."""

    handover = Handover.STOCK

    def recognises(self, node: Node) -> bool:
        return _offered(node, NVIDIA) > 0

    def inventory(self, node: Node) -> NodeCards:
        size = _first_label(node, _MEMORY_LABELS)
        memory_mib = int(size) if size.isascii() and size.isdigit() and len(size) < 9 else 0
        model = _stock_model(node)
        cards = tuple(
            Card(f"card-{index}", index, model, memory_mib or _NOMINAL_MEMORY_MIB, seats=1, mode=WHOLE_ONLY)
            for index in range(min(_offered(node, NVIDIA), hami.MAX_CARDS_PER_NODE))
        )
        return NodeCards(cards, fault=_plugin_fault(node, NVIDIA))

    def binding_annotations(
        self, pod: Pod, node: str, allocation: hami.Allocation, vendor: Vendor, now: float
    ) -> dict[str, str]:
        return _without_copied_allocation(pod)

    def rejection(self, injection_mode: InjectionMode) -> Rejection | None:
        if injection_mode is not InjectionMode.ENV:
            return None
        problem = "the env that the webhook injected would hide the cards that NVIDIA's stock plugin gives"
        return Rejection(Reason.HANDOVER, problem, USE_THE_PLUGIN)


class PlainNode(NodeKind):
    """Has no cards."""

    handover = Handover.NONE

    def recognises(self, node: Node) -> bool:
        return True

    def inventory(self, node: Node) -> NodeCards:
        return NodeCards()

    def binding_annotations(
        self, pod: Pod, node: str, allocation: hami.Allocation, vendor: Vendor, now: float
    ) -> dict[str, str]:
        return {}


class DraNode(PlainNode):
    """Has a DRA driver for its cards, and no device plugin. Its ResourceSlices show that, and not its Node.

    A pod that asks for cards by its limits gets a ResourceClaim, which is the record of its allocation.
    """

    handover = Handover.DRA

    def binding_annotations(
        self, pod: Pod, node: str, allocation: hami.Allocation, vendor: Vendor, now: float
    ) -> dict[str, str]:
        return _without_copied_allocation(pod) | _for_injected_env(pod, allocation)


KINDS = (CdiNode(), AgentNode(), EnvOnlyNode(), SimulatedNode(), HamiNode(), StockNode(), PlainNode())
_BY_HANDOVER = {kind.handover: kind for kind in (*KINDS, DraNode())}


def recognise(node: Node) -> NodeKind:
    return next(kind for kind in KINDS if kind.recognises(node))


def kind_of(host: Host) -> NodeKind:
    return _BY_HANDOVER[host.handover]


def handover_rejection(host: Host, injection_mode: InjectionMode) -> Rejection | None:
    """Whether the node could tell the pod's containers of their cards."""
    if injection_mode is InjectionMode.ANY or host.labels.get(SIMULATED) == "true":
        return None
    if injection_mode is InjectionMode.NONE and host.cards:
        return NO_COUNT
    return kind_of(host).rejection(injection_mode)


def _for_injected_env(pod: Pod, allocation: hami.Allocation) -> dict[str, str]:
    annotations: dict[str, str] = {}
    if handover.INJECTED in pod.metadata.annotations:
        for container, grants in zip(pod.all_containers, allocation, strict=True):
            annotations |= handover.container_annotations(container.name, grants)
    return annotations


def _without_copied_allocation(pod: Pod) -> dict[str, str]:
    """A manifest copied from a running pod brings that pod's allocation along, which must not count."""
    return {hami.ASSIGNED_NODE: ""} if hami.ASSIGNED_NODE in pod.metadata.annotations else {}


def _first_label(node: Node, keys: tuple[str, ...]) -> str:
    return next(filter(None, map(node.metadata.labels.get, keys)), "")


def _stock_model(node: Node) -> str:
    """Named as GPU Feature Discovery would: with the maker, and with the profile of a MIG instance."""
    labels = node.metadata.labels
    if product := labels.get(_MODEL_LABELS[0]):
        return product
    name = _first_label(node, _MODEL_LABELS).upper().removeprefix("NVIDIA").strip("-")
    partition = labels.get(_GKE_PARTITION)
    return "-".join(filter(None, ("NVIDIA", name, partition and f"MIG-{partition}")))


def _registered_vendor(node: Node) -> Vendor | None:
    registered = [vendor for vendor in VENDORS if vendor.registration in node.metadata.annotations]
    # A plugin that has gone leaves its registration behind.
    return max(registered, key=lambda vendor: _offered(node, vendor) > 0, default=None)


def _card_of_agent(node: Node) -> hami.RegisteredCard | None:
    """None unless the agent wrote the node's registration."""
    vendor = _registered_vendor(node)
    if vendor is None:
        return None
    try:
        listed = _decode_registration(node.metadata.annotations[vendor.registration], vendor)
    except InputError:
        return None
    return next((card for card in listed if card.agent), None)


def _offered(node: Node, vendor: Vendor) -> int:
    return quantity.amount(vendor.count, node.status.allocatable.get(vendor.count, "0"))


def _plugin_fault(node: Node, vendor: Vendor) -> str:
    """Why the kubelet would fail a GPU pod for good, if it would."""
    if not _offered(node, vendor):
        return f"its device plugin is not registered: allocatable {vendor.count} is 0"
    if leftovers := hami.leftover_resources(node.status.allocatable, vendor):
        return (
            f"its allocatable has a leftover {leftovers[0]}: 0, for which the kubelet fails pods. "
            "Remove that key from the node's status.capacity and status.allocatable."
        )
    return ""


def _registered_cards(node: Node, vendor: Vendor) -> tuple[Card, ...]:
    listed = _decode_registration(node.metadata.annotations[vendor.registration], vendor)
    cordoned = hami.comma_list(node.metadata.annotations.get(hami.CARD_CORDON, ""))
    return tuple(
        Card(
            id=card.id,
            index=card.index,
            model=card.type,
            memory_mib=card.devmem or (0 if vendor.memory else _NOMINAL_MEMORY_MIB),
            cores=card.most_cores,
            seats=card.count,
            numa=card.numa,
            mode=card.mode or "hami-core",
            healthy=card.health,
            cordoned=card.id in cordoned,
            vendor=vendor.word,
            # The agent lists the instances that exist, each as a card of its own.
            profiles=(card.profiles or ()) if card.mode == mig.MODE and not card.agent else None,
        )
        for card in listed
    )
