import asyncio
import base64
import json
import os

import pytest

from moorage.api.v1alpha1.routing import NEBULA
from moorage.kube.errors import RefusedError
from tests.support import ec2 as aws
from tests.support.builders import pod
from tests.support.burst import burst_pod, job_pod, pool
from tests.support.cluster import eventually
from tests.support.modal_server import modal_server


async def run_unseen_on_aws(cluster, burst, ec2):
    """The reply is lost, and the job ends before any listing. EC2 still has the machine and its console."""
    usual, launches = ec2.intercept, len(ec2.called("CreateFleet"))

    def no_listing_once_launched(form, request):
        if form["Action"] == "DescribeInstances" and len(ec2.called("CreateFleet")) > launches:
            return aws.refusal("RequestLimitExceeded")
        return usual(form, request)

    ec2.intercept, ec2.lose_fleet_replies = no_listing_once_launched, 1
    await cluster.create(job_pod("unseen", "work", gpu="t4"))
    await eventually(lambda: not ec2.lose_fleet_replies)
    machine = ec2.machines()[-1]
    ec2.consoles[machine.id] = "moorage-start\nmoorage-exit 0\n"
    machine.terminate()
    ec2.intercept = usual
    await burst.pod("unseen", phase="Succeeded")
    assert len(ec2.called("CreateFleet")) == launches + 1


async def test_pods_fail_over_across_tiers_and_providers_and_kubectl_execs_where_it_can(
    cluster, burst, monkeypatch
):
    for name in [name for name in os.environ if name.startswith(("AWS_", "MODAL_"))]:
        monkeypatch.delenv(name)
    async with aws.ec2_server() as ec2, modal_server() as modal:
        throttles = [aws.fleet_errors("RequestLimitExceeded")]

        def short_of_spot(form, _):
            if form["Action"] == "CreateFleet":
                spot = form["TargetCapacitySpecification.DefaultTargetCapacityType"] == "spot"
                return (
                    aws.fleet_errors("VcpuLimitExceeded") if spot else throttles.pop() if throttles else None
                )
            return None

        ec2.intercept, modal.queued_gpus = short_of_spot, {"A10G"}
        on_aws, on_modal, on_runpod = (
            {"name": "aws", "regions": [aws.REGION]},
            {"name": "modal"},
            {"name": "runpod"},
        )
        serving = {"command": ["serve"], "ports": [{"containerPort": 8000}]}
        await cluster.create(
            pool(
                providers=[on_runpod, on_aws, on_modal],
                capacityTypes=["Spot", "OnDemand"],
                failover={"blocklistTTL": "1h"},
            ),
            pool("closed", [on_aws, on_modal], egress={"mode": "Blocked"}),
            pool("queue", [on_modal, on_aws], failover={"startDeadline": "1s", "blocklistTTL": "1h"}),
            job_pod("machine", "work", gpu="t4"),
            burst_pod("boxed", gpu="l4", to="closed", main=serving),
        )
        settings = ("allowedProviders=[runpod,aws,modal]", f"providers.aws={json.dumps(ec2.options)}")
        await burst.start(*settings, env=aws.ENVIRON | modal.environ | {"RUNPOD_API_KEY": ""})

        claim = await burst.claim("machine", reason="Running")
        assert [(past.offer.capacity_type, past.outcome) for past in claim.status.history] == [
            ("Spot", "Quota"),
            ("OnDemand", "Throttled"),
        ]
        assert (claim.status.attempt.offer.provider, claim.status.hourly_usd) == ("aws", 0.526)
        stored = (await cluster.get(pool()))["status"]
        assert [block["scope"]["capacityType"] for block in stored["blocks"]] == ["Spot"]
        assert (stored["conditions"][0]["reason"], len(burst.cloud.calls)) == ("UnknownProvider", 0)
        await burst.pod("machine", phase="Running")
        ec2.consoles[claim.status.instance_id] = "moorage-start\nmoorage-log 1 working\n"
        assert await burst.kubectl("logs", "machine") == (0, "working\n", "")
        ec2.consoles[claim.status.instance_id] += "moorage-log 2 done\nmoorage-exit 0\n"
        ec2.power_off()
        await burst.pod("machine", phase="Succeeded")
        assert await burst.kubectl("logs", "machine") == (0, "working\ndone\n", "")

        await run_unseen_on_aws(cluster, burst, ec2)

        claim = await burst.claim("boxed", lambda status: status.endpoint)
        assert [skip.reason for skip in claim.status.skipped] == ["egress_policy_unsupported"]
        await burst.pod("boxed", phase="Running")
        connect = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "boxed-connect"}}
        assert base64.b64decode((await cluster.get(connect))["data"]["token"]) == b"connect-token"
        assert "connect-token" not in await burst.everything_visible()
        await cluster.delete(connect)
        typed, spdy = os.urandom(200_000).hex(), os.environ | {"KUBECTL_REMOTE_COMMAND_WEBSOCKETS": "false"}
        logs, piped, failed = await asyncio.gather(
            burst.kubectl("logs", "boxed"),
            burst.kubectl("exec", "-i", "boxed", "--", "cat", "a b", "", typed=typed.encode()),
            burst.kubectl("exec", "boxed", "--", "exit", "7", env=spdy),
        )
        assert logs == (0, "hello from modal\n", "")
        assert piped == (0, typed, '["cat", "a b", ""]')
        assert failed[0] == 7
        await cluster.delete(pod("boxed"), grace=30)
        await burst.no_claim("boxed")

        await cluster.create(burst_pod("queued", gpu="a10g", to="queue", main=serving))
        await eventually(lambda: modal.live)
        await burst.kill()
        await burst.start(*settings, env=aws.ENVIRON | modal.environ)
        claim = await burst.claim(
            "queued", lambda status: status.attempt and status.attempt.offer.provider == "aws"
        )
        assert (claim.status.history[0].outcome, modal.live) == ("NeverStarted", {})
        cluster.stop_processes()


