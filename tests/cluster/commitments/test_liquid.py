import asyncio
import itertools
import json
import time

import aiohttp
from aiohttp import web

from moorage.api.k8s.pods import PODS
from moorage.api.meta import moment
from moorage.api.v1alpha1.commitments import CHANGES, COMMITMENTS
from moorage.api.v1alpha1.reservations import REQUEST_ID
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.openstack import Vm, flavor
from tests.support.promises import (
    ZONE,
    change_request,
    custom,
    flavor_group,
    hypervisor,
    item,
    resource_change,
    stamp,
    uuid,
)

CHANGE = "change-commitments"
GPUS = "hw_version_a10_gpus"
ZONES = {"allAZs": ["az-a"]}


def name(number):
    return f"commitment-{uuid(number)}"


async def names(cluster):
    return [found.key for found in await cluster.client.list(COMMITMENTS)]


async def test_the_five_routes(cluster, desk, proxy, hypervisors):
    await cluster.create(hypervisor("h1", gib=64), node("a", 8, labels={ZONE: "az-a"}))
    controller = await cluster.start_controller(server=proxy.url)

    async def change(body, **headers):
        return await desk.liquid(controller, CHANGE, body, **headers)

    assert (await desk.liquid(controller, "report-capacity"))[0] == 503
    assert (await desk.liquid(controller, "info", method="GET"))[0] == 503
    await cluster.create(flavor_group())
    earlier = await desk.version(controller)
    await cluster.create(custom("FlavorGroup", "a10", gpus={"model": "A10"}))

    async def loaded():
        info = (await desk.liquid(controller, "info", method="GET"))[1]
        return info if len(info["resources"]) == 4 else None

    info = await eventually(loaded)
    version = info["version"]
    assert version > earlier and info["resources"]["hw_version_g1_ram"]["unit"] == "GiB"
    assert not info["resources"]["hw_version_g1_instances"]["handlesCommitments"]

    proxy.calls.clear()
    sixty = change_request(version, p1=resource_change(item(1, 60)))
    assert (await change(sixty, X_Auth_Token=""))[0] == (await change(sixty, X_Auth_Token="wrong"))[0] == 401
    account = "/api/v1/namespaces/kube-system/serviceaccounts"
    await cluster.apply(
        {
            "apiVersion": "v1",
            "kind": "ServiceAccount",
            "metadata": {"name": "nobody", "namespace": "kube-system"},
        }
    )
    nobody = json.loads(await cluster.client.call("POST", f"{account}/nobody/token", {"spec": {}}))["status"][
        "token"
    ]
    assert (await change(sixty, X_Auth_Token="", Authorization=f"Bearer {nobody}"))[0] == 403
    assert (await desk.liquid(controller, CHANGE, method="GET"))[0] == 405
    assert (await change(b"{"))[0] == (await change(sixty | {"az": ""}))[0] == 400
    assert (await change(sixty | {"infoVersion": earlier, "dryRun": True}))[0] == 409
    for bad, field in (
        ({"uuid": "ABCDEF"}, "uuid"),
        ({"amount": -1}, "amount"),
        ({"amount": 2**64}, "amount"),
    ):
        status, text = await change(change_request(version, p1=resource_change(item(2, 8) | bad, after=8)))
        assert status == 400 and field in text
    assert await change(sixty | {"dryRun": True}) == (200, {})
    assert (
        "2/3 reservation slots"
        in (await change(change_request(version, dry=True, p1=resource_change(after=96))))[1][
            "rejectionReason"
        ]
    )
    both = change_request(version, p1=resource_change(item(1, 32)), p2=resource_change(item(2, 64)))
    assert "1/2 reservation slots" in (await change(both))[1]["rejectionReason"]
    written = [path for method, path, _ in proxy.calls if method != "GET"]
    assert not [path for path in written if "/commitment" in path or "/reservations" in path]

    began = moment(time.time())
    assert (
        await change(sixty, X_Request_ID="req-trace") == (200, {})
        and desk.headers["X-Request-ID"] == "req-trace"
    )
    slots, stored = (await desk.slots()).values(), await cluster.client.get(COMMITMENTS, name(1))
    assert stored.verdict.reason == "Accepted" and [slot.status.host for slot in slots] == ["h1"] * 4
    assert {found.metadata.annotations[REQUEST_ID] for found in (stored, *slots)} == {"req-trace"}
    assert all(began <= slot.spec.start_time <= moment(time.time()) for slot in slots)
    logged = [json.loads(line) for line in controller.log.read_text().splitlines() if "req-trace" in line]
    assert {"commitment changed", "request"} <= {line["event"] for line in logged}

    times = {
        "confirmBy": "2098-01-01T00:00:00Z",
        "expiresAt": "2098-06-01T00:00:00Z",
        "oldExpiresAt": stamp(0),
    }
    assert await change(
        change_request(version, p1=resource_change(item(1, 60, "confirmed", **times), before=60))
    ) == (200, {})
    after = (await desk.slots()).values()
    assert [(s.metadata.uid, s.spec.start_time.year, s.spec.end_time.month) for s in after] == [
        (s.metadata.uid, 2098, 6) for s in slots
    ]
    assert await change(change_request(version, p1=resource_change(item(3, 999, expiresAt=stamp(9))))) == (
        200,
        {},
    )
    assert (await desk.says(name(3), "Expired")).status.slots == 0

    asks = (change(change_request(version, GPUS, p1=resource_change(item(100 + n, 8)))) for n in range(50))
    assert sum(reply == (200, {}) for reply in await asyncio.gather(*asks)) == 1
    assert len(await names(cluster)) == 3

    capacity = (await desk.liquid(controller, "report-capacity", ZONES))[1]
    assert (capacity["infoVersion"], capacity["resources"][GPUS]) == (
        version,
        {"perAZ": {"az-a": {"capacity": 0, "usage": 0}}},
    )
    quota = {"resources": {GPUS: {"quota": 9, "perAZ": {"az-a": {"quota": 4}, "az-z": {"quota": 5}}}}}
    assert (
        await desk.liquid(controller, "projects/p1/quota", quota | {"projectMetadata": {"uuid": "p2"}}, "PUT")
    )[0] == 400
    assert await desk.liquid(controller, "projects/p1/quota", quota, "PUT") == (204, "")
    usage = (await desk.liquid(controller, "projects/p1/report-usage", {"allAZs": ["az-a", "az-z"]}))[1][
        "resources"
    ]
    assert usage[GPUS]["perAZ"] == {"az-a": {"usage": 0, "quota": 4}, "az-z": {"usage": 0, "quota": -1}}

    await desk.kill(controller)
    controller = await cluster.start_controller("commitments.liquid.changeCommitments=false")
    assert (await change(sixty))[0] == 503 and await desk.version(controller) == version


