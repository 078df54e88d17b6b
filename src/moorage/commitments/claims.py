"""Turns Reservations and Hypervisors into what the ledger counts, and a planned hold back into a spec."""

import math
from collections.abc import Container

import msgspec

from moorage.api.fields import seconds
from moorage.api.k8s.pods import GPU_TOLERATION
from moorage.api.k8s.selectors import equal_to
from moorage.api.operators.hypervisors import HYPERVISORS, ZONE, Hypervisor
from moorage.api.v1alpha1.reservations import (
    HeldCard,
    ReservationSpec,
    SlotType,
    read_resources,
    written_resources,
)
from moorage.api.v1alpha1.topologies import WantedTopology
from moorage.commitments.settings import CommitmentSettings
from moorage.errors import InputError
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, CPU, MEMORY, PODS, Amounts, Share
from moorage.ledger.claims import Claim, Owner, Preemptibility, Window
from moorage.ledger.hosts import Host
from moorage.ledger.teams import Teams
from moorage.placement.model.requests import CardRequest
from moorage.placement.reservations.offers import RESERVATION, SlotTerms
from moorage.placement.sources.pods import slot_id


def team_of(teams: Teams, name: str) -> str:
    """The ledger's name for what a user wrote: a Team if there is one, and otherwise a namespace."""
    return name if name in teams or name.startswith("namespace/") else f"namespace/{name}"


def terms_of(spec: ReservationSpec, teams: Teams, settings: CommitmentSettings) -> SlotTerms:
    """For a slot on a Node."""
    gpus, card_request, resources = spec.gpus, None, spec.resources
    if gpus:
        card_request = (
            CardRequest(memory_mib=gpus.memory_mib, cores=gpus.cores or 0)
            if gpus.memory_mib
            else CardRequest(cores=100)
        )
        resources = {
            name: text for name, text in ((CPU, gpus.cpu), (MEMORY, gpus.memory)) if text is not None
        }
    amounts = dict.fromkeys(resources, 0) | read_resources(resources)
    zone = {ZONE: spec.availability_zone} if spec.availability_zone else {}
    return SlotTerms(
        commitment=spec.commitment,
        team=team_of(teams, spec.team),
        window=Window(seconds(spec.start_time, -math.inf), seconds(spec.end_time)),
        card_request=card_request,
        model=gpus.model if gpus else "",
        # A slot that stands alone has no commitment to keep its parts together, so it has none.
        per_node=((gpus.per_node or 0) if spec.commitment else gpus.count) if gpus else 0,
        resources=tuple(sorted(amounts.items())),
        node_selector=equal_to(spec.node_selector) + equal_to(zone),
        tolerations=(GPU_TOLERATION, *spec.tolerations),
        topology=spec.topology or WantedTopology(),
        lent=spec.lend,
        notice=settings.reclaim_lead_seconds,
        adopt=spec.adopt,
        pipeline=settings.gpu_pipeline(gpus.model if gpus else ""),
        priority=0 if spec.commitment else -1,
    )


def is_placed(spec: ReservationSpec) -> bool:
    """Cards on a Node count only once they have been chosen, which writes `resources.pods`."""
    return bool(spec.target_host) and (spec.gpus is None or bool(spec.cards) or PODS in spec.resources)


def node_claim(name: str, spec: ReservationSpec, terms: SlotTerms) -> Claim:
    amounts = Amounts(read_resources(spec.resources))
    amounts.cards = {card.id: Share(card.memory_mib, card.cores, 1) for card in spec.cards}
    if spec.gpus and not spec.cards:
        amounts.resources[CARDS_WITHOUT_IDS] = spec.gpus.count
    return terms.claim(slot_id(name), spec.target_host, amounts)


def holding(spec: ReservationSpec, host: str, amounts: Amounts) -> ReservationSpec:
    """`spec`, holding these amounts of that Node."""
    return msgspec.structs.replace(
        spec,
        target_host=host,
        resources=written_resources(
            {k: value for k, value in amounts.resources.items() if k != CARDS_WITHOUT_IDS}
        ),
        gpus=spec.gpus and msgspec.structs.replace(spec.gpus, count=amounts.card_count),
        cards=tuple(HeldCard(card, share.memory_mib, share.cores) for card, share in amounts.cards.items()),
    )


def hypervisor_host(name: str) -> str:
    return f"hypervisor/{name}"


def hypervisor_state(hypervisor: Hypervisor) -> tuple[Host, Claim]:
    """The host, and one claim for all its VMs. If its figures cannot be read, it offers nothing."""
    status, name = hypervisor.status, hypervisor_host(hypervisor.key)
    try:
        offered, used = (
            read_resources(status.effective_capacity or status.capacity),
            read_resources(status.allocation),
        )
    except InputError:
        offered, used = {}, {}
    owner = Owner(HYPERVISORS.name, "", hypervisor.key)
    host = Host(name, offered, labels=hypervisor.metadata.labels, kind=HYPERVISORS.name)
    return host, Claim(name, owner, name, Amounts(used))


def expected_id(name: str) -> str:
    return f"expected/{name}"


def vm_claims(name: str, spec: ReservationSpec, listed: Container[str]) -> list[Claim]:
    """What a slot on a Hypervisor blocks, where `listed` are the VMs that the host reports.

    Those are in the host's own allocation already, so the slot blocks only what they leave of it. A slot for
    VMs holds from the moment that it is placed, whatever its start.
    """
    arrived, expected = Amounts(), Amounts()
    if slot := spec.committed_resource_reservation:
        for vm, allocation in slot.allocations.items():
            (arrived if vm in listed else expected).add(Amounts(read_resources(allocation.resources)))
    flight = spec.in_flight_reservation
    claim = Claim(
        id=slot_id(name),
        owner=Owner(RESERVATION, "", name),
        host=hypervisor_host(spec.target_host),
        amounts=Amounts(read_resources(spec.resources)).beyond(arrived),
        window=Window(end=seconds(spec.end_time)),
        running=False,
        preemptibility=Preemptibility.FIXED if spec.type is SlotType.IN_FLIGHT else Preemptibility.MOVABLE,
        parent=slot_id(flight.slot) if flight and flight.slot else None,
    )
    if not expected.resources:
        return [claim]
    return [claim, msgspec.structs.replace(claim, id=expected_id(name), amounts=expected, parent=claim.id)]
