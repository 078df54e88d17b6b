import asyncio
import base64
import json
import ssl

import aiohttp
import pytest

from moorage.api.v1alpha1.routing import NEBULA, TAKEN_BY
from moorage.kube.errors import RefusedError
from moorage.sandbox.cloud_model import ScriptedRun
from moorage.sandbox.setup import account_kubeconfig
from tests.support.builders import container, node, pod
from tests.support.burst import AWKWARD_ARGS, AWKWARD_VALUE, burst_pod, job_pod, pool, when
from tests.support.cluster import eventually
from tests.support.runpod import KEY


def secret(name, data, **more):
    return {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name, "namespace": "default"}} | {
        "data": {key: base64.b64encode(value.encode()).decode() for key, value in data.items()},
        **more,
    }


async def test_a_pod_that_does_not_fit_the_fleet_runs_in_the_cloud_and_still_looks_like_a_pod(cluster, burst):
    cloud = burst.cloud
    cloud.start_seconds = 3600
    await cluster.create(node("a"), pool(burstAfter="2s", budget=10), burst_pod("local"))
    controller = await burst.start()
    assert (await cluster.bound("local")).spec.node_name == "a"
    main = {"command": ["sh", "-c", "echo one; echo two"], "ports": [{"containerPort": 8000}]}
    await cluster.create(burst_pod("remote", mib=30000, main=main), pod("not-opted-in", cards=1))

    starting = await burst.pod("remote", phase="Pending", reason="Initializing")
    claim = await burst.claim("remote", phase="Bound")
    (rental,) = cloud.live
    assert rental.created_at >= when(starting["metadata"]["creationTimestamp"]) + 2
    assert (rental.body["gpu"], rental.body["ports"]) == ({"id": "NVIDIA A40", "count": 1}, [])
    assert (claim.status.instance_id, claim.status.hourly_usd) == (rental.id, 0.49)
    assert claim.metadata.finalizers == ("moorage.dev/terminate-instance",)

    rental.starts_at = 0
    running = await burst.pod("remote", phase="Running")
    assert running["spec"]["nodeName"] == "moorage-cloud"
    assert running["metadata"]["annotations"][f"{NEBULA}/instance-id"] == rental.id
    assert {c["type"]: c["status"] for c in running["status"]["conditions"]}["Ready"] == "True"
    assert [t.get("tolerationSeconds") for t in running["spec"]["tolerations"]] == [None, None]
    assert list(await burst.claims()) == ["remote"]
    assert await controller.metric("moorage_burst_hourly_usd", pool="cloud") == 0.49
    assert await controller.metric("moorage_burst_claim_cost_usd", pod="remote") > 0

    tail, limited, refused, listed, status, audit, why, mistyped = await asyncio.gather(
        burst.kubectl("logs", "remote", "--tail=1"),
        burst.kubectl("logs", "-f", "remote", "--limit-bytes=9"),
        burst.kubectl("exec", "remote", "--", "true"),
        cluster.moorage("burst", "list", "-o", "json"),
        cluster.moorage("status", "-o", "json"),
        cluster.moorage("audit"),
        cluster.moorage("explain", "remote"),
        cluster.moorage("burst", "list", "--pool=clod"),
    )
    assert why[1].startswith("default/remote: Placed. It is on moorage-cloud")
    assert mistyped[0] == 1 and "Use one of: cloud" in mistyped[2]
    assert (tail, limited) == ((0, "two\n", ""), (0, "simulated", ""))
    assert refused[0] == 1 and "runpod has no exec" in refused[2]
    assert [(row["pod"], row["provider"], row["accelerator"]) for row in json.loads(listed[1])] == [
        ("default/remote", "runpod", "a40:1")
    ]
    assert [shown["name"] for shown in json.loads(status[1])["nodes"]] == ["a"]
    assert audit[0] == 0

    virtual = await cluster.get(node("moorage-cloud"))
    url = f"https://127.0.0.1:{virtual['status']['daemonEndpoints']['kubeletEndpoint']['Port']}"
    account = json.loads(
        (await account_kubeconfig(cluster.client, cluster.plane, "moorage-controller")).read_text()
    )
    tls = ssl._create_unverified_context()
    for token, code in (
        ("", 401),
        ("wrong", 401),
        (account["users"][0]["user"]["token"], 403),
        (cluster.plane.token, 200),
    ):
        headers = {"Authorization": f"Bearer {token}"}
        async with aiohttp.ClientSession(headers=headers) as session:
            reply = await session.get(f"{url}/containerLogs/default/remote/main?limitBytes=3", ssl=tls)
            assert reply.status == code

    await cluster.delete(pod("remote"), grace=30)
    await burst.no_claim("remote")
    assert cloud.live == [] and await cluster.get(pod("remote")) is None
    await cluster.delete(pool())

    async def node_is_gone():
        return await cluster.get(node("moorage-cloud")) is None

    await eventually(node_is_gone)


