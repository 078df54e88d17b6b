import asyncio
import json
import os
import signal
import time

from aiohttp import web

from moorage.api.v1alpha1.pools import NODE_POOLS
from moorage.sandbox.cloud import Faults, problem
from tests.support.builders import pod
from tests.support.burst import INSTALLATION, burst_pod, pool
from tests.support.cluster import eventually
from tests.support.runpod import after_doing_it, instead, lose_reply

A, B = "US-KS-2", "EU-RO-1"
TWO_REGIONS = [{"name": "runpod", "regions": [A, B]}]


def places(cloud, image):
    return [body["dataCenterIds"][0] for body in cloud.asked(image)]


async def blocks(cluster):
    stored = (await cluster.client.get(NODE_POOLS, "cloud")).status.blocks
    return {(block.scope.accelerator, block.scope.region, block.reason) for block in stored}


async def test_a_refusal_blocks_only_what_it_concerns_and_the_block_survives_a_restart(cluster, burst):
    cloud = burst.cloud
    refusals = {
        "gone": "image not available",
        "unlisted": "manifest unavailable",
        "private": "registry says: unauthorized",
        "foreign": "unsupported image manifest",
    }
    for name, text in refusals.items():
        cloud.on("POST", "/pods", (401 if name == "private" else 400, text), saying=f'"{name}"')
    cloud.on("POST", "/pods", (400, "the disk must be less than that"), saying='"odd"', times=9)
    cloud.on("POST", "/pods", (403, "not for you"), saying='"denied"')
    await cluster.create(pool(providers=TWO_REGIONS, failover={"blocklistTTL": "1h"}))
    await cluster.create(*(burst_pod(name, gpu="l4") for name in (*refusals, "odd", "denied")))
    await burst.start()
    for name in refusals:
        failed = await burst.pod(name, phase="Failed", reason="ProvisionFailed")
        assert failed["status"]["message"].startswith("ImagePull")
    assert (await burst.pod("odd", phase="Failed"))["status"]["message"].startswith("InvalidRequest")
    await burst.pod("denied", phase="Running")
    await cluster.create(burst_pod("next", gpu="l4"))
    await burst.pod("next", phase="Running")
    assert [places(cloud, name) for name in ("gone", "odd", "denied", "next")] == [[A], [A, B], [A, B], [A]]
    assert await blocks(cluster) == set()

    cloud.on("POST", "/pods", (400, "SOLD OUT"), saying='"short"')
    cloud.on("POST", "/pods", (400, "Invalid GPU"), saying='"unknown"')
    cloud.sold_out |= {("NVIDIA H100 80GB HBM3", A)}
    await cluster.create(
        burst_pod("short", gpu="L4"), burst_pod("unknown", gpu="a40"), burst_pod("big", gpu="h100")
    )
    for name in ("short", "unknown", "big"):
        await burst.pod(name, phase="Running")
    assert [body["gpu"]["id"] for body in cloud.asked("big")] == ["NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe"]
    assert await blocks(cluster) == {
        ("l4:1", A, "NoCapacity"),
        ("a40:1", A, "UnsupportedAccelerator"),
        ("h100:1", A, "NoCapacity"),
    }

    await burst.kill()
    await cluster.create(burst_pod("after", gpu="l4"), burst_pod("pair", gpu="l4", cards=2))
    await cluster.create(pool("brief", TWO_REGIONS[:1], failover={"blocklistTTL": "1s"}))
    await burst.start()
    claim = await burst.claim("after", reason="Running")
    await burst.pod("pair", phase="Running")
    assert (places(cloud, "after"), places(cloud, "pair")) == ([B], [A])
    assert [(skip.offer, skip.reason) for skip in claim.status.skipped] == [
        (f"runpod OnDemand {A} l4:1 (NVIDIA L4)", "blocked")
    ]

    cloud.on("POST", "/pods", (400, "Your account balance is too low to rent a pod."), saying='"poor"')
    await cluster.create(burst_pod("poor", gpu="h200", to="brief"))
    claim = await burst.claim("poor", reason="Running")
    assert places(cloud, "poor") == [A, A]
    assert (claim.status.attempt.requested_at - claim.status.history[0].requested_at).total_seconds() >= 1