async def test_a_set_keeps_its_boxes_and_a_box_ends_with_its_ttl_or_its_instance(cluster, burst):
    cloud = burst.cloud

    def manifest(kind, name, spec):
        return {"apiVersion": "moorage.dev/v1alpha1", "kind": kind, "metadata": {"name": name}, "spec": spec}

    async def phases(wanted):
        async def check():
            boxes = await cluster.list("moorage.dev/v1alpha1", "Sandbox")
            return {box["metadata"]["name"]: box.get("status", {}).get("phase") for box in boxes} == wanted

        await eventually(check)

    spec = {"nodePoolRef": "cloud", "acceleratorType": "l4", "env": [{"name": "A", "value": "b"}]}
    group = manifest("SandboxSet", "set", {"replicas": 2, "template": {"spec": spec}})
    brief = manifest(
        "Sandbox",
        "brief",
        {"nodePoolRef": "cloud", "image": "brief", "ttl": "1s", "resources": {"limits": {"cpu": 4}}},
    )
    await cluster.create(pool(), group, brief)
    await burst.start()

    await phases({"set-0": "Ready", "set-1": "Ready", "brief": "Expired"})
    await eventually(lambda: cloud.named("brief")[0].deleted_at)
    assert cloud.asked("brief")[0]["cpu"]["vcpuCount"] == 4
    assert [(body["entrypoint"][-2:], body["env"]) for body in cloud.asked("ubuntu:24.04")] == [
        (["sleep", "infinity"], {"A": "b"})
    ] * 2
    with pytest.raises(RefusedError, match="only ttl can be changed"):
        await cluster.patch(
            manifest("Sandbox", "set-0", {}), {"spec": {"env": [{"name": "A", "value": "c"}]}}
        )

    instance_id = (await cluster.get(pod("set-0")))["metadata"]["annotations"][f"{NEBULA}/instance-id"]
    cloud.account.rentals[instance_id].deleted_at = 1
    await phases({"set-0": "Failed", "set-1": "Ready", "brief": "Expired"})
    assert (await burst.kubectl("scale", "sbs/set", "--replicas=1"))[0] == 0
    await phases({"set-1": "Ready", "brief": "Expired"})
    assert len(cloud.creates) == 3
