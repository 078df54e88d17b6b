"""Slots for VMs, and the LIQUID API's decisions about them."""

import msgspec
import pytest
from msgspec.structs import replace

from moorage.api.meta import moment
from moorage.api.v1alpha1.commitments import Commitment
from moorage.api.v1alpha1.reservations import Allocation, Reservation
from moorage.commitments.decisions.draft import RejectionError
from moorage.commitments.decisions.lifecycle import lifecycle_step, to_unplace
from moorage.commitments.decisions.status import commitment_status, slot_status
from moorage.commitments.routes.liquid import changes, reports
from moorage.commitments.routes.liquid.catalogue import describe, resources
from moorage.commitments.routes.liquid.wire import ChangeRequest, ResourceChange
from moorage.commitments.settings import CommitmentSettings
from moorage.commitments.state import Server
from moorage.errors import InputError
from moorage.placement.model.pausable import finish
from tests.support.builders import node
from tests.support.promises import (
    ZONE,
    World,
    change_request,
    custom,
    flavor_group,
    hypervisor,
    item,
    resource_change,
    stamp,
    uuid,
    vm_commitment,
)


@pytest.fixture
def world():
    return World().add(flavor_group(), hypervisor("h1"))


def sizes(slots):
    return [int(size.removesuffix("Gi")) for _, size in slots]


