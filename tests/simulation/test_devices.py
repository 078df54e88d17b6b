"""What pods with ResourceClaims get. tests/cluster/scheduling holds the same to the real kube-scheduler."""

import asyncio

import pytest

from moorage.api import hami
from tests.simulation.devices import (
    CHANNEL,
    GPU,
    HAMI,
    MIG,
    allocated_claims,
    claims_of,
    devices_of,
    dra_node,
    results_of,
    start_with,
    template,
    user,
)
from tests.simulation.staging import pod, staged
from tests.simulation.store import CLAIMS
from tests.support import dra
from tests.support.builders import container, node

NIC = "nic.example.com"
ANY_NIC = dra.device_class("nic", f"device.driver == '{NIC}'")


def nics(name, *devices, **reach):
    return dra.resource_slice(
        name, NIC, [dra.device(one) if isinstance(one, str) else one for one in devices], **reach
    )


@staged
async def test_a_pod_takes_its_cards_from_the_plugin_and_its_channel_from_a_claim(stage):
    await start_with(
        stage, dra_node("a", "compute-domain", cards=8), node("b", 8), template("channel", CHANNEL)
    )

    await stage.create(user("first", "channel", cards=4))
    assert await stage.bound("first") == "a"
    await stage.create(user("second", "channel", cards=4))

    assert devices_of(stage, "first") == ["a/channel-0"]
    assert stage.pod("first")["metadata"]["annotations"][hami.ALLOCATED].count("GPU-a-") == 4
    assert (await stage.waiting("second"))["message"] == (
        "It asks for 4 whole GPUs and the devices of its ResourceClaims. "
        "The GPUs that would suit it are taken: wait for pods to end, or ask for less. "
        "0/2 nodes fit: 1 DevicesInUse, 1 NoMatchingDevice"
    )


@staged
async def test_plain_limits_get_a_claim_on_a_node_that_has_only_a_driver(stage):
    await start_with(stage, dra_node("a", "nvidia=4"))
    containers = [container("helper"), container("main", cards=2, cpu=1)]

    await stage.create(pod("plain", containers=containers))
    await stage.bound("plain")

    (claim,) = claims_of(stage, "plain")
    assert claim["spec"]["devices"]["requests"] == [
        {"name": "container-1-request-1", "exactly": {"deviceClassName": GPU, "count": 2}}
    ]
    assert stage.pod("plain")["status"]["extendedResourceClaimStatus"] == {
        "resourceClaimName": claim["metadata"]["name"],
        "requestMappings": [
            {"containerName": "main", "resourceName": hami.GPU, "requestName": "container-1-request-1"}
        ],
    }
    assert devices_of(stage, "plain") == ["a/gpu-0", "a/gpu-1"]


@pytest.mark.slow
@staged
async def test_hamis_limits_become_consumable_capacity_of_one_card(stage):
    await start_with(stage, dra_node("whole", "nvidia=2"), dra_node("shared", "hami=1"))

    await stage.create(pod("small", mib=4000, cores=20), pod("half", percent=50))

    assert [await stage.bound(name) for name in ("small", "half")] == ["shared", "shared"]
    assert [
        result["consumedCapacity"] for name in ("small", "half") for result in results_of(stage, name)
    ] == [
        {"cores": "20", "memory": "4000Mi"},
        {"cores": "0", "memory": "20Gi"},
    ]


@staged
async def test_shares_by_claims_are_packed_so_that_whole_cards_stay_free(stage):
    quarter = template("quarter", HAMI, capacity={"memory": "10Gi", "cores": 25})
    await start_with(
        stage, dra_node("a", "hami=2"), dra_node("b", "hami=1"), quarter, template("two", HAMI, count=2)
    )
    await stage.create(user("large", "two"))
    await stage.bound("large")
    await stage.delete(stage.pod("large"))
    await stage.until(lambda: not allocated_claims(stage))

    await stage.create(*(user(f"p{index}", "quarter") for index in range(4)))

    assert {await stage.bound(f"p{index}") for index in range(4)} == {"b"}


@staged
async def test_two_shares_in_one_container_are_on_two_cards(stage):
    await start_with(stage, dra_node("a", "hami=2"))

    await stage.create(pod("two", cards=2, mib=1000))
    await stage.bound("two")

    assert devices_of(stage, "two") == ["a/hami-gpu-0", "a/hami-gpu-1"]


@staged
async def test_a_share_is_not_given_a_card_that_its_driver_cannot_share(stage):
    await start_with(stage, dra_node("a", "nvidia=2"))

    await stage.create(pod("share", mib=1000))

    assert (await stage.waiting("share"))["message"].endswith("alone. 0/1 nodes fit: 1 WholeCardsOnly")


