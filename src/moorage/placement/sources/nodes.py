"""Turns a Node into a host. A node whose cards cannot be read loses its cards, and nothing else."""

from msgspec.structs import replace

from moorage.api import hami, quantity
from moorage.api.hami.vendors import VENDORS
from moorage.api.k8s.nodes import CORDON, Node
from moorage.api.v1alpha1.faults import last_failure_of
from moorage.ledger.devices import DevicePool
from moorage.ledger.hosts import Card, Handover, Host
from moorage.placement.model.mig_slices import offered_slices
from moorage.placement.sources.gpu_drivers import pool_cards
from moorage.placement.sources.node_kinds import recognise


def node_host(node: Node, pools: tuple[DevicePool, ...] = ()) -> Host:
    """`pools` are those of the DRA devices that are the node's alone."""
    kind = recognise(node)
    inventory = kind.inventory(node)
    resources = {
        name: quantity.amount(name, text)
        for name, text in node.status.allocatable.items()
        if name not in hami.RESOURCES
    }
    taints = node.spec.taints
    if node.spec.unschedulable and CORDON not in taints:
        taints = (CORDON, *taints)
    host = Host(
        name=node.metadata.name,
        resources=resources | offered_slices(inventory.cards),
        cards=inventory.cards,
        labels=node.metadata.labels,
        taints=taints,
        links=inventory.links,
        handover=kind.handover,
        card_fault=inventory.fault,
        failed_at=last_failure_of(node),
    )
    return _with_devices(host, node, pools) if pools else host


def _with_devices(host: Host, node: Node, pools: tuple[DevicePool, ...]) -> Host:
    offered = {name: amount for pool in pools for name, amount in pool.offered().items()}
    host = replace(host, resources=host.resources | offered, pools=pools)
    published = pool_cards(pools)
    if not published:
        return host
    if _has_device_plugin(node):
        return replace(host, cards=_counted_once(host, published))
    cordoned = hami.comma_list(node.metadata.annotations.get(hami.CARD_CORDON, ""))
    cards = tuple(
        replace(card, cordoned=True, is_only_tainted=False) if card.id in cordoned else card
        for card in published
    )
    return replace(host, cards=cards, handover=Handover.DRA, card_fault=_drivers_fault(pools))


def _drivers_fault(pools: tuple[DevicePool, ...]) -> str:
    with_cards = [pool for pool in pools if pool.has_cards]
    return (
        f"pool {with_cards[0].key} {with_cards[0].problem}" if all(one.problem for one in with_cards) else ""
    )


def _has_device_plugin(node: Node) -> bool:
    allocatable = node.status.allocatable
    return any(quantity.amount(vendor.count, allocatable.get(vendor.count, "0")) for vendor in VENDORS)


def _counted_once(host: Host, published: list[Card]) -> tuple[Card, ...]:
    """The plugin's cards, and after them any that only a DRA driver has."""
    cards = list(host.cards)
    if host.counted:
        # The stock plugin does not say which cards it has, so they are taken to be the driver's.
        for index, card in enumerate(published[: len(cards)]):
            cards[index] = replace(cards[index], id=card.id, memory_mib=card.memory_mib)
    known = {card.id for card in cards}
    first_index = max((card.index for card in cards), default=-1) + 1
    others = (card for card in published if card.id not in known)
    cards += (
        replace(card, index=index, by_claim_only=True) for index, card in enumerate(others, first_index)
    )
    return tuple(cards)