def amend(world, name, *, allocations=None, **fields):
    slot = world.state.slots[name]
    if allocations is not None:
        held = {
            vm: Allocation(moment(0), {"cpu": gib // 4, "memory": f"{gib}Gi"})
            for vm, gib in allocations.items()
        }
        fields["committed_resource_reservation"] = replace(
            slot.committed_resource_reservation, allocations=held
        )
    world.state.put_slot(name, replace(slot, **fields))


def stored(world, name, status=None):
    manifest = {"metadata": {"name": name}, "spec": world.state.slots[name], "status": status or {}}
    return msgspec.convert(msgspec.to_builtins(manifest), Reservation)


def send(world, request):
    request = msgspec.convert(request, ChangeRequest)
    world.carry_out(changes.desired_specs(world.state, request, resources(world.state)))


def server(world, vm, gib, host="h1", created=0):
    flavor = next(f for f in world.state.groups()["g1"].flavors if f.memory_mib == gib * 1024)
    world.state.inventory[vm] = Server(vm, "p1", flavor, host, "az-a", moment(created))


def test_memory_is_cut_into_the_largest_flavors_and_a_shrink_only_cuts_back(world):
    assert sizes(world.book(vm_commitment("x", 60))) == [32, 16, 8, 4]
    assert sizes(world.book(vm_commitment("x", 76))) == [32, 16, 8, 4, 16]
    world.add(hypervisor("h1", used=(64, 256)))
    assert sizes(world.book(vm_commitment("x", 50))) == [32, 16, 2]


def test_a_shrink_removes_unplaced_empty_slots_then_placed_empty_ones_and_occupied_ones_last(world):
    world.add(flavor_group(sizes=(8,)))
    world.book(vm_commitment("x", 24))
    world.add(hypervisor("h1", used=(62, 248)))
    amend(world, "x-0", target_host="", allocations={"vm": 8})
    amend(world, "x-2", target_host="")

    world.book(vm_commitment("x", 16))
    assert sorted(world.state.slots) == ["x-0", "x-1"]
    world.book(vm_commitment("x", 8))
    assert list(world.state.slots) == ["x-0"]


def test_a_batch_that_does_not_fit_says_how_many_slots_would(world):
    world.add(hypervisor("h1", gib=64))

    with pytest.raises(
        RejectionError, match=r"^insufficient capacity: 2/3 reservation slots could be placed$"
    ):
        world.book(vm_commitment("x", 96))
    with pytest.raises(RejectionError, match=r"spec\.amount: .* 1500 slots"):
        world.book(vm_commitment("x", 10**6))
    assert not world.state.slots


def test_cores_are_only_arithmetic(world):
    world.book(vm_commitment("x", 0, resourceType="cores", amount=60))

    with pytest.raises(RejectionError, match="4 of 5 cores"):
        world.book(vm_commitment("y", 0, resourceType="cores", amount=5))
    assert world.book(vm_commitment("x", 0, resourceType="cores", amount=64)) == []


@pytest.mark.parametrize(
    ("confirmed", "expected", "blocked"), [(0, 0, 32), (8, 0, 24), (8, 8, 24), (40, 0, 0), (0, 40, 40)]
)
def test_a_slot_blocks_what_its_vms_leave_of_it(world, confirmed, expected, blocked):
    world.book(vm_commitment("x", 32))
    world.add(hypervisor("h1", vms=["here"]))
    amend(world, "x-0", allocations={"here": confirmed, "coming": expected})

    assert world.ledger.host_state("hypervisor/h1").occupied(0).resources.get("memory", 0) == blocked << 30


def test_a_slot_drops_a_vm_that_vanishes_or_never_comes_and_follows_one_that_moves(world):
    world.book(vm_commitment("x", 32))
    amend(world, "x-0", allocations={"vm": 8})
    confirmed = {"committedResourceReservation": {"allocations": {"vm": "h1"}}}

    def left(status=None):
        writes = lifecycle_step(world.state, stored(world, "x-0", status)).writes
        return writes and (
            writes["x-0"].target_host,
            list(writes["x-0"].committed_resource_reservation.allocations),
        )

    assert (left(), left(confirmed)) == ({}, ("h1", []))
    world.ledger.advance(900)
    assert left() == ("h1", [])
    world.add(hypervisor("h2", vms=["vm"], used=(2, 8)))
    assert left(confirmed) == ("h2", ["vm"])
    world.add(hypervisor("h2", vms=["vm"], used=(2, 250)))
    assert left(confirmed) == ("h1", [])


def test_an_over_subscribed_host_loses_its_smallest_empty_slot(world):
    world.book(vm_commitment("x", 56))
    amend(world, "x-2", allocations={"vm": 4})
    assert to_unplace(world.state, "h1") == {}

    world.add(hypervisor("h1", used=(0, 210)))
    assert list(to_unplace(world.state, "h1")) == ["x-1"]


def test_running_vms_can_be_wrapped_where_they_are():
    world = World(enablePaygPreAllocation=True).add(
        flavor_group(), hypervisor("h1", gib=16, used=(4, 16), vms=["vm"])
    )
    server(world, "vm", 16)

    assert world.book(vm_commitment("x", 16)) == [("h1", "16Gi")]
    assert slot_status(world.state, stored(world, "x-0")).conditions[0].reason == "PreAllocated"


def test_a_commitment_is_reported_from_its_slots_as_they_are_now_whatever_their_status_says(world):
    world.book(vm_commitment("x", 40))
    commitment = msgspec.convert(vm_commitment("x", 40), Commitment)
    amend(world, "x-1", target_host="")
    ready = {"conditions": [{"type": "Ready", "status": "True", "reason": "ReservationActive"}]}

    assert slot_status(world.state, stored(world, "x-1", ready)).conditions[0].status == "False"
    status = commitment_status(world.state, commitment, commitment.spec)
    assert (status.conditions[0].reason, status.short) == ("Reserving", 8192)


@pytest.mark.parametrize(
    ("named", "chosen"),
    [({"g1": "exact", "*": "any"}, "exact"), ({"g2": "x", "*": "any"}, "any"), ({"g2": "x"}, "usual")],
)
def test_a_pipeline_is_chosen_by_exact_group_then_star_then_default(named, chosen):
    settings = CommitmentSettings(flavor_group_pipelines=named, pipeline_default="usual")
    for_gpus = CommitmentSettings(gpu_pipelines=named, gpu_pipeline_default="usual")

    assert settings.vm_pipeline("g1") == for_gpus.gpu_pipeline("g1") == chosen


@pytest.mark.parametrize(
    ("change", "must_ask"),
    [
        (resource_change(item(1, 7)), True),
        (resource_change(item(1, 7, new="planned")), False),
        (resource_change(item(1, 7, "confirmed", "expired"), before=7), False),
        (resource_change(item(1, 7, "confirmed", None), before=7), False),
        (resource_change(item(1, 7, "guaranteed")) | {"totalGuaranteedBefore": 7}, False),
        (resource_change(item(1, 7, "confirmed", oldExpiresAt=stamp(9)), before=7), True),
        (resource_change(item(1, 7, "confirmed", "superseded"), item(2, 3), item(3, 4), before=7), False),
    ],
)
def test_limes_asks_only_when_it_wants_more(change, must_ask):
    assert changes.needs_confirmation(msgspec.convert(change, ResourceChange)) is must_ask


@pytest.mark.parametrize(("source", "target"), [("p1", "p2"), ("p2", "p1")])
def test_a_move_and_a_split_keep_their_hosts_when_no_other_has_room(world, source, target):
    world.add(hypervisor("h1", gib=40))
    send(world, change_request(0, **{source: resource_change(item(1, 40))}))

    gone, come = resource_change(item(1, 40, "confirmed", None), before=40), resource_change(item(1, 40))
    send(world, change_request(0, **{source: gone, target: come}))
    assert [s.committed_resource_reservation.project_id for s in world.state.slots.values()] == [target] * 2

    parts = resource_change(item(1, 40, "confirmed", "superseded"), item(2, 12), item(3, 28), before=40)
    send(world, change_request(0, **{target: parts}))
    assert [sum(sizes(world.slots(f"commitment-{uuid(n)}"))) for n in (1, 2, 3)] == [0, 12, 28]
    assert {slot.target_host for slot in world.state.slots.values()} == {"h1"}


def test_a_split_supersedes_even_when_its_parts_come_first(world):
    world.add(hypervisor("h1", gib=8))
    send(world, change_request(0, p1=resource_change(item(9, 8))))

    send(
        world,
        change_request(
            0, p1=resource_change(item(1, 4), item(2, 4), item(9, 8, "confirmed", "superseded"), before=8)
        ),
    )
    assert [world.slots(f"commitment-{uuid(n)}") for n in (1, 2)] == [[("h1", "4Gi")]] * 2


@pytest.mark.parametrize(
    ("bad", "field"),
    [
        *(
            ({"uuid": text}, "uuid")
            for text in ("ABCDEF", "abc-1", "", uuid(1) + "0", uuid(10).upper(), uuid(1) + "\n")
        ),
        ({"amount": 0}, "amount"),
        ({"amount": 2**62}, "amount"),
        ({"confirmBy": "2100-01-01T00:00:00Z"}, "expiresAt"),
        ({"expiresAt": "9999-12-31T23:59:59-10:00"}, "expiresAt"),
    ],
)
def test_a_bad_entry_is_refused_by_field_with_its_whole_batch(world, bad, field):
    with pytest.raises(InputError, match=rf"commitments\[1\]\.{field}"):
        send(world, change_request(0, p1=resource_change(item(2, 8), item(1, 8) | bad)))
    assert not world.state.slots


def test_capacity_is_the_least_over_every_dimension_after_what_slots_hold():
    world = World().add(flavor_group(sizes=(16,)), hypervisor("h1", cpu=16, gib=256))
    world.book(vm_commitment("x", 32))

    report = finish(reports.capacity(world.state, resources(world.state), ["az-a", "az-b"]))
    assert report["hw_version_g1_instances"]["perAZ"] == {
        "az-a": {"capacity": 2, "usage": 0},
        "az-b": {"capacity": 0, "usage": 0},
    }


def test_a_shared_host_is_dealt_out_once_and_gpus_stand_beside_ram(world):
    world.add(
        flavor_group("g2", (16,), 8),
        hypervisor("h1", gib=64),
        custom("FlavorGroup", "a10", gpus={"model": "A10"}),
    )
    world.add(node("a", 8, labels={ZONE: "az-a"}))
    world.run("p", "p1", cards=2)
    catalogue = resources(world.state)

    report = finish(reports.capacity(world.state, catalogue, ["az-a"]))
    assert [report[f"hw_version_{g}_instances"]["perAZ"]["az-a"]["capacity"] for g in ("g1", "g2")] == [2, 3]
    assert report["hw_version_a10_gpus"]["perAZ"]["az-a"] == {"capacity": 8, "usage": 2}
    assert (
        reports.usage(world.state, catalogue, "p1", ["az-a"])["hw_version_a10_gpus"]["perAZ"]["az-a"]["usage"]
        == 2
    )
    assert describe(catalogue)["resources"]["hw_version_g2_ram"]["attributes"] == {"ramCoreRatio": 8}


def test_billing_gives_the_oldest_vms_the_first_commitment_with_room_for_all_of_them(world):
    send(world, change_request(0, p1=resource_change(item(1, 24))))
    for vm, gib, created in (("old", 16, 1), ("big", 16, 2), ("small", 8, 3)):
        server(world, vm, gib, created=created)

    report = reports.usage(world.state, resources(world.state), "p1", ["az-a"])
    vms = report["hw_version_g1_instances"]["perAZ"]["az-a"]["subresources"]
    assert {vm["id"]: vm["attributes"]["commitment_id"] for vm in vms} == {
        "old": uuid(1),
        "big": None,
        "small": uuid(1),
    }
    assert report["hw_version_g1_ram"]["perAZ"]["az-a"] == {"usage": 40, "quota": -1}
