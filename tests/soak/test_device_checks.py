"""Each rule about DRA of the soak's checker, on a history that keeps it and on one that breaks it."""

import pytest

from tests.simulation.loop import run_virtually
from tests.simulation.run import starved_pods
from tests.soak.devices import placeable
from tests.soak.stored import name_of
from tests.soak.test_checker import NOW, PROMISE, Story, named, running, slot
from tests.support import dra
from tests.support.builders import node, pod

DRIVER = "gpu.nvidia.com"
EXTENDED = {"resource.kubernetes.io/extended-resource-claim": "true"}


def gpu(name, uuid, **fields):
    return dra.device(name, {"uuid": uuid, "productName": "A10"}, {"memory": "16000Mi"}, **fields)


def part(name):
    return dra.device(name, {"parentUUID": "GPU-d-2"}, {"memory": "8000Mi"}, consumes={"card": {"half": 1}})


@pytest.fixture
def story():
    """The node `a` has a plugin and a driver, and `d` only a driver."""
    story = Story()
    devices = [gpu("whole", "GPU-d-0"), gpu("shared", "GPU-d-1", allowMultipleAllocations=True)]
    devices += [gpu("split", "GPU-d-2"), part("part"), part("overlapping")]
    story.put("nodes", node("d", 0))
    story.put("resourceslices", dra.resource_slice("a", DRIVER, [gpu("whole", "GPU-a-0")], nodeName="a"))
    counters = {"card": {"half": 1}}
    story.put("resourceslices", dra.resource_slice("d", DRIVER, devices, counters=counters, nodeName="d"))
    return story


def claim(name, device=None, *users, on="d", mib=None, **meta):
    result = {"request": "main", "driver": DRIVER, "pool": on, "device": device}
    result |= {"consumedCapacity": {"memory": f"{mib}Mi"}} if mib else {}
    allocation = {"devices": {"results": [result]}, "nodeSelector": dra.only_node(on)}
    status = {"allocation": allocation} if device else {}
    status["reservedFor"] = [{"name": user, "uid": user} for user in users]
    meta = {"name": name, "namespace": "default", "finalizers": [dra.FINALIZER]} | meta
    return {"metadata": meta, "status": status}


def user(name, *claims, on="d", phase="Running", status=None, **options):
    made = dra.pod_with_claims(name, *claims, on=on, **options)
    made["metadata"]["uid"] = name
    return made | {"status": {"phase": phase, **(status or {})}}


@pytest.mark.parametrize("is_published", [True, False])
@pytest.mark.parametrize(
    ("held", "more", "subject"),
    [
        ([claim("one", "whole")], claim("more", "whole"), "whole"),
        ([claim(n, "shared", mib=8000) for n in "pq"], claim("more", "shared", mib=1), "shared/memory"),
        ([claim("one", "part")], claim("more", "overlapping"), "card/half"),
    ],
)
def test_a_device_a_capacity_or_a_counter_that_is_overallocated_is_seen(
    story, held, more, subject, is_published
):
    story.put("resourceclaims", *held)
    if not is_published:
        story.write("resourceslices", "d")
    assert story.failed == {}
    story.put("resourceclaims", more)
    assert story.failed == {"devices": [f"{DRIVER}/d/{subject}"]}


@pytest.mark.parametrize("claim_first", [True, False])
def test_a_card_is_not_held_by_a_claim_and_by_a_plugins_pod(story, claim_first):
    steps = [("resourceclaims", claim("c", "whole", on="a")), ("pods", running("p", 1))]
    first, second = steps if claim_first else reversed(steps)
    story.put(*first)
    assert story.failed == {}
    story.put(*second)
    assert story.failed == {"devices": ["GPU-a-0"]}


def test_an_allocated_claim_has_the_finalizer(story):
    story.put("resourceclaims", claim("c", "whole", finalizers=[]))
    assert story.failed == {"devices": ["default/c"]}


