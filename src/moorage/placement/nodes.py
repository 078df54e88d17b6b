"""Turns a Node into a host. A node whose cards cannot be read loses its cards, and nothing else."""

from moorage.api import hami, quantity
from moorage.api.nodes import Node, Taint
from moorage.errors import InputError
from moorage.ledger.hosts import Card, Handover, Host

CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")

_MODEL_LABEL = "nvidia.com/gpu.product"
_MEMORY_LABEL = "nvidia.com/gpu.memory"
# A counted card is only ever given whole, so where its size is not published any size will do.
_NOMINAL_MEMORY_MIB = 1


def node_host(node: Node) -> Host:
    meta, allocatable = node.metadata, node.status.allocatable
    offered = quantity.amount(hami.GPU, allocatable.get(hami.GPU, "0"))
    cards: tuple[Card, ...] = ()
    links: dict[str, dict[str, int]] = {}
    handover, fault = Handover.NONE, ""
    if hami.REGISTRATION in meta.annotations:
        handover = Handover.SIMULATED if node.simulated else Handover.HAMI
        try:
            cards = _registered_cards(node)
            links = hami.decode_links(meta.annotations.get(hami.LINK_SCORES, "[]"))
        except InputError as error:
            fault = str(error)
        if not offered:
            fault = fault or f"its device plugin is not registered: allocatable {hami.GPU} is 0"
        if handover is Handover.HAMI:
            fault = fault or "it runs HAMi's device plugin, whose node lock Moorage does not take"
    elif offered:
        handover, cards = Handover.STOCK, _counted_cards(node, offered)
    taints = node.spec.taints
    return Host(
        name=meta.name,
        resources={k: quantity.amount(k, text) for k, text in allocatable.items() if k not in hami.RESOURCES},
        cards=cards,
        labels=meta.labels,
        taints=(CORDON, *taints) if node.spec.unschedulable and CORDON not in taints else taints,
        links=links,
        handover=handover,
        card_fault=fault,
    )


def _registered_cards(node: Node) -> tuple[Card, ...]:
    annotations = node.metadata.annotations
    cordoned = hami.comma_list(annotations.get(hami.CARD_CORDON, ""))
    return tuple(
        Card(
            id=card.id,
            index=card.index,
            model=card.type,
            memory_mib=card.devmem,
            cores=card.devcore,
            seats=card.count,
            numa=card.numa,
            mode=card.mode or "hami-core",
            healthy=card.health,
            cordoned=card.id in cordoned,
        )
        for card in hami.decode_registration(annotations[hami.REGISTRATION])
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
