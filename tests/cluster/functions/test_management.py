"""The management routes, the author's commands, and tasks."""

import asyncio
import base64
import json

import jsonschema
import pytest
import yaml

from moorage.api.meta import API
from moorage.api.v1alpha1.instances import RECORDS
from moorage.api.v1alpha1.tasks import TASKS
from moorage.kube.errors import RefusedError
from tests.support.cluster import eventually
from tests.support.data import data_file
from tests.support.functions import PORT, function

CREATE = {
    "name": "Up_scale",
    "containerImage": "reg.example/upscale:3",
    "inferenceUrl": "/run",
    "inferencePort": PORT,
    "containerArgs": "--fast '$(HOME) x'",
    "containerEnvironment": [{"key": "MODE", "value": "x4"}],
    "secrets": [{"name": "db.pass", "value": "s3cret"}],
    "rateLimit": {"rateLimit": "2-H"},
    "health": {
        "protocol": "HTTP",
        "uri": "/v2/health/ready",
        "port": PORT,
        "timeout": "PT5S",
        "expectedStatusCode": 204,
    },
    "limits": {"nvidia.com/gpumem": 1000},
}
GPU = {"gpu": "A10", "instanceType": "NCP.GPU.A10_1x"}
DEPLOY = {"deploymentSpecifications": [GPU | {"minInstances": 1, "maxInstances": 2}]}


