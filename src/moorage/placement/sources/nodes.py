"""Turns a Node into a host. A node whose cards cannot be read loses its cards, and nothing else."""

from moorage.api import hami, quantity
from moorage.api.k8s.nodes import CORDON, Node
from moorage.api.v1alpha1.faults import last_failure_of
from moorage.ledger.hosts import Host
from moorage.placement.model.mig_slices import offered_slices
from moorage.placement.sources.node_kinds import recognise


def node_host(node: Node) -> Host:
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
    return Host(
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