@staged
async def test_a_class_serves_an_extended_resource_only_where_no_plugin_does(stage):
    fpga = {"example.com/fpga": 1}
    served = dra.device_class("nic", f"device.driver == '{NIC}'", extendedResourceName="example.com/fpga")
    with_plugin = node("plugin", 0, allocatable={"example.com/fpga": "1"})
    await start_with(stage, with_plugin, node("driver", 0), served, nics("pool", "one", nodeName="driver"))

    await stage.create(*(pod(name, extra=fpga) for name in ("p", "q", "r")))

    by_node = {await stage.bound(name): devices_of(stage, name) for name in ("p", "q")}
    assert by_node == {"plugin": [], "driver": ["pool/one"]}
    assert await stage.waiting("r")


@staged
async def test_mig_devices_share_their_card_by_its_counters(stage):
    def profile(name):
        return template(name, MIG, f"device.attributes['{GPU}'].profile.startsWith('{name}.')")

    await start_with(stage, dra_node("a", "nvidia-mig=1"), profile("3g"), profile("4g"), template("gpu"))

    for name in ("4g", "3g"):
        await stage.create(user(name, name))
        await stage.bound(name)
    await stage.create(user("more", "3g"), user("whole", "gpu"))

    assert devices_of(stage, "4g") + devices_of(stage, "3g") == [
        "a/gpu-0-mig-4g20gb-0",
        "a/gpu-0-mig-3g20gb-4",
    ]
    assert await stage.waiting("more")
    await stage.delete(stage.pod("more"))
    await stage.delete(stage.pod("4g"))
    assert await stage.waiting("whole")
    await stage.delete(stage.pod("3g"))
    assert await stage.bound("whole")


@staged
async def test_the_earlier_alternative_wins_over_a_tighter_fit(stage):
    def of_model(name, model):
        return dra.alternative(name, GPU, f"device.attributes['{GPU}'].productName == 'NVIDIA {model}'")

    wanted = dra.claim_template(
        "best", dra.first_available("gpu", of_model("new", "H100"), of_model("old", "A100"))
    )
    await start_with(
        stage, dra_node("old", "nvidia=1"), dra_node("new", "nvidia=8", model="NVIDIA-H100"), wanted
    )

    await stage.create(*(user(f"p{index}", "best") for index in range(9)))
    await stage.bound("p8")

    assert [results_of(stage, f"p{index}")[0]["request"] for index in range(9)] == ["gpu/new"] * 8 + [
        "gpu/old"
    ]


@staged
async def test_a_device_that_every_node_reaches_is_given_once_and_passed_on(stage):
    await start_with(
        stage, node("a"), node("b"), ANY_NIC, nics("fabric", "only", allNodes=True), template("nic", "nic")
    )
    await stage.create(user("first", "nic", cards=1), user("second", "nic", cards=1))
    await stage.bound("first")
    assert await stage.waiting("second")

    await stage.delete(stage.pod("first"))

    await stage.until(lambda: stage.pod("second")["spec"].get("nodeName"), seconds=10)
    assert "nodeSelector" not in claims_of(stage, "second")[0]["status"]["allocation"]


@staged
async def test_a_pod_is_bound_only_once_its_devices_are_attached_and_tries_again_after_a_failure(stage):
    attached = dra.device("one", bindingConditions=["Attached"], bindingFailureConditions=["Failed"])
    await start_with(
        stage, node("a"), ANY_NIC, nics("fabric", attached, allNodes=True), template("nic", "nic")
    )

    async def driver_says(condition):
        (claim,) = await stage.until(lambda: claims_of(stage, "p"))
        status = {
            "driver": NIC,
            "pool": "fabric",
            "device": "one",
            "conditions": [{"type": condition, "status": "True"}],
        }
        await stage.patch(claim, {"status": {"devices": [status]}}, "status")

    await stage.create(user("p", "nic"))
    await asyncio.sleep(30)
    assert not stage.pod("p")["spec"].get("nodeName")
    await driver_says("Failed")
    await stage.until(lambda: not allocated_claims(stage))
    await driver_says("Attached")

    assert await stage.bound("p") == "a"


@staged
async def test_a_taint_by_rule_keeps_off_only_the_claims_that_do_not_tolerate_it(stage):
    rule = dra.taint_rule("xid", {"key": "xid", "effect": "NoSchedule"}, driver=GPU, pool="a")
    tolerant = template("tolerant", tolerations=[{"key": "xid", "operator": "Exists"}])
    await start_with(stage, dra_node("a", "nvidia=2"), rule, template("gpu"), tolerant)

    await stage.create(user("careful", "gpu"), user("bold", "tolerant"))

    assert await stage.bound("bold")
    assert await stage.waiting("careful")
    await stage.delete(rule)
    await stage.until(lambda: claims_of(stage, "careful"), seconds=10)