@pytest.mark.parametrize("bound_first", [True, False])
@pytest.mark.parametrize(
    "wrong", [claim("c", None, "p"), claim("c", "whole", "other"), claim("c", "whole", "p", on="a"), None]
)
def test_a_running_pods_claim_is_allocated_reserved_for_it_and_reaches_its_node(story, wrong, bound_first):
    story.put("resourceclaims", claim("c", "whole", "p"))
    if bound_first:
        story.put("pods", user("p", "c"))
    assert story.failed == {}
    story.write("resourceclaims", "default/c", wrong)
    if not bound_first:
        story.put("pods", user("p", "c"))
    assert story.failed == {"devices": ["default/p"]}


@pytest.mark.parametrize(("given", "broken"), [(9000, False), (8999, True), (None, True)])
def test_a_driver_serves_a_pods_limits_in_full(story, given, broken):
    status = {"extendedResourceClaimStatus": {"resourceClaimName": "c"}} if given else {}
    story.put("resourceclaims", claim("c", "shared", "p", mib=given))
    story.put("pods", user("p", mib=9000, status=status))
    assert story.failed == ({"devices": ["default/p"]} if broken else {})


@pytest.mark.parametrize(
    ("stored", "pods", "broken"),
    [
        (claim("c", "whole", "p"), [user("p", "c")], False),
        (claim("c"), [user("p", "c", on=None)], False),
        (claim("c", "whole", "p"), [user("p", "c", on=None)], True),
        (claim("c", "whole", "p"), [user("p", "c", phase="Succeeded")], True),
        (claim("c", "whole", "p", "gone"), [user("p", "c")], True),
        (claim("c", "whole"), [], True),
        (claim("c", annotations=EXTENDED), [user("p", on=None)], True),
    ],
)
def test_at_rest_no_claim_is_held_by_nobody(story, stored, pods, broken):
    story.put("resourceclaims", stored)
    story.put("pods", *pods)
    assert story.failed == {}
    story.checker.judge_rest()
    assert story.failed == ({"devices": ["default/c"]} if broken else {})


def test_claims_count_for_their_teams_limit_beside_a_plugins_cards(story):
    story.put("teams", named("small", spec={"namespaces": ["default"], "limit": {"gpus": 2}}))
    story.put("pods", running("p", 8000))
    story.put("resourceclaims", claim("whole", "whole"), claim("part", "part"))
    assert story.failed == {}
    story.put("resourceclaims", claim("share", "shared", mib=100))
    assert story.failed == {"budget": ["team small"]}


@pytest.mark.parametrize(("device", "broken"), [("whole", True), ("shared", False)])
def test_a_drivers_card_can_be_promised_and_is_then_kept_from_claims(story, device, broken):
    booked = slot(NOW + 50) | {"targetHost": "d", "cards": [{"id": "GPU-d-0", "memoryMiB": 16000}]}
    story.put("reservations", named("launch-0", spec=booked))
    story.put(
        "commitments", named("launch", status={"acceptedSpec": PROMISE | {"start": booked["startTime"]}})
    )
    story.put("resourceclaims", claim("c", device, "p"))
    assert story.failed == {}
    story.put("pods", user("p", "c"))
    assert story.failed == ({"promises": ["launch-0"]} if broken else {})


def test_a_waiting_pod_is_expected_to_start_unless_its_claim_has_been_deleted(story):
    story.put("resourceclaims", claim("there"), claim("going", deletionTimestamp="soon"))
    expected = [user("p", "there", on=None), pod("plain") | {"status": {}}]
    story.put("pods", *expected, user("q", "going", on=None), user("r", "gone", on=None), user("bound"))
    assert placeable(story.checker.world) == [name_of(one) for one in expected]


def test_a_pod_is_starved_only_if_it_still_waits_after_all_others_have_had_their_turn(story):
    turns = [f"p{index}" for index in range(100)]
    story.put("pods", *(user(name, on=None) for name in (*turns, "stuck")))

    async def make_room():
        if turns:
            story.put("pods", user(turns.pop()))

    assert run_virtually(lambda: starved_pods(story.checker.world, make_room)) == ["default/stuck"]