async def test_an_unknown_outcome_or_a_rate_limit_never_leads_to_a_second_or_a_dearer_instance(
    cluster, burst
):
    cloud = burst.cloud
    cloud.on("POST", "/pods", lose_reply, saying='"lost"')
    cloud.on(
        "POST",
        "/pods",
        after_doing_it(lambda: web.Response(status=502, text="<img> image")),
        saying='"gateway"',
    )
    cloud.on("POST", "/pods", after_doing_it(lambda: web.json_response({}, status=201)), saying='"no-id"')
    cloud.on("POST", "/pods", (503, "down"), saying='"nothing-made"')
    cloud.on(
        "POST",
        "/pods",
        instead(lambda: problem(429, "slow down", **{"Retry-After": "2"})),
        saying='"throttled"',
    )

    async def twice(request, handler):
        cloud.rent(await request.json())
        return await handler(request)

    cloud.on("POST", "/pods", twice, saying='"doubled"')
    names = ("lost", "gateway", "no-id", "nothing-made", "doubled")
    await cluster.create(pool(providers=TWO_REGIONS), *(burst_pod(name, gpu="l4") for name in names))
    await burst.start()
    for name in names:
        await burst.claim(name, reason="Running")
    await eventually(lambda: len(cloud.live) == len(names))
    assert {c.status.instance_id for c in (await burst.claims()).values()} == {r.id for r in cloud.live}
    assert [places(cloud, name) for name in names] == [[A], [A], [A], [A, A], [A]]

    await cluster.create(burst_pod("throttled", gpu="l4"))
    await burst.claim("throttled", reason="Running")
    accepted = cloud.named("throttled")[0].created_at
    first = (await burst.claim("throttled")).status.history[0].requested_at.timestamp()
    assert places(cloud, "throttled") == [A, A] and accepted - first >= 2
    assert await blocks(cluster) == set()


async def test_a_half_made_instance_is_gone_before_the_next_is_asked_for(cluster, burst):
    cloud = burst.cloud

    def staged(change):
        async def answer(request, handler):
            rental = cloud.rent(await request.json())
            rental.starts_at = None
            reply = web.json_response(rental.shown(time.time()), status=201)
            change(rental)
            return reply

        return answer

    def stuck(rental):
        cloud.on("DELETE", f"/pods/{rental.id}", (500, "try later"), times=2)

    def stray(rental):
        rental.starts_at, rental.centre = 0, "AP-JP-1"

    cloud.on("POST", "/pods", staged(stuck), saying='"stuck"')
    cloud.on(
        "POST", "/pods", staged(lambda rental: setattr(rental, "deleted_at", time.time())), saying='"by-hand"'
    )
    cloud.on("POST", "/pods", staged(stray), saying='"astray"')
    cloud.on("POST", "/pods", staged(lambda rental: setattr(rental, "hourly_usd", 50.0)), saying='"dear"')
    await cluster.create(
        pool("hasty", TWO_REGIONS, failover={"startDeadline": "2s"}),
        pool(providers=TWO_REGIONS, budget=20),
        burst_pod("stuck", gpu="l4", to="hasty"),
        burst_pod("by-hand", gpu="l4"),
        burst_pod("astray", gpu="a40"),
        burst_pod("dear", gpu="l40s"),
    )
    await burst.start()

    outcomes = {
        "stuck": "NeverStarted",
        "by-hand": "Vanished",
        "astray": "WrongRegion",
        "dear": "PriceRaised",
    }
    for name, outcome in outcomes.items():
        await burst.pod(name, phase="Running")
        (first, second), (past,) = cloud.named(name), (await burst.claim(name)).status.history
        assert (past.outcome, past.instance_id, second.centre) == (outcome, first.id, B)
        assert first.deleted_at < second.created_at
        assert past.failed_deletes == (2 if name == "stuck" else 0)
        assert name != "by-hand" or second.created_at - first.created_at >= 2


