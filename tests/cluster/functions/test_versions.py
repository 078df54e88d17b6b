"""An author's way through versions, traffic, kills and mistakes, by the commands."""

import asyncio
import json
from pathlib import Path

import yaml

from moorage.api.meta import API
from moorage.api.v1alpha1.instances import INSTANCE
from tests.support.builders import pod
from tests.support.cluster import eventually
from tests.support.functions import PORT, function

TASK = Path(__file__).parents[3] / "examples" / "functions" / "task.yaml"


async def test_calls_go_where_the_author_said_and_each_surprise_is_named(serving, moorage):
    cluster = serving.cluster
    await asyncio.gather(cluster.start_controller(), serving.start_gateway(), cluster.namespace("other"))

    async def run(words, code=0):
        flag = f"--kubeconfig={cluster.plane.kubeconfig}"
        result = await asyncio.to_thread(moorage, "function", *words.split(), flag)
        assert result[0] == code, result
        return result[1] + result[2]

    async def until_says(item, text):
        async def said():
            return text in json.dumps((await cluster.get(item)).get("status"))

        await eventually(said)

    async def until_call(status):
        async def answered():
            return (await serving.call(fn)).status == status

        await eventually(answered)

    async def served_by(headers=None):
        return dict((await serving.call(fn, "", headers)).json["headers"])["NVCF-FUNCTION-VERSION-ID"]

    manifest = function("w", "other")
    fn = await serving.declare(manifest)
    (old,) = await serving.versions()
    for words in ("kill w --yes", "deploy w", "undeploy w --yes"):
        assert "Did you mean other/w?" in await run(words, 1)
    assert "restores its spec.scale" in await run("deploy other/w --max=3")
    assert await served_by({"function-version-id": old.metadata.name}) == old.metadata.uid
    assert "simulated: no container runs" in await run("logs w")

    await cluster.patch(manifest, {"spec": {"resources": {"nvidia.com/gpumem": "8GB"}}})
    await until_says(manifest, "BadLimit")
    assert len(await serving.versions()) == 1
    typo = [{"version": "typo", "weight": 9}, {"version": "latest", "weight": 1}]
    await cluster.patch(manifest, {"spec": {"resources": {"nvidia.com/gpumem": 2000}, "traffic": typo}})
    await until_says(manifest, "UnknownVersion")
    await serving.until_status(fn, ["ACTIVE", "ACTIVE"])
    assert {await served_by() for _ in range(10)} == {old.metadata.uid}

    await cluster.patch(manifest, {"spec": {"traffic": [{"version": old.metadata.name, "weight": 1}]}})
    assert "gives" in await run(f"undeploy other/w {old.metadata.name} --yes", 2)
    await run(f"kill other/w {old.metadata.name} --yes")
    await until_says(manifest, "TrafficNotServed")
    await until_call(404)
    assert "deployed too" in await run("deploy other/w")
    await until_call(200)
    assert await served_by() == old.metadata.uid

    # No garbage collector runs here.
    async def versions_are_gone():
        return not await serving.versions()

    await cluster.delete(manifest)
    await eventually(versions_are_gone)

    assert "Write 8192" in await run("create c --image=a:1 --limit=nvidia.com/gpumem=8Gi", 2)
    first = json.JSONDecoder().raw_decode(
        await run(f"create c --image=a:1 --port={PORT} --limit=nvidia.com/gpu=1 --json")
    )[0]["name"]
    await run("deploy c --gpu=B200 --min=1 --timeout=0")

    async def refused():
        return "nodes fit" in json.dumps(await cluster.list(API, "InstanceRequest"))

    await eventually(refused)
    # Creation times are in whole seconds, so this wait also makes the next version the newer one.
    stuck = await run("deploy c --timeout=1s", 1)
    assert "DEPLOYING: " in stuck and "not ready yet" not in stuck
    await run("deploy c --min=0")
    assert "also set inference.port, resources.nvidia.com/gpu" in await run("create c --image=a:2")
    assert f"undeploy default/c {first}" in await run("deploy c")
    await run(f"undeploy c {first} --yes")
    listed = [row for row in json.loads(await run("list --json")) if row["name"] == "c"]
    assert {(row["versionName"] == first, row["status"]) for row in listed} == {
        (True, "INACTIVE"),
        (False, "ACTIVE"),
    }

    await run("key create --expires-in=0")
    assert "(expired)" in await run("key list")
    await run("drain --yes --force")
    try:
        assert "Functions are drained" in await run("deploy c")
    finally:
        await run("undrain --yes")

    task = yaml.safe_load(TASK.read_text())
    task["spec"]["work"]["gpu"] = "B200"
    await cluster.create(task, pod("task-stray"))
    await cluster.patch(pod("task-stray"), {"metadata": {"labels": {INSTANCE: "task-stray"}}})
    await until_says(task, "No working GPU is of a model that it allows")
    (record,) = (r for r in await cluster.list(API, "InstanceRequest") if r["spec"].get("taskId"))
    await cluster.patch(record, {"metadata": {"finalizers": ["moorage.dev/instance", "example.com/hold"]}})
    cluster_id = json.loads(await run("kill-all --dry-run --json"))["clusterId"]
    assert '"wrong" is not this cluster' in await run("kill-all --yes --confirm=wrong", 1)
    kill_all = f"kill-all --yes --confirm={cluster_id} --reason=leak"
    told = await run(f"{kill_all} --timeout=1s", 1)
    assert all(part in told for part in ("task=tune", "task=stray", "example.com/hold, which --force strips"))
    await run(f"{kill_all} --force")
    await until_says(task, "it was killed (leak)")
