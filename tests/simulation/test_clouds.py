"""Pods on the real RunPod provider, with the simulated RunPod at its hardest readings unless a test says."""

import asyncio
import base64
import json
import random

import pytest

from moorage import clock
from moorage.api.v1alpha1.routing import PUBLIC_PORTS, PUBLISH_PORTS, WITHOUT
from moorage.burst.component import BurstComponent
from moorage.sandbox.cloud import problem
from moorage.sandbox.cloud_model import CENTRES, Readings, ScriptedRun
from tests.simulation import runpod_quota
from tests.simulation.cloud_faults import fault_run
from tests.simulation.runpod import HARDEST, on_runpod
from tests.soak.stored import condition
from tests.support.builders import node, pod
from tests.support.burst import burst_pod, job_pod, pool, with_volumes
from tests.support.gangs import team

pytestmark = pytest.mark.slow


def events(stage, reason):
    return [event for event in stage.stored("events") if event["reason"] == reason]


def secret(name, **data):
    encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
    meta = {"name": name, "namespace": "default"}
    return {"apiVersion": "v1", "kind": "Secret", "metadata": meta, "data": encoded}


@pytest.mark.lengthy
def test_two_hundred_pods_under_faults_and_the_hardest_readings():
    breaches, happened = fault_run(HARDEST, 5)

    assert breaches == []
    assert all(happened[what] for what in ("kills", "Succeeded", "Failed", "InstanceLost", "OverBudget"))
    assert happened["OutcomeUnknown"] > happened["submitted again"] > 0


def test_two_hundred_running_jobs_leave_room_in_runpods_quota_for_creates_and_deletes():
    found = runpod_quota.measure(0.4, streams_cut=True)

    assert found["peaks"][60] <= 60 and found["peaks"][3600] <= 1500
    assert (found["create wait"], found["delete wait"]) == pytest.approx((0, 0), abs=0.01)
    assert found["running"] >= 200 and len(found["exit lags"]) >= 5


@on_runpod()
async def test_an_exit_is_seen_within_two_polls_and_a_restart_loop_is_not_billed_for_long(stage):
    await stage.create(pool(), job_pod("job", "sleep 30; exit 3", gpu="l4"), job_pod("loop", "x", gpu="l4"))
    stage.cloud.runs["loop"] = ScriptedRun(["exec /bin/sh: no such file"], seconds=7)
    await stage.start()

    status = await stage.status("job", phase="Failed")
    assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 3
    (job,) = stage.cloud.named("job")
    assert job.deleted_at - (job.starts_at + 30) < 20

    await stage.until(lambda: stage.cloud.live == [])
    (loop,) = stage.cloud.named("loop")
    assert loop.deleted_at - loop.created_at < 300
    assert "/bin/sh" in (await stage.status("loop", phase="Failed"))["message"]


@on_runpod()
async def test_a_job_that_the_last_release_started_still_gives_its_exit_code(stage):
    await stage.create(pool(), job_pod("job", "sleep 200; exit 3", gpu="l4"))
    await stage.start()
    await stage.status("job", phase="Running")
    # Its shell logged no start, and exited after the command.
    (rental,) = stage.cloud.live
    rental.run.mark, rental.run.stays = "", False
    await stage.restart()

    status = await stage.status("job", phase="Failed")
    assert status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 3


@on_runpod()
async def test_a_slow_pull_is_waited_for_and_an_image_that_never_starts_is_given_up(stage):
    stage.cloud.pull_seconds |= {"slow": 180, "bad-job": None, "bad-server": None}
    await stage.create(pool(failover={"startDeadline": "5m"}), job_pod("slow", "sleep 5", gpu="l4"))
    await stage.create(job_pod("bad-job", "true", gpu="l4"), burst_pod("bad-server", gpu="l4"))
    await stage.start()

    await asyncio.sleep(170)
    assert {stage.pod(name)["status"]["phase"] for name in ("slow", "bad-job", "bad-server")} == {"Pending"}
    await stage.status("slow", phase="Succeeded")
    assert len(stage.cloud.named("slow")) == 1
    for name in ("bad-job", "bad-server"):
        (past, *_) = await stage.until(lambda name=name: stage.claim(name).get("history"))
        first = stage.cloud.named(name)[0]
        assert past["outcome"] == "NeverStarted" and first.deleted_at - first.created_at < 420


