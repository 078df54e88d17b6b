"""What the agent tells the scheduler: the node's cards in HAMi's format, and whether it can serve them."""

from collections.abc import Collection, Sequence
from typing import Any

import msgspec

from moorage.agent.inventory import Device, Inventory
from moorage.agent.settings import AgentSettings
from moorage.api import hami
from moorage.api.hami import mig
from moorage.api.hami.vendors import NVIDIA
from moorage.api.k8s.nodes import Node
from moorage.api.v1alpha1.faults import AGENT_REPORT, AgentReport, encode_note
from moorage.api.v1alpha1.handover import AgentHandover, AgentState
from moorage.errors import InputError


def with_missing(last: Sequence[Device], now: Sequence[Device]) -> tuple[Device, ...]:
    """A card that stops answering stays listed, as unhealthy. One that was cut up anew does not."""
    order = {card: place for place, card in enumerate(dict.fromkeys(d.card for d in (*last, *now)))}
    answering = {device.card for device in now}
    return tuple(sorted((*now, *(d for d in last if d.card not in answering)), key=lambda d: order[d.card]))


def offered_devices(devices: Sequence[Device], settings: AgentSettings) -> list[Device]:
    """Without the excluded ones, and with a size for those that tell none."""
    excluded = {str(entry) for entry in settings.exclude_cards}
    return [
        device._replace(memory_mib=device.memory_mib or settings.pre_configured_device_memory)
        for device in devices
        if excluded.isdisjoint((device.id, device.card, str(device.card_index)))
    ]


def inventory_fault(offered: Sequence[Device]) -> str:
    """Why the node must stay closed, if its cards are the reason."""
    if not offered:
        return "agent.excludeCards leaves no card"
    for device in offered:
        if not device.memory_mib:
            return f"the {device.model} does not tell its memory. Set agent.preConfiguredDeviceMemory, in MiB"
    return ""


def registered_cards(
    devices: Sequence[Device], broken: Collection[str], settings: AgentSettings
) -> list[hami.RegisteredCard]:
    """A MIG instance is a card for one container, with no scaling."""
    indexes = {device.id: index for index, device in enumerate(devices)}
    return [
        hami.RegisteredCard(
            id=device.id,
            index=indexes[device.id],
            count=1 if device.profile else settings.device_split_count,
            devmem=int(device.memory_mib * (1 if device.profile else settings.device_memory_scaling)),
            devcore=int(100 * (1 if device.profile else settings.device_core_scaling)),
            type=device.model,
            numa=device.numa,
            mode=mig.MODE if device.profile else "hami-core",
            health=device.id not in broken,
        )
        for device in offered_devices(devices, settings)
    ]


def registration(cards: Sequence[hami.RegisteredCard], state: str, handover: AgentHandover) -> str:
    """Only a card can carry the agent's state, so with none there is one that takes no work."""
    listed = cards or [hami.RegisteredCard("none")]
    return hami.encode_registration(
        [msgspec.structs.replace(c, agent=state, handover=handover) for c in listed]
    )


def node_patch(node: Node, registered: str, inventory: Inventory, report: AgentReport) -> dict[str, Any]:
    """What must change in the Node; empty if nothing."""
    wanted = {hami.REGISTRATION: registered, hami.LINK_SCORES: hami.encode_links(inventory.links)}
    wanted[AGENT_REPORT] = encode_note(report)
    patch: dict[str, Any] = {}
    if not wanted.items() <= node.metadata.annotations.items():
        patch["metadata"] = {"annotations": wanted}
    if leftovers := dict.fromkeys(hami.leftover_resources(node.status.allocatable, NVIDIA)):
        patch["status"] = {"capacity": leftovers, "allocatable": leftovers}
    return patch


def cannot_start(node: Node, reason: str) -> dict[str, Any]:
    """The patch that closes a node whose agent cannot run. Its cards stay listed: pods may hold them."""
    try:
        cards = hami.decode_registration(node.metadata.annotations.get(hami.REGISTRATION, "[]"))
    except InputError:
        cards = ()
    registered = registration(cards, f"{AgentState.STOPPED}: {reason}", AgentHandover.ENV)
    return {"metadata": {"annotations": {hami.REGISTRATION: registered}}}


def without_agent(node: Node) -> dict[str, Any] | None:
    """The patch that removes a stopped agent's registration, if the node has one."""
    if f'"moorageAgent":"{AgentState.STOPPED}' not in node.metadata.annotations.get(hami.REGISTRATION, ""):
        return None
    return {"metadata": {"annotations": dict.fromkeys((hami.REGISTRATION, hami.LINK_SCORES, AGENT_REPORT))}}