async def test_a_function_lives_its_whole_life_through_the_routes(serving):
    components = yaml.safe_load(data_file("openapi/nvcf.yaml").read_text())["components"]
    cluster = serving.cluster
    await asyncio.gather(cluster.start_controller(), serving.start_gateway(), cluster.namespace("other"))
    key, foreign = await serving.key("default", "admin"), await serving.key("other", "admin")

    async def ask(method, path, body=None, schema=None, status=200, key=key):
        reply = await serving.request(method, f"/v2/nvcf/{path}", json=body, key=key)
        assert (reply.status, b"s3cret" in reply.body) == (status, False), reply.body
        if schema:
            jsonschema.validate(
                reply.json, {"$ref": f"#/components/schemas/{schema}", "components": components}
            )
        return reply.json if reply.body else None

    for wrong, named in (
        ({"name": "-x"}, "name"),
        ({"privileged": True}, "privileged"),
        ({"helmChart": "https://charts.test/a.tgz"}, "helmChart"),
        ({"rateLimit": {"rateLimit": "1-S,2-S"}}, "twice"),
        ({"containerEnvironment": [{"key": "NVCF_X", "value": "1"}]}, "reserved"),
        ({"secrets": [{"name": "a", "value": ""}]}, "secret"),
    ):
        assert named in (await ask("POST", "functions", CREATE | wrong, status=400))["detail"]
    assert await serving.functions() == []

    made = (await ask("POST", "functions", CREATE, "FunctionResponse"))["function"]
    assert made["health"] == CREATE["health"]
    fn, at = made["id"], f"functions/{made['id']}/versions/{made['versionId']}"
    assert (made["status"], made["secrets"], (await serving.call(fn)).status) == (
        "INACTIVE",
        ["db.pass"],
        404,
    )
    deployment = (await ask("POST", f"deployments/{at}", DEPLOY, "DeploymentResponse"))["deployment"]
    await ask("POST", f"deployments/{at}", DEPLOY, status=400)

    async def wrong_status():
        return "answers 200, not 204" in str(await cluster.client.list(RECORDS))

    await eventually(wrong_status)
    early = asyncio.create_task(serving.call(fn))
    await eventually(lambda: serving.gateways[0].metric("moorage_gateway_queued_calls"))
    serving.containers.health = 204
    assert (await early).status == 200
    await serving.until_status(fn, ["ACTIVE"])
    assert len((await ask("GET", at, schema="FunctionResponse"))["function"]["activeInstances"]) == 1
    await ask("GET", f"deployments/{deployment['deploymentId']}", schema="DeploymentResponse")
    assert (await ask("GET", "functions", schema="ListFunctionsResponse", key=foreign))["functions"] == []
    for method, path in (
        ("GET", at),
        ("DELETE", at),
        ("DELETE", f"deployments/{at}"),
        ("PUT", f"secrets/{at}"),
    ):
        await ask(method, path, status=404, key=foreign)

    assert [(await serving.call(fn)).status for _ in range(2)] == [200, 429]
    await ask("DELETE", f"ratelimit/{at}", status=204)
    assert (await serving.call(fn)).status == 200
    await ask("PUT", f"secrets/{at}", {"secrets": [{"name": "next", "value": {"a": 1}}]}, status=204)
    (pod,) = await cluster.list("v1", "Pod")
    named = {
        "apiVersion": "v1",
        "kind": "Secret",
        "metadata": {"name": pod["spec"]["volumes"][0]["secret"]["secretName"]},
    }
    assert json.loads(base64.b64decode((await cluster.get(named))["data"]["secrets.json"])) == {
        "next": {"a": 1}
    }
    assert (await ask("PUT", at, {"tags": ["a:b"]}, "FunctionResponse"))["function"]["tags"] == ["a:b"]
    (stored,) = await cluster.list(API, "FunctionVersion")
    with pytest.raises(RefusedError, match="cannot be changed"):
        await cluster.patch(stored, {"spec": {"template": {"image": "other"}}})

    scale_id = deployment["deploymentSpecifications"][0]["gpuSpecificationId"]
    resize = f"deployments/{deployment['deploymentId']}/gpu-specifications/{scale_id}"
    await ask("PATCH", resize, {"minInstances": 3}, status=400)
    assert (await ask("PATCH", resize, {"minInstances": 2}))["gpuSpecification"]["minInstances"] == 2
    await serving.until_pods(2, ready=True)

    # A second version takes all the traffic once it has all the weight.
    second = (await ask("POST", f"functions/{fn}/versions", CREATE | {"rateLimit": None}))["function"][
        "versionId"
    ]
    await ask("POST", f"deployments/functions/{fn}/versions/{second}", DEPLOY)
    (owner,) = await cluster.list(API, "Function")
    await cluster.patch(owner, {"spec": {"traffic": [{"version": second, "weight": 1}]}})
    await serving.until_status(fn, ["ACTIVE", "ACTIVE"])
    chosen = {dict((await serving.call(fn)).json["headers"])["NVCF-FUNCTION-VERSION-ID"] for _ in range(20)}
    assert chosen == {second}

    shares = [{"version": made["versionId"], "weight": 1}, {"version": second, "weight": 3}]
    await cluster.patch(owner, {"spec": {"traffic": shares}})

    async def to_first():
        return dict((await serving.call(fn)).json["headers"])["NVCF-FUNCTION-VERSION-ID"] != second

    await eventually(to_first)
    # 150 are expected, and these bounds are over five standard deviations away.
    assert 90 < sum([await to_first() for _ in range(600)]) < 210

    pinned = {"Hold": "end", "function-version-id": made["versionId"]}
    held = [asyncio.create_task(serving.call(fn, "held", pinned)) for _ in range(3)]
    await eventually(lambda: serving.containers.runs[b"held"] == 2)
    await eventually(lambda: serving.gateways[0].metric("moorage_gateway_queued_calls"))
    ended = await ask("DELETE", f"deployments/{at}?graceful=true", schema="FunctionResponse")
    assert "undeploying" in (await ask("POST", f"deployments/{at}", DEPLOY, status=400))["detail"]
    serving.containers.gate("end").set()
    assert (ended["function"]["status"], [(await call).status for call in held]) == ("INACTIVE", [200] * 3)
    for version in (made["versionId"], second):
        await ask("DELETE", f"functions/{fn}/versions/{version}", status=204)
    await serving.until_empty()
    assert (await ask("GET", "functions/ids"), await serving.pods()) == ({"functionIds": []}, [])

    for spec in (
        {"burst": {"pool": "cloud", "publicEndpoint": False}},
        {"burst": {"pool": "cloud", "publicEndpoint": True}, "secretName": "s"},
        {"burst": {"pool": "cloud", "publicEndpoint": True}},
        {"scale": {"min": 2}},
    ):
        with pytest.raises(RefusedError, match=r"burst|min may not"):
            await cluster.create(function("bad", **spec))

    grouping = await cluster.create(function("grouping", image=None))

    async def told():
        return "resources needs an image" in str((await cluster.get(grouping)).get("status"))

    await eventually(told)

    async def task_after(change):
        body = {"name": "tune", "containerImage": "example/tune:1", "gpuSpecification": GPU | change}
        return (await serving.request("POST", "/v1/nvct/tasks", json=body, key=key)).json["task"]["id"]

    async def task_status(task_id, wanted):
        async def reached():
            return (await serving.request("GET", f"/v1/nvct/tasks/{task_id}")).json["task"][
                "status"
            ] == wanted

        await eventually(reached)

    done, stuck = await task_after({}), await task_after({"gpu": "H100"})
    assert (await serving.request("GET", f"/v1/nvct/tasks/{done}", key=foreign)).status == 404
    assert (await serving.request("POST", f"/v1/nvct/tasks/{stuck}/cancel")).status == 200
    await task_status(done, "COMPLETED")
    await task_status(stuck, "CANCELED")
    page = (await serving.request("GET", "/v1/nvct/tasks?limit=1")).json
    rest = (await serving.request("GET", f"/v1/nvct/tasks?cursor={page['cursor']}")).json
    assert {task["id"] for task in page["tasks"] + rest["tasks"]} == {done, stuck}
    await serving.until_empty(RECORDS)
    assert {task.status.exit_code for task in await cluster.client.list(TASKS)} == {0, None}