@on_runpod()
async def test_a_job_whose_container_comes_back_with_a_fresh_disk_fails_and_a_tcp_port_is_published(stage):
    server = burst_pod("server", gpu="l4", annotations={PUBLISH_PORTS: "22/tcp"})
    await stage.create(pool(), job_pod("job", "sleep 5000", gpu="l4"), server)
    await stage.start()
    await stage.status("job", phase="Running")

    stage.cloud.named("job")[0].restarts.append((clock.now(), True))
    assert "fresh disk" in (await stage.status("job", phase="Failed"))["message"]
    public = stage.cloud.named("server")[0].public_port(22)
    assert stage.pod("server")["metadata"]["annotations"][PUBLIC_PORTS] == f"22=192.0.2.1:{public}"


@pytest.mark.parametrize("readings", [Readings(), HARDEST], ids=["known words", "unknown words"])
def test_in_a_shortage_one_pod_of_a_hundred_tests_the_offer_and_all_run_once_it_ends(readings):
    @on_runpod(readings, ["burst.blockJitterSeconds=0"])
    async def scenario(stage):
        cloud = stage.cloud
        cloud.sold_out = {("NVIDIA L4", centre) for centre in CENTRES}
        await stage.create(pool(), *(burst_pod(f"p{number}", gpu="l4") for number in range(100)))
        await stage.start()
        await asyncio.sleep(15)
        rush = len(cloud.creates())

        await asyncio.sleep(100)
        assert 2 <= len(cloud.creates()) - rush <= 3
        cloud.sold_out = set()
        await stage.until(lambda: len(cloud.live) == 100)

    scenario()


@on_runpod()
async def test_a_lost_instance_is_a_disruption_and_its_last_logs_are_kept(stage):
    await stage.create(pool(), job_pod("job", "echo step 1; sleep 5000", gpu="l4"))
    controller = await stage.start()
    await stage.status("job", phase="Running")

    stage.cloud.interrupt(stage.cloud.live[0].id)
    await stage.status("job", phase="Failed")

    assert condition(stage.pod("job"), "DisruptionTarget")["reason"] == "InstanceLost"
    (kept,) = stage.stored("secrets")
    assert base64.b64decode(kept["data"]["log"]).endswith(b"step 1\n")
    sample, offer = controller.runtime.metrics.get_sample_value, {"provider": "runpod"}
    offer["capacity_type"] = "OnDemand"
    assert sample("moorage_burst_disruptions_total", {"pool": "cloud", "reason": "InstanceLost"}) == 1
    assert sample("moorage_burst_placement_wait_duration_seconds_count", {"pool": "cloud"}) == 1
    assert sample("moorage_burst_provision_duration_seconds_count", offer | {"result": "Rented"}) == 1
    assert 1 <= sample("moorage_burst_instance_ready_duration_seconds_sum", offer) <= 25


@on_runpod()
async def test_what_cannot_be_delivered_is_refused_by_name_and_no_secret_is_shown(stage):
    cloud, token = stage.cloud, b"hunter2-is-the-token"
    dataset = {"persistentVolumeClaim": {"claimName": "imagenet"}}
    mapping = {"claim": "default/results", "provider": "runpod", "source": "vol1", "region": "EU-RO-1"}

    def job(name, annotations=None, **volumes):
        return with_volumes(job_pod(name, "true", gpu="l4", annotations=annotations), **volumes)

    async def quote_the_request(body):
        return problem(422, json.dumps(body["env"]) + token.decode())

    cloud.answers["quoted"] = quote_the_request
    await stage.create(
        pool(volumes=[mapping]),
        secret("large", weights=random.Random(0).randbytes(100_000)),
        secret("small", token=token),
        job("large", model={"secret": {"secretName": "large"}}),
        job("unmapped", data=dataset),
        job("waived", {WITHOUT: "volumes/data"}, data=dataset, auth={"secret": {"secretName": "small"}}),
        job("mapped", out={"persistentVolumeClaim": {"claimName": "results"}}),
        job("quoted", auth={"secret": {"secretName": "small"}}),
    )
    await stage.start()
    for name in ("waived", "mapped"):
        await stage.status(name, phase="Succeeded")
    assert "***" in (await stage.status("quoted", phase="Failed"))["message"]

    assert "weights of the volume model (100000 bytes)" in stage.claim("large")["message"]
    assert (
        "the claim default/imagenet is not in the pool's spec.volumes" in stage.claim("unmapped")["message"]
    )
    assert len(cloud.creates()) == 3
    assert cloud.named("mapped")[0].centre == "EU-RO-1"
    (event,) = events(stage, "VolumesWaived")
    assert event["message"].endswith("leaves out the volumes data")
    visible = json.dumps([stage.stored(kind) for kind in ("pods", "events", "nodeclaims", "nodepools")])
    assert token.decode() not in visible and base64.b64encode(token).decode() not in visible