@staged
async def test_an_unused_allocation_on_a_full_node_is_dropped_so_that_its_pod_can_run_elsewhere(stage):
    claim = dra.claim("pinned", dra.request("main", GPU))
    result = {"request": "main", "driver": GPU, "pool": "full", "device": "gpu-0"}
    allocation = {"devices": {"results": [result]}, "nodeSelector": dra.only_node("full")}
    await start_with(stage, dra_node("full", "nvidia=1", cpu=1), dra_node("roomy", "nvidia=1"))
    await dra.create_allocated(stage.world.cluster, claim | {"status": {"allocation": allocation}})

    await stage.create(user("p", claims=["pinned"], cpu=8))

    assert await stage.bound("p") == "roomy"
    assert devices_of(stage, "p") == ["roomy/gpu-0"]


@staged
async def test_a_pod_starts_when_its_class_and_then_its_driver_arrive(stage):
    await start_with(stage, node("a"), template("nic", "nic"))
    await stage.create(user("p", "nic"))
    assert (await stage.waiting("p"))["message"].startswith("there is no DeviceClass nic")

    await stage.create(ANY_NIC)
    assert (await stage.waiting("p"))["reason"] == "Unschedulable"
    await stage.create(nics("pool", "one", nodeName="a"))

    await stage.until(lambda: stage.pod("p")["spec"].get("nodeName"), seconds=5)


def nested(depth):
    """Short, and of a cost that grows tenfold with each level."""
    loops = "".join(f"[0,1,2,3,4,5,6,7,8,9].all(x{level}, " for level in range(depth))
    return f"{loops}true{')' * depth}"


@pytest.mark.parametrize(
    ("fields", "reason", "cause"),
    [
        ({"expression": f"device.attributes['{GPU}'].nope == 1"}, "DeviceSelectorFailed", "nope"),
        ({"expression": "true" + " && true" * 2000}, "InvalidRequest", "longer than 10 KiB"),
        ({"expression": nested(7)}, "DeviceSelectorFailed", "costs more than 10,000 steps"),
        ({"class_name": "nic"}, "Unschedulable", f"pool {NIC}/half is incomplete: it has 1 of its 2"),
        ({"affinity": "near"}, "UnsupportedField", "`affinity` - at `spec.devices.requests[0].exactly`"),
        (
            {"allocationMode": "Most"},
            "UnsupportedField",
            "'Most' - at `spec.devices.requests[0].exactly.alloc",
        ),
        ({"count": 33}, "InvalidRequest", "asks for 33 devices. The most is 32"),
    ],
)
@staged
async def test_a_bad_claim_keeps_its_own_pod_waiting_with_the_cause_and_no_other(
    stage, fields, reason, cause
):
    fields = dict(fields)
    expressions = [fields.pop("expression")] if "expression" in fields else []
    bad = template("bad", fields.pop("class_name", GPU), *expressions, **fields)
    half = nics("half", "one", nodeName="a", slices=2)
    await start_with(stage, dra_node("a", "nvidia=2"), ANY_NIC, half, bad, template("gpu"))

    await stage.create(user("bad", "bad"), user("good", "gpu"))

    assert await stage.bound("good")
    condition = await stage.waiting("bad")
    assert (condition["reason"], cause in condition["message"]) == (reason, True), condition


@staged
async def test_a_pod_hears_nothing_while_its_claim_is_made_and_is_told_if_that_takes_long(stage):
    await start_with(stage, dra_node("a", "nvidia=2"), template("gpu"))
    told = set()
    stage.world.store.listeners.append(
        lambda write: "ResourceClaimNotReady" in str(write.new) and told.add(write.key)
    )

    await stage.create(user("usual", "gpu"), user("stuck", "no-such-template"))
    await asyncio.sleep(10)

    assert "default/stuck" in told
    assert "default/usual" not in told


@staged
async def test_claims_of_many_requests_that_cannot_be_met_are_given_up_on(stage):
    requests = [
        dra.request(f"r{index}", HAMI, capacity={"memory": "21Gi", "cores": 1}) for index in range(17)
    ]
    await start_with(stage, dra_node("a", "hami=16"), dra.claim_template("hard", *requests))

    await stage.create(user("hard", "hard"))

    assert "DeviceSearchLimitReached" in (await stage.waiting("hard"))["message"]
    assert not any("allocation" in claim["status"] for claim in stage.world.store.items(CLAIMS).values())


