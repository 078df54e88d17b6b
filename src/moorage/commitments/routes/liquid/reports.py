"""Capacity and usage, as Limes asks for them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from moorage.api.fields import seconds
from moorage.api.models import is_model
from moorage.api.operators.hypervisors import ZONE
from moorage.api.v1alpha1.commitments import ResourceType
from moorage.api.v1alpha1.flavors import Flavor, FlavorGroup, GroupGpus
from moorage.api.v1alpha1.reservations import Gpus, ReservationSpec
from moorage.commitments.claims import team_of
from moorage.commitments.decisions.nova.quota import quota_name
from moorage.commitments.decisions.nova.ranking import group_hosts
from moorage.commitments.decisions.vm_slots import amount_of
from moorage.commitments.routes.liquid.catalogue import Measure, Resource
from moorage.commitments.state import CommitmentsState, Server
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, CPU, MEMORY
from moorage.ledger.claims import Claim, Window
from moorage.placement.model.pausable import Steps
from moorage.placement.reservations.holds import available

# Some flavors give this much of their memory to the video device.
_VIDEO_MIB = 16


def _measured(resource: Resource, flavors: Mapping[tuple[int, int], int]) -> int:
    """The amount of a resource in so many VMs of each (vCPUs, MiB), in the unit that `/info` declares."""

    def each(vcpus: int, mib: int) -> int:
        if resource.measure is Measure.RAM:
            return mib + _VIDEO_MIB if (mib + _VIDEO_MIB) % 1024 == 0 else mib
        return vcpus if resource.measure is Measure.CORES else 1

    total = sum(each(*size) * count for size, count in flavors.items())
    return total // (1024 * resource.unit_gib) if resource.measure is Measure.RAM else total


def _sizes(servers: Iterable[Server]) -> Counter[tuple[int, int]]:
    return Counter((server.flavor.vcpus, server.flavor.memory_mib) for server in servers)


def _of_group(servers: Iterable[Server], group: FlavorGroup, zone: str) -> list[Server]:
    names = {flavor.name for flavor in group.spec.flavors}
    return [s for s in servers if s.zone == zone and (s.flavor.group == group.name or s.flavor.name in names)]


def deal(
    free: Mapping[str, tuple[int, int]], groups: Mapping[str, tuple[Flavor, Sequence[str]]]
) -> Steps[dict[str, int]]:
    """How many of its smallest flavor each group gets of the hosts' free (millicores, bytes).

    A host that several groups could use is dealt out in rounds, so that no room is reported twice.
    """
    names = sorted(free)
    cpu, memory = (np.array([free[name][part] for name in names], np.int64) for part in (0, 1))
    allowed = {group: np.isin(names, list(hosts)) for group, (_, hosts) in groups.items()}
    shared = np.sum(list(allowed.values()), axis=0) > 1
    needs = {group: (flavor.amounts[CPU], flavor.amounts[MEMORY]) for group, (flavor, _) in groups.items()}
    counts = {
        g: int(np.minimum(cpu // c, memory // m)[allowed[g] & ~shared].sum()) for g, (c, m) in needs.items()
    }
    playing = sorted(groups, key=lambda g: (len(groups[g][1]), -needs[g][1], -needs[g][0], g))
    while playing:
        for group in list(playing):
            need_cpu, need_memory = needs[group]
            rows = (allowed[group] & shared & (cpu >= need_cpu) & (memory >= need_memory)).nonzero()[0]
            if not rows.size:
                playing.remove(group)
                continue
            row = rows[np.lexsort((cpu[rows], memory[rows], memory[rows] % need_memory))[0]]
            cpu[row], memory[row] = cpu[row] - need_cpu, memory[row] - need_memory
            counts[group] += 1
        yield
    return counts


def _spare_instances(
    state: CommitmentsState, groups: Iterable[FlavorGroup], zone: str
) -> Steps[dict[str, int]]:
    free, wants = {}, {}
    for group in groups:
        host_states = group_hosts(state, group, zone)
        wants[group.name] = (group.flavors[-1], [host_state.host.name for host_state in host_states])
        for host_state in host_states:
            offered, used = host_state.host.resources, host_state.occupied(state.now).resources
            cpu, memory = (max(offered.get(name, 0) - used.get(name, 0), 0) for name in (CPU, MEMORY))
            free[host_state.host.name] = (cpu, memory)
        yield
    return (yield from deal(free, wants)) if free else dict.fromkeys(wants, 0)


def _cards_used(state: CommitmentsState, claims: Iterable[Claim], gpus: GroupGpus, zone: str) -> int:
    """Shares count as fractions, and the sum is rounded up."""
    used = 0.0
    for claim in claims:
        host_state = state.ledger.host_state(claim.host)
        if claim.running and host_state and host_state.host.labels.get(ZONE) == zone:
            cards = [card for card in host_state.host.cards if is_model(card.model, gpus.model)]
            used += sum(
                card.fraction(claim.amounts.cards[card.id])
                for card in cards
                if card.id in claim.amounts.cards
            )
            used += claim.amounts.resources.get(CARDS_WITHOUT_IDS, 0) if cards else 0
    return math.ceil(round(used, 6))


def capacity(
    state: CommitmentsState, catalogue: dict[str, Resource], zones: Sequence[str]
) -> Steps[dict[str, object]]:
    """What runs, and the free room that nobody has reserved."""
    wanted = {name: resource for name, resource in catalogue.items() if resource.settings.has_capacity}
    report: dict[str, dict[str, object]] = {name: {} for name in wanted}
    servers, groups = (
        state.servers().values(),
        [group for group in state.groups().values() if group.spec.flavors],
    )
    for zone in zones:
        spare = yield from _spare_instances(state, groups, zone)
        for name, resource in wanted.items():
            if resource.measure is Measure.GPUS and (gpus := resource.group.spec.gpus):
                probe = ReservationSpec(
                    commitment=name, availability_zone=zone, gpus=Gpus(1, gpus.model, gpus.per_node)
                )
                (free,) = yield from available(state.engine, state.ledger, state.terms(probe), [Window()])
                # The cards of pods that can be evicted are among the free ones already.
                claims = list(state.ledger.claims.values())
                used = _cards_used(state, claims, gpus, zone)
                firm = (
                    c
                    for c in claims
                    if (a := state.ledger.host_state(c.host)) and not a.borrows(c, state.now)
                )
                total = max(used, _cards_used(state, firm, gpus, zone) + free)
            else:
                smallest = resource.group.flavors[-1]
                used = _measured(resource, _sizes(_of_group(servers, resource.group, zone)))
                total = used + _measured(
                    resource, {(smallest.vcpus, smallest.memory_mib): spare[resource.group.name]}
                )
            report[name][zone] = {"capacity": total, "usage": used}
    return {name: {"perAZ": by_zone} for name, by_zone in report.items()}


def billed(
    state: CommitmentsState, project: str, group: str, zone: str, servers: Iterable[Server]
) -> dict[str, str | None]:
    """The commitment that pays for each VM. It has nothing to do with the slot that the VM is in."""
    specs = (commitment.status.accepted_spec for commitment in state.commitments.values())
    paying = [
        spec
        for spec in filter(None, specs)
        if (spec.owner, spec.flavor_group_name, spec.availability_zone) == (project, group, zone)
        and spec.resource_type is ResourceType.MEMORY
        and spec.holds(state.now)
        and seconds(spec.start, 0) <= state.now
    ]
    paying.sort(key=lambda spec: (seconds(spec.start, 0), -amount_of(spec), spec.commitment_uuid))
    room, payers = [amount_of(spec) for spec in paying], {}
    for server in sorted(servers, key=lambda s: (s.created, -s.flavor.memory_mib, s.id)):
        index = next((i for i, mib in enumerate(room) if mib >= server.flavor.memory_mib), None)
        payers[server.id] = None if index is None else paying[index].commitment_uuid or None
        if index is not None:
            room[index] -= server.flavor.memory_mib
    return payers


def _subresource(server: Server, commitment: str | None) -> dict[str, object]:
    flavor = server.flavor
    size = {
        "name": flavor.name,
        "vcpu": flavor.vcpus,
        "ram_mib": flavor.memory_mib,
        "disk_gib": flavor.disk_gib,
    }
    attributes = {
        "status": server.status,
        "os_type": server.os_type,
        "commitment_id": commitment,
        "flavor": size,
    }
    return {"id": server.id, "name": server.name, "attributes": attributes}


def usage(
    state: CommitmentsState, catalogue: dict[str, Resource], project: str, zones: Sequence[str]
) -> dict[str, object]:
    servers = sorted((s for s in state.servers().values() if s.project == project), key=lambda s: s.id)
    stored = state.quotas.get(quota_name(project))

    def in_zone(resource: Resource, zone: str) -> dict[str, object]:
        report: dict[str, object] = {}
        if resource.measure is Measure.GPUS and (gpus := resource.group.spec.gpus):
            claims = state.ledger.claims_of(team_of(state.ledger.teams, project))
            report["usage"] = _cards_used(state, claims, gpus, zone)
        else:
            own = _of_group(servers, resource.group, zone)
            report["usage"] = _measured(resource, _sizes(own))
            if resource.measure is Measure.INSTANCES and own:
                payers = billed(state, project, resource.group.name, zone, own)
                report["subresources"] = [_subresource(server, payers[server.id]) for server in own]
        if resource.settings.has_quota:
            report["quota"] = stored.spec.quota.get(resource.name, {}).get(zone, -1) if stored else -1
        return report

    return {
        name: {"forbidden": False, "perAZ": {zone: in_zone(resource, zone) for zone in zones}}
        for name, resource in catalogue.items()
    }