async def test_a_batch_is_whole_or_absent_after_kill_9_at_each_of_its_writes(cluster, desk, proxy):
    """Each batch deletes the last commitment and creates the next, on the only card."""
    await cluster.create(
        node("a", 1, labels={ZONE: "az-a"}), custom("FlavorGroup", "a10", gpus={"model": "A10"})
    )
    controller = await cluster.start_controller(server=proxy.url)
    version, holder, landed = await desk.version(controller), 0, []
    assert await desk.liquid(
        controller, CHANGE, change_request(version, GPUS, p1=resource_change(item(0, 1)))
    ) == (200, {})

    async def state():
        if not await cluster.client.list(CHANGES):
            promises = [
                (c.key, c.verdict and c.verdict.reason) for c in await cluster.client.list(COMMITMENTS)
            ]
            return promises, [
                (slot.spec.commitment, slot.spec.target_host) for slot in (await desk.slots()).values()
            ]
        return None

    for allowed in itertools.count():
        landed.clear()

        async def die_after(request, body, allowed=allowed, victim=controller):
            if request.method == "GET" or not any(
                kind in request.path for kind in ("/commitment", "/reservations")
            ):
                return None
            if len(landed) < allowed:
                landed.append(request.path)
                last, reply = len(landed) == allowed, await proxy.forward(request, body)
                if not last:
                    return reply
            victim.stop(0)
            return proxy.hang_up(request) if request.transport else web.Response()

        proxy.intercept, heir = die_after, allowed + 1
        old, new = (
            resource_change(item(holder, 1, "confirmed", None), before=1),
            resource_change(item(heir, 1)),
        )
        try:
            acknowledged = await desk.liquid(
                controller, CHANGE, change_request(version, GPUS, p1=old, p2=new)
            ) == (200, {})
        except aiohttp.ClientError:
            acknowledged = False
        await desk.kill(controller)
        proxy.intercept = None
        controller = await cluster.start_controller(server=proxy.url)

        holder = heir if allowed else holder
        assert await eventually(state) == ([(name(holder), "Accepted")], [(name(holder), "a")]), landed
        if acknowledged:
            break
    assert allowed >= 8

    # Until a batch is stored, a crash would bring back what it gives up, so no pod may have that.
    sent, let_through = asyncio.Event(), asyncio.Event()

    async def stall(request, _):
        if request.method == "POST" and request.path.endswith("/commitmentchanges"):
            sent.set()
            await let_through.wait()

    proxy.intercept = stall
    release = change_request(version, GPUS, p1=resource_change(item(holder, 1, "confirmed", None), before=1))
    answer = asyncio.create_task(desk.liquid(controller, CHANGE, release))
    await sent.wait()
    await cluster.create(pod("eager", cards=1))

    async def decided():
        found = await cluster.client.get(PODS, "eager", "default")
        return found if found.status.conditions else None

    try:
        assert not (await eventually(decided)).spec.node_name
    finally:
        let_through.set()
    assert await answer == (200, {})
    await cluster.bound("eager")


async def test_keystone_vouches_for_callers_and_a_missing_setting_stops_the_start(cluster, desk, region):
    url, secret = f"commitments.keystone.url={region.url}/v3", "commitments.keystone.secretRef=openstack"
    attempts = {
        "secretRef": [url],
        "keystone.url": ['commitments.keystone.url=""', secret],
        "nova.url needs keystone": [f"commitments.nova.url={region.url}"],
        "commitments.keystone.secretRef: the Secret moorage-system/absent": [
            url,
            "commitments.keystone.secretRef=absent",
        ],
    }
    results = await asyncio.gather(
        *(cluster.moorage("controller", *(f"--set={s}" for s in given)) for given in attempts.values())
    )
    for named, (code, _, err) in zip(attempts, results, strict=True):
        assert code == 2 and named in err.splitlines()[-1]

    region.vms = [Vm(flavor("g1.8", 8), "p1", host="h1", id=f"vm-{number}") for number in range(7)]
    await cluster.apply(flavor_group())
    controller = await cluster.start_controller(
        url, secret, f"commitments.nova.url={region.url}/compute/v2.1"
    )

    async def usage(token):
        return await desk.liquid(controller, "projects/p1/report-usage", ZONES, X_Auth_Token=token)

    async def listed():
        status, body = await usage("limes")
        return status == 200 and body["resources"]["hw_version_g1_instances"]["perAZ"]["az-a"]

    assert [(await usage(token))[0] for token in ("forged", "member")] == [401, 403]
    assert [vm["id"] for vm in (await eventually(listed))["subresources"]] == [vm.id for vm in region.vms]
