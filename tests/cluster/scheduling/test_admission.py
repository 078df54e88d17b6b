"""The webhook and the guard, behind a real API server."""

import asyncio
import base64
import ssl

import pytest

from moorage.agent.component import ACCOUNT
from moorage.api import hami
from moorage.api.k8s.devices import CLASS_RESOURCE_PREFIX
from moorage.api.k8s.pods import EPOCH, PODS
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.api.v1alpha1 import handover
from moorage.api.v1alpha1.routing import SCHEDULERS_ALONE
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.kube.errors import ForbiddenError, KubeError, RefusedError
from moorage.runtime.component import Rule
from moorage.sandbox.setup import account_kubeconfig
from moorage.scheduling.manifests import REPAIR_GROUP
from moorage.scheduling.webhook_manifests import WEBHOOK
from tests.support import dra
from tests.support.bad_requests import assert_refuses_bad_bodies
from tests.support.builders import container, node, pod, quota, real_node
from tests.support.cluster import Cluster, eventually

SECRET = {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": WEBHOOK, "namespace": SYSTEM_NAMESPACE}}


def plain(name, **options):
    return pod(name, schedulerName="default-scheduler", **options)


async def authority(cluster):
    return base64.b64decode((await cluster.get(SECRET))["data"]["ca.crt"]).decode()


async def test_the_webhook_takes_over_gpu_pods_and_its_outage_touches_no_others(cluster):
    await cluster.namespace("off", {hami.WEBHOOK_LABEL: "ignore"})
    await cluster.create(real_node("a", agent="Ready"), quota(mib=4000))
    controller = await cluster.start_with_webhook()

    await cluster.create(plain("share", containers=[container(extra={hami.GPU_MEMORY: 3000})]))
    bound = await cluster.bound("share")
    assert (bound.spec.scheduler_name, bound.spec.containers[0].resources.limits[hami.GPU]) == (
        "moorage",
        "1",
    )
    assert bound.metadata.annotations["moorage.dev/env.main.memory-0"] == "3000m"
    for key in bound.metadata.annotations:
        with pytest.raises(ForbiddenError, match="belongs to the scheduler"):
            await cluster.patch(pod("share"), {"metadata": {"annotations": {key: None}}})
    assert (await cluster.create(plain("in", labels={"moorage.dev/schedule": "true"})))["spec"][
        "schedulerName"
    ] == "moorage"

    with pytest.raises(ForbiddenError, match=r"is in MiB.*Write 16384"):
        await cluster.create(plain("bytes", mib="16Gi"))
    with pytest.raises(ForbiddenError, match="exceeding resource quota"):
        await cluster.create(plain("over", mib=1001))
    await cluster.create(pod("unseen", namespace="off", mib=100))
    await cluster.waiting("unseen", "off", saying="HandoverMismatch")
    tls = ssl.create_default_context(cadata=await authority(cluster))
    await assert_refuses_bad_bodies([f"https://{cluster.webhook_address}/webhook"], ssl=tls)

    controller.stop(0)
    with pytest.raises(KubeError, match="failed calling webhook"):
        await cluster.create(plain("during", mib=100))
    for unguarded in (plain("whole", cards=1), pod("named", mib=100), pod("bound", cards=1, on="a")):
        with pytest.raises(KubeError, match="failed calling webhook"):
            await cluster.create(unguarded)
    await cluster.create(
        plain("cpu"),
        plain("ignored", mib=100, labels={hami.WEBHOOK_LABEL: "ignore"}),
        plain("elsewhere", namespace="off", mib=100),
        pod("theirs", mib=100, schedulerName="volcano"),
    )


async def test_the_webhook_takes_over_pods_that_want_devices_and_lets_them_pass_while_it_is_down(cluster):
    await cluster.create(dra.device_class("gpus"))
    controller = await cluster.start_with_webhook()

    async def schedulers(suffix):
        pods = (
            plain(f"claim-{suffix}", resourceClaims=[{"name": "gpu", "resourceClaimName": "gpu"}]),
            plain(f"class-{suffix}", containers=[container(extra={f"{CLASS_RESOURCE_PREFIX}gpus": 1})]),
            plain(f"plugin-{suffix}", containers=[container(extra={"example.com/nic": 1})]),
        )
        return [(await cluster.create(one))["spec"]["schedulerName"] for one in pods]

    assert await schedulers("up") == ["moorage", "moorage", "default-scheduler"]
    controller.stop(0)
    assert await schedulers("down") == ["default-scheduler"] * 3


async def test_only_labelled_namespaces_are_seen_if_so_set_and_a_renewal_refuses_no_pod(cluster):
    await cluster.namespace("on", {"moorage.dev/webhook": "enabled"})
    await cluster.namespace("kube-public", {"moorage.dev/webhook": "enabled"})
    await cluster.start_with_webhook(
        "scheduling.webhook.allNamespaces=false", "scheduling.webhook.certificateDays=30"
    )
    assert (await cluster.create(plain("out", mib=100)))["spec"]["schedulerName"] == "default-scheduler"
    first = await authority(cluster)

    # To a replica that wants a year, a month is the last third of a certificate's life.
    await cluster.start_controller("scheduling.webhook.listen=127.0.0.1:0")
    second = await authority(cluster)
    assert second != first

    async def first_replica_has_changed_over():
        path, manifest = PODS.path("on"), plain("p", namespace="on", mib=100)
        assert b'"moorage"' in await cluster.client.call("POST", path, manifest, params={"dryRun": "All"})
        host, port = cluster.webhook_address.split(":")
        try:
            _, writer = await asyncio.open_connection(
                host, port, ssl=ssl.create_default_context(cadata=second)
            )
        except ssl.SSLCertVerificationError:
            return False
        writer.close()
        return True

    await eventually(first_replica_has_changed_over)
    await cluster.remove_admission()
    await cluster.namespace("kube-public")


async def test_nobody_but_the_scheduler_writes_an_allocation(cluster):
    await cluster.create(
        node("a"), pod("p", mib=4000), plain("unbound", mib=100), plain("other"), plain("legacy")
    )
    await cluster.install_policies()
    controller = await cluster.start_controller()
    await cluster.bound("p")
    rights = Rule("", ("pods", "pods/status", "pods/binding", "bindings"), ("create", "get", "patch"))
    corrupt = {"metadata": {"annotations": {hami.ALLOCATED: "GPU-a-0,NVIDIA,abc,0:;"}}}

    def binding(name, notes):
        return {"metadata": {"name": name, "annotations": notes}, "target": {"name": "a"}}

    async with connect(Target(await cluster.account("author", rights))) as client:
        author = Cluster(cluster.plane, client, cluster.logs)
        epoch = (await cluster.bound("p")).metadata.annotations[EPOCH]
        forged = {hami.ALLOCATED: "junk", hami.ASSIGNED_NODE: "a"}
        attempts = [
            lambda: author.create(pod("forged", mib=100, on="a", holding="junk")),
            *(
                lambda key=key: author.create(pod("forged", annotations={key: "x"}))
                for key in SCHEDULERS_ALONE
            ),
            lambda: author.patch(pod("p"), corrupt),
            lambda: author.patch(pod("p"), corrupt, "status"),
            lambda: author.patch(pod("p"), {"metadata": {"annotations": None}}),
            lambda: author.patch(pod("p"), {"metadata": {"annotations": {hami.BIND_PHASE: "allocating"}}}),
            lambda: author.patch(pod("unbound"), corrupt),
            lambda: author.patch(
                pod("unbound"), {"metadata": {"annotations": {handover.INJECTED: "injected"}}}
            ),
            lambda: cluster.patch(pod("p"), corrupt),
            lambda: client.call(
                "POST", PODS.path("default", "unbound", "binding"), binding("unbound", forged)
            ),
            lambda: client.call(
                "POST", "/api/v1/namespaces/default/bindings", binding("unbound", forged | {EPOCH: epoch})
            ),
        ]
        for attempt in attempts:
            with pytest.raises(ForbiddenError, match="belongs to the scheduler"):
                await attempt()

        # All else is left alone, other schedulers' Bindings included.
        await author.patch(pod("p"), {"metadata": {"annotations": {"example.com/note": "mine"}}})
        await client.call(
            "POST", PODS.path("default", "other", "binding"), binding("other", {"example.com/by": "x"})
        )
        await client.call("POST", "/api/v1/namespaces/default/bindings", binding("legacy", None))

    async with connect(Target(await cluster.hami_account())) as client:
        plugin = Cluster(cluster.plane, client, cluster.logs)
        await plugin.patch(
            pod("p"), {"metadata": {"annotations": {hami.BIND_PHASE: "failed", hami.TO_ALLOCATE: ""}}}
        )
        with pytest.raises(ForbiddenError):
            await plugin.patch(pod("p"), corrupt)

    controller.stop()
    controller = await cluster.start_controller()
    await cluster.create(pod("after", mib=100))
    await cluster.bound("after")

    repair = (
        "--as=admin",
        "--as-group=system:masters",
        f"--as-group={REPAIR_GROUP}",
        "annotate",
        "--overwrite",
    )
    kubectl = (cluster.plane.binaries / "kubectl", f"--kubeconfig={cluster.plane.kubeconfig}")
    child = await asyncio.create_subprocess_exec(
        *kubectl, *repair, "pod/p", f"{hami.ALLOCATED}=GPU-a-0,NVIDIA,1,0:;"
    )
    assert await child.wait() == 0


async def test_hamis_scheduler_may_place_the_devices_that_moorage_does_not_drive(cluster):
    ascend = pod("ascend", extra={"huawei.com/Ascend910B": 1}, schedulerName="hami-scheduler")
    await cluster.create(node("a"), ascend, pod("nvidia", cards=1, schedulerName="hami-scheduler"))
    await cluster.install_policies()
    common = {hami.ASSIGNED_NODE: "a", hami.ASSIGNED_TIME: "1", hami.BIND_TIME: "1", hami.BIND_PHASE: "x"}
    placed = {"metadata": {"annotations": common | {"hami.io/Ascend910B-devices-allocated": "0,A,1,0:;"}}}
    pods = Rule("", ("pods", "pods/binding"), ("create", "patch"))

    async with connect(Target(await cluster.account("author", pods))) as client:
        with pytest.raises(ForbiddenError, match="belongs to the scheduler"):
            await Cluster(cluster.plane, client, cluster.logs).patch(ascend, placed)

    rights = (Rule("", ("nodes",), ("patch",)), pods)
    async with connect(Target(await cluster.account("hami-scheduler", *rights))) as client:
        scheduler = Cluster(cluster.plane, client, cluster.logs)
        await scheduler.patch(ascend, placed)
        binding = {"metadata": {"name": "ascend"}, "target": {"name": "a"}}
        await client.call("POST", PODS.path("default", "ascend", "binding"), binding)
        with pytest.raises(ForbiddenError, match="belongs to the scheduler"):
            await scheduler.patch(pod("nvidia"), placed)
        with pytest.raises(ForbiddenError, match="belongs to the scheduler"):
            await scheduler.patch(ascend, {"metadata": {"annotations": {hami.ALLOCATED: "x"}}})


async def test_an_agent_may_write_only_the_registration_of_its_own_node(cluster):
    await cluster.create(node("a"), node("b"))
    await cluster.install_policies()
    registration = {"metadata": {"annotations": {hami.REGISTRATION: "[]"}}}

    async with connect(
        Target(await account_kubeconfig(cluster.client, cluster.plane, ACCOUNT, node="a"))
    ) as client:
        agent = Cluster(cluster.plane, client, cluster.logs)
        await agent.patch(node("a"), registration, "status")
        for name, patch, subresource in (
            ("b", registration, "status"),
            ("a", {"metadata": {"labels": {"pool": "secret"}}}, "status"),
            ("a", {"metadata": {"annotations": {hami.CARD_CORDON: "x"}}}, "status"),
            ("a", {"metadata": {"annotations": {hami.LOCK: "2027-01-07T00:00:00Z"}}}, "status"),
            ("a", {"spec": {"unschedulable": True}}, ""),
        ):
            with pytest.raises(RefusedError):
                await agent.patch(node(name), patch, subresource)