@staged
async def test_devices_stay_held_while_the_write_for_a_pod_that_has_changed_may_still_land(stage):
    await start_with(stage, dra_node("a", "nvidia=2"), template("gpu"))
    go_on = asyncio.Event()

    async def hold_the_first_allocation(_, request):
        if "/resourceclaims/slow-" in request.path and request.path.endswith("/status"):
            stage.world.traps.clear()
            await go_on.wait()

    stage.world.traps.append(hold_the_first_allocation)
    await stage.create(user("slow", "gpu"))
    await stage.until(lambda: not stage.world.traps)
    await stage.create(user("second", "gpu"))
    await stage.bound("second")
    await stage.patch(stage.pod("slow"), {"metadata": {"labels": {"changed": "yes"}}})
    await stage.create(user("third", "gpu", urgent=True, preemptionPolicy="Never"))
    await asyncio.sleep(2)
    assert not stage.pod("third")["spec"].get("nodeName")

    go_on.set()
    await asyncio.sleep(20)

    held = [device for name in ("slow", "second", "third") for device in devices_of(stage, name)]
    assert sorted(held) == ["a/gpu-0", "a/gpu-1"]


@pytest.mark.slow
@pytest.mark.parametrize("while_down", [False, True])
@staged
async def test_the_card_of_a_pod_with_plain_limits_is_free_once_the_pod_has_ended(stage, while_down):
    leader = await start_with(stage, dra_node("a", "nvidia=1"))
    await stage.create(pod("job", cards=1))
    await stage.bound("job")
    await stage.create(pod("next", cards=1))
    await stage.waiting("next")

    if while_down:
        leader.kill()
    await stage.patch(stage.pod("job"), {"status": {"phase": "Succeeded"}}, "status")
    if while_down:
        await stage.start()

    assert await stage.bound("next")
    assert len(stage.world.store.items(CLAIMS)) == 1


@staged
async def test_any_drivers_devices_are_cards_once_a_class_offers_them_as_gpus(stage):
    await start_with(stage, node("a", 0), nics("pool", "one", "two", nodeName="a"))
    await stage.create(pod("plain", cards=2))
    await stage.waiting("plain")

    await stage.create(dra.device_class("gpus", f"device.driver == '{NIC}'", extendedResourceName=hami.GPU))

    await stage.until(lambda: devices_of(stage, "plain") == ["pool/one", "pool/two"], seconds=5)


@staged
async def test_a_selector_that_is_cheap_enough_for_one_device_may_cost_too_much_for_the_fleet(stage):
    selector = nested(2).replace("true", f"device.attributes['{GPU}'].uuid != ''")
    nodes = [dra_node(f"n{index}", "nvidia=16") for index in range(12)]
    await start_with(stage, *nodes, template("costly", GPU, selector))

    await stage.create(user("costly", "costly"))

    assert "costs too much over all the devices" in (await stage.waiting("costly"))["message"]


@staged
async def test_an_init_container_uses_the_cards_of_the_container_after_it(stage):
    await start_with(stage, dra_node("a", "nvidia=2"))

    await stage.create(pod("p", cards=2, initContainers=[container("check", cards=1)]))

    assert await stage.bound("p")
    mappings = stage.pod("p")["status"]["extendedResourceClaimStatus"]["requestMappings"]
    assert {one["containerName"]: one["requestName"] for one in mappings} == {
        "check": "container-1-request-0",
        "main": "container-1-request-0",
    }


@staged
async def test_a_share_with_no_count_is_told_to_add_one(stage):
    await start_with(stage, dra_node("a", "hami=1"))

    await stage.create(pod("p", extra={hami.GPU_MEMORY: 1000}))

    assert "HandoverMismatch" in (await stage.waiting("p"))["message"]


@staged
async def test_nobody_is_evicted_for_limits_until_something_shows_that_a_claim_can_serve_them(stage):
    await start_with(stage, dra_node("a", "hami=1"), template("gpu", HAMI))
    await stage.create(user("low", "gpu"))
    await stage.bound("low")

    await stage.create(pod("urgent", cards=1, urgent=True))
    assert await stage.waiting("urgent")
    assert stage.evicted == set()
    await stage.create(dra.device_class("named", "false", extendedResourceName="example.com/other"))

    assert await stage.bound("urgent")


@staged
async def test_an_allocation_is_not_written_into_a_new_claim_of_the_same_name(stage):
    claims = [dra.claim(name, dra.request("main", GPU)) for name in ("one", "two")]
    await start_with(stage, dra_node("a", "nvidia=4"), *claims)

    async def replace_the_second_claim(_, request):
        if request.path.endswith("/resourceclaims/one/status"):
            stage.world.traps.clear()
            await stage.delete(claims[1])
            await stage.create(dra.claim("two", dra.request("main", GPU, count=3)))
            await asyncio.sleep(0.5)

    stage.world.traps.append(replace_the_second_claim)
    await stage.create(user("p", claims=["one", "two"]))

    await stage.bound("p")
    assert len(devices_of(stage, "p")) == 4