async def test_a_crash_during_a_launch_or_an_outage_during_a_delete_neither_doubles_nor_leaks(cluster, burst):
    cloud, made = burst.cloud, asyncio.Queue()

    async def never_answer(request, handler):
        response = await handler(request)
        made.put_nowait(None)
        await eventually(lambda: request.transport is None)
        return response

    cloud.on("POST", "/pods", never_answer, times=2)
    await cluster.create(
        pool(providers=TWO_REGIONS), burst_pod("unsaved", gpu="l4"), burst_pod("hidden", gpu="l4")
    )
    cloud.set_faults(Faults(hide_seconds=3600))
    await burst.start("graceSeconds=60")
    await made.get(), await made.get()
    await burst.kill()
    cloud.named("unsaved")[0].visible_at = 0
    await burst.start("graceSeconds=60")

    assert (await burst.claim("unsaved", reason="Running")).status.instance_id == cloud.named("unsaved")[0].id
    polls = len(cloud.calls)
    await eventually(lambda: len(cloud.calls) > polls + 4)
    assert (await burst.claim("hidden", phase="Provisioning")).status.attempt is not None
    cloud.named("hidden")[0].visible_at = 0
    assert (await burst.claim("hidden", reason="Running")).status.instance_id == cloud.named("hidden")[0].id
    assert len(cloud.creates) == 2

    cloud.on("DELETE", "/pods/.*", (500, "disk on fire"), times=3)
    await cluster.delete(pod("unsaved"), grace=30)
    assert "disk on fire" in (await burst.pod("unsaved", reason="DeleteFailed"))["status"]["message"]
    await burst.no_claim("unsaved")
    assert cloud.named("unsaved")[0].deleted_at

    await burst.pod("hidden", phase="Running")
    async with cloud.refusing_connections():
        await cluster.delete(pod("hidden"), grace=0)
        await burst.claim("hidden", lambda status: status.attempt.failed_deletes >= 2, phase="Terminating")
        await burst.kill()
        await burst.start(env={"RUNPOD_API_KEY": ""})
        claim = await burst.claim("hidden", lambda status: "RUNPOD_API_KEY is not set" in status.message)
        assert claim.metadata.finalizers and len(cloud.live) == 1
        await burst.kill()
    await burst.start()
    await burst.no_claim("hidden")
    assert cloud.live == []


async def test_the_sweep_deletes_only_what_bears_this_installations_id(cluster, burst):
    cloud, ours = burst.cloud, INSTALLATION.instance_name("some-pod", 1)
    foreign = [ours.replace("-test-", "-other-"), f"{ours}-copy", f"my-{ours}", ours[:-2], "nebula-default-a"]
    for name in (ours, *foreign):
        cloud.rent({"name": name, "image": name, "gpu": {"id": "NVIDIA L4", "count": 1}})
    await cluster.create(pool(budget=0.5), burst_pod("waits", gpu="l4"))
    await burst.start("sweep=false")

    await burst.claim("waits", reason="OverBudget")

    async def listed():
        return json.loads((await cluster.moorage("burst", "orphans", "-o", "json"))[1])

    assert [orphan["name"] for orphan in await eventually(listed)] == [ours]
    await burst.kill()
    began = time.time()
    controller = await burst.start("orphanGraceSeconds=1")
    await burst.pod("waits", phase="Running")
    assert cloud.named(ours)[0].deleted_at > began + 1
    assert await controller.metric("moorage_burst_orphans_deleted_total") == 1

    claim = {"apiVersion": "moorage.dev/v1alpha1", "kind": "NodeClaim"}
    claim["metadata"] = {"name": (await burst.claim("waits")).key}
    await cluster.patch(claim, {"metadata": {"finalizers": None}})
    await cluster.delete(claim)
    await burst.pod("waits", phase="Failed", reason="Terminated")
    await eventually(lambda: [rental.body["name"] for rental in cloud.live] == foreign)


async def test_a_frozen_leader_that_wakes_after_its_successor_has_rented_adds_no_instance(
    cluster, burst, proxy
):
    cloud = burst.cloud

    async def freeze_once_the_attempt_is_stored(request, body):
        if request.method == "PUT" and b'"instanceName"' in body:
            reply = await proxy.forward(request, body)
            if reply.status == 200:
                proxy.intercept = None
                os.kill(frozen.pid, signal.SIGSTOP)
            return reply
        return None

    settings = ("createSeconds=1", "graceSeconds=0.5")
    frozen = await burst.start(*settings, server=proxy.url, flags=["--set=leader.leaseSeconds=3"])
    proxy.intercept = freeze_once_the_attempt_is_stored
    await cluster.create(pool(), burst_pod("contested", gpu="l4"))
    await burst.claim("contested", lambda status: status.attempt)
    await burst.start("createSeconds=10")
    claim = await burst.claim("contested", reason="Running")

    os.kill(frozen.pid, signal.SIGCONT)
    await eventually(lambda: not frozen.running)
    assert [body["name"] for body in cloud.creates] == [claim.status.attempt.instance_name]
    assert [past.outcome for past in claim.status.history] == ["Unknown"]