@on_runpod()
async def test_a_pool_that_can_never_rent_is_not_ready_and_a_gang_is_told_that_it_does_not_burst(stage):
    member = burst_pod("member", cards=8, annotations={"pod-group-name": "train"})
    await stage.create(pool("spot", capacityTypes=["Spot"]), pool(), member)
    controller = await stage.start()
    await asyncio.sleep(15)

    ready = {found["metadata"]["name"]: condition(found, "Ready") for found in stage.stored("nodepools")}
    assert (ready["cloud"]["status"], ready["spot"]["status"]) == ("True", "False")
    assert ready["spot"]["message"] == "runpod Spot: it has no Spot tier"
    runtime = controller.runtime
    (said,) = BurstComponent(runtime).explain(runtime.pods.get("default/member"))
    assert "gangs do not burst" in said


@on_runpod()
async def test_a_restartable_pod_comes_home_only_if_its_pool_opts_in_and_one_card_is_promised_once(stage):
    def replica(name):
        manifest = burst_pod(name)
        owner = {"apiVersion": "v1", "kind": "Node", "name": "a", "uid": fleet["metadata"]["uid"]}
        manifest["metadata"]["ownerReferences"] = [owner | {"controller": True}]
        return manifest

    def with_room():
        return {name for name in ("web-1", "web-2", "job") if stage.claim(name).get("fleetRoomSince")}

    fleet = await stage.create(node("a"))
    await stage.create(pool(), pod("local", cards=1))
    await stage.start()
    await stage.bound("local")
    await stage.create(replica("web-1"), replica("web-2"), job_pod("job", "sleep 5000"))
    for name in ("web-1", "web-2", "job"):
        await stage.status(name, phase="Running")
    await asyncio.sleep(30)
    assert with_room() == set()

    await stage.delete(pod("local"))
    await asyncio.sleep(400)
    assert len(with_room()) == 1 and stage.evicted == set()

    await stage.patch(pool(), {"spec": {"comeHome": {"after": "1m"}}})
    await stage.until(lambda: len(stage.cloud.live) == 2)
    await stage.create(replica("web-3"))
    assert await stage.bound("web-3") == "a"
    await asyncio.sleep(200)
    assert stage.evicted in ({"web-1"}, {"web-2"}) and len(stage.cloud.live) == 2


@on_runpod(Readings())
async def test_a_months_spending_outlives_its_pods_and_a_restart(stage):
    manifest = pool()
    manifest["spec"]["budget"] = {"maxMonthlyUSD": 0.55}
    await stage.create(manifest, job_pod("first", "sleep 600", gpu="l4"))
    await stage.start()
    await stage.status("first", phase="Succeeded")
    await stage.delete(pod("first"))
    await stage.until(lambda: not stage.stored("nodeclaims"))

    await stage.restart()
    await stage.create(job_pod("second", "true", gpu="l4"))
    await stage.until(lambda: stage.claim("second").get("reason") == "OverBudget")
    assert stage.stored("nodepools")[0]["status"]["spending"]["totalUSD"] == pytest.approx(0.085, abs=0.006)
    assert len(stage.cloud.creates()) == 1


@on_runpod()
async def test_a_pool_names_the_teams_and_providers_that_it_lists_in_vain(stage):
    listed = pool(volumes=[{"claim": "default/data", "provider": "modal", "source": "data"}])
    names = ("vision", "namespace/default", "*")
    listed["spec"]["budget"] = {"teams": [{"team": name, "maxHourlyUSD": 1} for name in names]}
    await stage.create(listed)
    await stage.start()

    async def readiness():
        await asyncio.sleep(30)
        (stored,) = stage.stored("nodepools")
        return condition(stored, "Ready")

    before = await readiness()
    assert before["status"] == "True"
    assert "there is no Team vision." in before["message"]
    assert "spec.volumes names modal" in before["message"]
    await stage.create(team("vision", "vision"))
    assert "Team" not in (await readiness())["message"]