async def test_a_job_completes_and_a_bad_command_fails_with_its_own_exit_code(cluster, burst):
    cloud = burst.cloud
    template = job_pod("work", "echo result; sleep 1", gpu="l4")
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "work", "namespace": "default"}}
    job["spec"] = {
        "template": {"metadata": {"labels": template["metadata"]["labels"]}, "spec": template["spec"]}
    }
    cluster.start_controller_manager("job")
    await cluster.create(
        pool(),
        job,
        job_pod("bad", "sleep 0; exit 3", gpu="L4"),
        job_pod("retried", "sleep 0; exit 1", gpu="l4", restartPolicy="OnFailure"),
        job_pod("no-shell", "sleep 0", gpu="l4"),
        job_pod("late", "sleep infinity", gpu="l4", activeDeadlineSeconds=1),
        burst_pod("no-command", gpu="l4", restartPolicy="Never"),
        burst_pod("lost", gpu="l4"),
    )

    async def without_a_shell(request, handler):
        response = await handler(request)
        cloud.named("no-shell")[0].run = ScriptedRun(["exec /bin/sh: no such file"], seconds=0)
        return response

    cloud.on("POST", "/pods", without_a_shell, saying='"no-shell"')
    await burst.start()

    (state,) = (await burst.pod("bad", phase="Failed"))["status"]["containerStatuses"]
    assert state["state"]["terminated"]["exitCode"] == 3
    assert "left no exit code" in (await burst.pod("no-shell", phase="Failed"))["status"]["message"]
    await burst.pod("late", phase="Failed", reason="DeadlineExceeded")
    assert (
        "needs spec.containers[0].command"
        in (await burst.pod("no-command", reason="NoCandidate"))["status"]["message"]
    )
    (state,) = (await burst.pod("retried", phase="Running", reason="CrashLoopBackOff"))["status"][
        "containerStatuses"
    ]
    assert state["restartCount"] >= 1 and state["lastState"]["terminated"]["exitCode"] == 1
    await cluster.delete(pod("retried"))
    await burst.pod("lost", phase="Running")
    cloud.named("lost")[0].status = "EXITED"
    await burst.pod("lost", phase="Failed", reason="Terminated")

    async def complete():
        return any(c["type"] == "Complete" for c in (await cluster.get(job))["status"].get("conditions", ()))

    await eventually(complete)
    await eventually(lambda: cloud.live == [])
    assert [len(cloud.named(image)) for image in ("work", "bad", "no-command")] == [1, 1, 0]
    assert (await burst.kubectl("logs", "job/work"))[1] == "simulated: work does not really run\nresult\n"
    claim = await burst.claim("bad", phase="Terminated", hourly_usd=0)
    assert claim.status.cost_usd > 0


async def test_what_a_pod_says_arrives_exactly_or_is_refused_by_name_and_secrets_stay_out_of_sight(
    cluster, burst
):
    cloud, password, token = burst.cloud, "hunter2-pass", "s3cr3t-env-value"
    auths = {"auths": {"registry.example": {"auth": base64.b64encode(f"me:{password}".encode()).decode()}}}
    await cluster.apply(
        secret("burst-env", {"TOKEN": token}),
        secret("burst-pull", {".dockerconfigjson": json.dumps(auths)}, type="kubernetes.io/dockerconfigjson"),
    )
    env = [{"name": "ODD", "value": AWKWARD_VALUE}, {"name": "URL", "value": "x/$(S_TOKEN)/$$(ODD)/$(NONE)"}]
    env += [{"name": "NODE", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}}]
    main = {"env": env, "envFrom": [{"prefix": "S_", "secretRef": {"name": "burst-env"}}]}
    main |= {"image": "registry.example/private", "command": ["sh", "-c"], "args": list(AWKWARD_ARGS)}
    private = {"gpu": "l4", "imagePullSecrets": [{"name": "burst-pull"}]}
    cloud.on(
        "POST",
        "/pods",
        (422, f"bad values {token} {json.dumps(AWKWARD_VALUE)} {password} {KEY}"),
        saying="/echoed",
    )
    missing = {"env": [{"name": "A", "valueFrom": {"configMapKeyRef": {"name": "burst-later", "key": "a"}}}]}
    await cluster.namespace("outsiders")
    await cluster.create(
        pool(teams=["namespace/default"]),
        burst_pod("exact", main=main, restartPolicy="Never", **private),
        burst_pod("twin", main=main, annotations={"moorage.dev/publish-ports": "22/tcp"}, **private),
        burst_pod("echoed", main=main | {"image": "registry.example/echoed"}, **private),
        burst_pod("volume", gpu="l4", volumes=[{"name": "scratch", "hostPath": {"path": "/tmp"}}]),
        burst_pod("sidecar", gpu="l4", initContainers=[container("proxy", restartPolicy="Always")]),
        burst_pod("unset", gpu="l4", main=missing),
        burst_pod("outsider", gpu="l4", namespace="outsiders"),
        burst_pod("poolless", gpu="l4", to="nowhere"),
    )
    await burst.start()

    await burst.pod("exact", phase="Running")
    await burst.pod("twin", phase="Running", podIP="192.0.2.1")
    exact, twin = sorted(cloud.asked("registry.example/private"), key=lambda body: body["ports"])
    assert exact["env"] == {
        "S_TOKEN": token,
        "ODD": AWKWARD_VALUE,
        "URL": f"x/{token}/$(ODD)/$(NONE)",
        "NODE": "moorage-cloud",
    }
    assert (exact["entrypoint"][0], exact["entrypoint"][-2:], exact["cmd"]) == (
        "/bin/sh",
        ["sh", "-c"],
        list(AWKWARD_ARGS),
    )
    assert (twin["entrypoint"], twin["ports"]) == (["sh", "-c"], ["22/tcp"])
    ((registry, entry),) = cloud.account.registries.items()
    assert (exact["registry"], twin["registry"], entry.password) == (registry, registry, password)
    assert "mounts" not in exact and not any(method == "PATCH" for _, method, _ in cloud.calls)

    for name, reason, words in (
        ("volume", "UnsupportedField", "spec.volumes[0] (scratch)"),
        ("sidecar", "UnsupportedField", "spec.initContainers[0] (proxy)"),
        ("unset", "ConfigError", "the ConfigMap burst-later does not exist"),
        ("poolless", "NoPool", "there is no NodePool nowhere"),
        ("echoed", "ProvisionFailed", "InvalidRequest: POST /pods: bad values ***"),
    ):
        assert words in (await burst.pod(name, reason=reason))["status"]["message"]
    await burst.claim("outsider", reason="TeamNotAllowed")
    assert len(cloud.creates) == 3
    visible = await burst.everything_visible()
    assert [text for text in (token, password, KEY, "second line") if text in visible] == []

    later = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "burst-later"}, "data": {"a": "1"}}
    await cluster.create(later)
    await burst.pod("unset", phase="Running")
    for manifest in (later, pod("exact"), pod("twin")):
        await cluster.delete(manifest)
    await eventually(lambda: cloud.account.registries == {})


