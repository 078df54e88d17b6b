"""Turns a Node into a host. A node whose cards cannot be read loses its cards, and nothing else."""

from moorage.api import hami, mig, quantity
from moorage.api.handover import AgentState
from moorage.api.nodes import Node, Taint
from moorage.api.vendors import NVIDIA, VENDORS, Vendor
from moorage.errors import InputError, quoted
from moorage.ledger.hosts import Card, Handover, Host
from moorage.placement.slices import offered_slices

CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")

_MODEL_LABEL = "nvidia.com/gpu.product"
_MEMORY_LABEL = "nvidia.com/gpu.memory"
# A counted card is only ever given whole, so where its size is not published any size will do.
_NOMINAL_MEMORY_MIB = 1


def node_host(node: Node) -> Host:
    meta, allocatable = node.metadata, node.status.allocatable
    cards: tuple[Card, ...] = ()
    links: dict[str, dict[str, int]] = {}
    handover, fault = Handover.NONE, ""
    if registered := [vendor for vendor in VENDORS if vendor.registration in meta.annotations]:
        # A plugin that has gone leaves its registration behind.
        vendor = max(registered, key=lambda vendor: _offered(node, vendor) > 0)
        handover = Handover.SIMULATED if node.simulated else Handover.HAMI
        try:
            listed = hami.decode_registration(meta.annotations[vendor.registration], vendor)
            agent = next((card.agent for card in listed if card.agent), "")
            handover = Handover.AGENT if agent else handover
            cards = _registered_cards(node, vendor, listed)
            links = hami.decode_links(meta.annotations.get(hami.LINK_SCORES, "[]"))
            fault = _plugin_fault(node, vendor, agent)
        except InputError as error:
            fault = str(error)
    elif offered := _offered(node, NVIDIA):
        handover, cards, fault = Handover.STOCK, _counted_cards(node, offered), _plugin_fault(node, NVIDIA)
    taints = node.spec.taints
    resources = {k: quantity.amount(k, text) for k, text in allocatable.items() if k not in hami.RESOURCES}
    return Host(
        name=meta.name,
        resources=resources | offered_slices(cards),
        cards=cards,
        labels=meta.labels,
        taints=(CORDON, *taints) if node.spec.unschedulable and CORDON not in taints else taints,
        links=links,
        handover=handover,
        card_fault=fault,
    )


def _offered(node: Node, vendor: Vendor) -> int:
    return quantity.amount(vendor.count, node.status.allocatable.get(vendor.count, "0"))


def _plugin_fault(node: Node, vendor: Vendor, agent: str = "") -> str:
    """Why the kubelet would fail a GPU pod for good, if it would."""
    if agent not in ("", AgentState.READY):
        return f"its agent is not serving the kubelet: it last said {quoted(agent)}"
    if not _offered(node, vendor):
        return f"its device plugin is not registered: allocatable {vendor.count} is 0"
    if leftovers := hami.leftover_resources(node.status.allocatable, vendor):
        return (
            f"its allocatable has a leftover {leftovers[0]}: 0, for which the kubelet fails pods. "
            "Remove that key from the node's status.capacity and status.allocatable."
        )
    return ""


def _registered_cards(
    node: Node, vendor: Vendor, listed: tuple[hami.RegisteredCard, ...]
) -> tuple[Card, ...]:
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


def _counted_cards(node: Node, count: int) -> tuple[Card, ...]:
    labels = node.metadata.labels
    size = labels.get(_MEMORY_LABEL, "")
    memory_mib = int(size) if size.isascii() and size.isdigit() and len(size) < 9 else 0
    model = labels.get(_MODEL_LABEL, "NVIDIA")
    return tuple(
        Card(f"card-{index}", index, model, memory_mib or _NOMINAL_MEMORY_MIB, seats=1, mode="whole")
        for index in range(min(count, hami.MAX_CARDS_PER_NODE))
    )