async def test_the_commands_and_a_card_that_stays_held_until_its_pod_is_gone(serving):
    cluster = serving.cluster
    controller, gateway = await asyncio.gather(cluster.start_controller(), serving.start_gateway())

    async def command(*words, code=0):
        result = await cluster.moorage("function", *words)
        assert result[0] == code, result
        return result[1]

    whole = ("--image=example/image:1", f"--port={PORT}", "--limit=nvidia.com/gpu=2")
    _, key = await asyncio.gather(command("create", "first", *whole), command("key", "create"))
    await command("deploy", "first", "--min=1")
    reply = await command(
        "invoke", "first", f"--gateway={gateway.url}", f"--key={key.strip()}", "-d", "hello"
    )
    assert json.loads(reply)["body"] == "hello"
    assert key.strip()[-64:] not in json.dumps(await cluster.list(API, "ApiKey"))
    listed, status = await asyncio.gather(
        command("key", "list", "--output=json"), command("status", "--json")
    )
    (shown,), status = json.loads(listed), json.loads(status)
    assert (shown["functions"], key.strip()[-64:] in listed) == (["*"], False)
    assert (status["healthy"], status["mode"], status["gpus"]) == (
        True,
        "Normal",
        [{"gpu": "NVIDIA A10", "capacity": 2, "allocated": 2, "available": 0}],
    )
    await asyncio.gather(command("key", "revoke", shown["name"]), command("key", "revoke", "none", code=1))

    async def revoked():
        return (await serving.call("default/first", key=key.strip())).status == 401

    await eventually(revoked)

    (pod,) = await cluster.list("v1", "Pod")
    slow = {
        "annotations": {"moorage.dev/simulate-shutdown-seconds": "30"},
        "finalizers": ["example.com/hold"],
    }
    await cluster.patch(pod, {"metadata": slow})
    (record,) = await cluster.list(API, "InstanceRequest")
    await cluster.delete(record)

    async def shutting_down():
        (instance,) = (await cluster.get(record))["status"]["instances"].values()
        return instance["status"] == "shutting-down" and "lastReportedStatus" not in instance

    await eventually(shutting_down)
    (waiting,) = (p for p in await serving.until_pods(2) if p.metadata.name != pod["metadata"]["name"])
    await cluster.waiting(waiting.metadata.name)
    await cluster.patch(pod, {"metadata": {"finalizers": None}})
    await cluster.delete(pod)
    await serving.until_pods(1, ready=True)

    controller.stop()
    assert "[deleted]" in await command("kill", "first", "--yes", "--reason=test")
    assert (await serving.pods(), await cluster.client.list(RECORDS)) == ([], [])
    _, _, trial = await asyncio.gather(
        cluster.start_controller(), command("get", "first", code=1), command("deploy", "first", "--dry-run")
    )
    assert "[would be deployed]" in trial
    (row,) = json.loads(await command("list", "--json"))
    assert (row["status"], (await serving.call(row["functionId"])).status, await serving.pods()) == (
        "KILLED",
        404,
        [],
    )
    await command("deploy", "first")
    await serving.until_pods(1, ready=True)