async def test_the_budget_counts_what_is_in_flight_or_being_deleted_and_a_waiting_pod_stays_the_fleets(
    cluster, burst
):
    cloud, answer = burst.cloud, asyncio.Event()

    async def slowly(request, handler):
        await answer.wait()
        return await handler(request)

    cloud.on("POST", "/pods", slowly)
    cloud.on("DELETE", "/pods/.*", (500, "not now"))
    cloud.on("DELETE", "/pods/.*", slowly)
    await cluster.create(pool(budget=0.5), burst_pod("first"))
    await burst.start()
    await eventually(lambda: cloud.creates)
    await cluster.create(burst_pod("second"), burst_pod("third"))
    await burst.claim("second", reason="OverBudget")
    answer.set()
    await burst.pod("first", phase="Running")
    answer.clear()
    await cluster.delete(pod("first"), grace=30)
    await burst.claim("first", lambda status: status.attempt.failed_deletes, phase="Terminating")
    assert len(cloud.creates) == 1
    assert TAKEN_BY not in (await cluster.get(pod("second")))["metadata"].get("annotations", {})
    explained, offers = await asyncio.gather(
        cluster.moorage("explain", "second"), cluster.moorage("burst", "offers", "--gpu=h100")
    )
    assert "Skipped runpod OnDemand l4:1 (NVIDIA L4): over_budget" in explained[1]
    assert "Skipped runpod Spot: capacity_type_unsupported" in explained[1]
    assert [line.split()[6] for line in offers[1].splitlines()] == ["USD/H", "2.890", "3.490"]

    await cluster.create(node("a"))
    local = await cluster.bound_count(2)
    (placed,) = [found.metadata.name for found in local if found.spec.node_name == "a"]
    (waiting,) = {"second", "third"} - {placed}
    await burst.no_claim(placed)

    assert (await cluster.moorage("burst", "pause"))[:2] == (0, "NodePool cloud is paused.\n")
    await burst.claim(waiting, reason="PoolPaused")
    answer.set()
    await burst.no_claim("first")
    asked, dry = await asyncio.gather(
        cluster.moorage("burst", "resume"), cluster.moorage("burst", "resume", "--dry-run")
    )
    assert (asked[0], dry[:2], len(cloud.creates)) == (2, (0, "NodePool cloud would be resumed.\n"), 1)
    assert (await cluster.moorage("burst", "resume", "cloud", "--yes"))[0] == 0
    await burst.pod(waiting, phase="Running")


async def test_the_api_server_refuses_a_pool_that_makes_no_sense(cluster):
    for spec, words in (
        ({"strategy": "Weighted"}, "needs a weight on every provider"),
        ({"egress": {"mode": "Allowlist"}}, "targets is required"),
        ({"egress": {"mode": "Blocked", "targets": ["a.example"]}}, "forbidden with any other"),
        ({"egress": {"mode": "Allowlist", "targets": ["a,b"]}}, "spec.egress.targets[0]"),
        ({"providers": [{"name": "aws"}, {"name": "aws"}]}, "list each provider once"),
        ({"providers": []}, "spec.providers"),
        ({"burstAfter": "soon"}, "spec.burstAfter"),
        ({"budget": -1}, "spec.budget.maxHourlyUSD"),
    ):
        with pytest.raises(RefusedError) as refusal:
            await cluster.create(pool(**spec))
        assert words in str(refusal.value)
