"""Moorage's objects, taken from one API server and restored into another."""

import asyncio
import base64
import contextlib
import json
import stat
from collections import Counter

import pytest

from moorage.api.meta import API
from moorage.api.v1alpha1.commitments import COMMITMENTS
from moorage.api.v1alpha1.lasting_ids import ID
from moorage.api.v1alpha1.reservations import RESERVATIONS
from moorage.api.v1alpha1.tasks import TASKS
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from tests.cluster.conftest import check_logs
from tests.support.builders import node
from tests.support.cluster import Cluster, eventually, installed_control_plane
from tests.support.functions import PORT, function, open_serving

FUNCTION_KINDS = ("ApiKey", "Function", "FunctionVersion", "InstanceRequest", "Task")


def custom(kind, name, namespace=None, **spec):
    meta = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": API, "kind": kind, "metadata": meta, "spec": spec}


@pytest.fixture
def second_plane(tmp_path):
    with installed_control_plane(tmp_path / "second") as plane:
        yield plane


@pytest.fixture
async def second(second_plane, tmp_path):
    (logs := tmp_path / "second-logs").mkdir()
    async with connect(Target(second_plane.kubeconfig)) as client:
        cluster = Cluster(second_plane, client, logs)
        yield cluster
        cluster.stop_processes()
    check_logs(logs)


@contextlib.asynccontextmanager
async def serving_on(cluster, node_name):
    await cluster.create(node(node_name, cards=4))
    async with open_serving(cluster) as serving:
        await asyncio.gather(cluster.start_controller(), serving.start_gateway())
        yield serving


async def use(serving):
    """Returns the ids of a function with a canary and of one made by the routes, and a key for the first."""
    cluster = serving.cluster
    await cluster.namespace("vision", {"cost-centre": "7"})
    chat = function("chat", "vision", scale={"min": 1})
    chat_id = await serving.declare(chat)
    (stable,) = await serving.versions()
    canary = [{"version": stable.metadata.uid, "weight": 1}, {"version": "latest", "weight": 1}]
    await cluster.patch(chat, {"spec": {"args": ["--new"], "traffic": canary}})
    await serving.until_status(chat_id, ["ACTIVE", "ACTIVE"])
    assert (await cluster.moorage("function", "deploy", "vision/chat", "--max=3"))[0] == 0

    await serving.declare(function("stopped", "vision"))
    assert (await cluster.moorage("function", "kill", "vision/stopped", "--yes"))[0] == 0

    body = {
        "name": "routed",
        "containerImage": "example/image:1",
        "inferenceUrl": "/run",
        "inferencePort": PORT,
    }
    body["secrets"] = [{"name": "token", "value": "hunter2"}]
    routed = (await serving.request("POST", "/v2/nvcf/functions", json=body)).json["function"]["id"]
    login = {"registryHostname": "registry.test", "artifactTypes": ["CONTAINER"]}
    login["secret"] = {"name": "me", "value": base64.b64encode(b"me:hunter2").decode()}
    await serving.request(
        "POST", "/v2/nvcf/registry-credentials", {"Moorage-Namespace": "vision"}, json=login
    )

    await cluster.create(custom("Task", "tune", "vision", work={"image": "example/image:1"}, canceled=True))
    await cluster.create(custom("Team", "vision", namespaces=["vision"]))
    await cluster.create(custom("Commitment", "launch", team="vision", gpus={"count": 2}))
    await eventually(lambda: cluster.client.list(RESERVATIONS))

    async def all_noted():
        items = [
            item for kind in ("Function", "FunctionVersion", "Task") for item in await cluster.list(API, kind)
        ]
        return all(ID in item["metadata"].get("annotations", {}) and "status" in item for item in items)

    await eventually(all_noted)
    return chat_id, routed, await serving.key("vision", "only-chat", functions=[chat_id])


async def what_users_see(serving, chat_id, routed, key):
    await serving.until_status(chat_id, ["ACTIVE", "ACTIVE"])
    await serving.until_pods(2, ready=True)

    async def key_works():
        return (await serving.call(chat_id, key=key)).status == 200

    await eventually(key_works)
    replies = [await serving.call(chat_id, key=key) for _ in range(40)]
    served = Counter(dict(reply.json["headers"])["NVCF-FUNCTION-VERSION-ID"] for reply in replies)
    assert len(served) == 2
    for version_id in served:
        pinned = await serving.call(chat_id, "", {"function-version-id": version_id}, key=key)
        assert dict(pinned.json["headers"])["NVCF-FUNCTION-VERSION-ID"] == version_id
    listed = (await serving.request("GET", "/v2/nvcf/functions")).json["functions"]
    _, rows, _ = await serving.cluster.moorage("function", "list", "-o", "json")
    (task,) = (await serving.request("GET", "/v1/nvct/tasks")).json["tasks"]
    assert (await serving.request("GET", f"/v1/nvct/tasks/{task['id']}")).status == 200
    assert routed in {entry["id"] for entry in listed}
    return {
        "served by": set(served),
        "routes": {(entry["id"], entry["versionId"], entry["status"]) for entry in listed},
        "list": {(row["functionId"], row["functionVersionId"], row["status"]) for row in json.loads(rows)},
        "specs": {version.key: version.spec for version in await serving.versions()},
        "task": task["id"],
    }


def as_velero_restores(item):
    """It keeps a name, labels, annotations and finalizers, and drops the other metadata and the status."""
    kept = ("name", "namespace", "labels", "annotations", "finalizers")
    meta = {name: value for name, value in item["metadata"].items() if name in kept}
    meta["labels"] = meta.get("labels", {}) | {"velero.io/backup-name": "b", "velero.io/restore-name": "r"}
    return {name: value for name, value in item.items() if name != "status"} | {"metadata": meta}


@pytest.mark.lengthy
async def test_a_restored_cluster_serves_the_same_functions_under_the_same_ids(cluster, second, tmp_path):
    file = tmp_path / "moorage.json"
    async with serving_on(cluster, "old") as serving:
        used = await use(serving)
        before = await what_users_see(serving, *used)
        assert "only --secrets saves" in (await cluster.moorage("backup", file))[2]
        assert "Secret" not in {item["kind"] for item in json.loads(file.read_text())["items"]}
        assert (await cluster.moorage("backup", file, "--secrets"))[0] == 0
        assert stat.S_IMODE(file.stat().st_mode) == 0o600
        dump = [item for kind in (*FUNCTION_KINDS, "Team") for item in await cluster.list(API, kind)]
        code, _, err = await cluster.moorage("restore", file, "--yes")
        assert (code, "Stop the controllers first" in err) == (1, True)
        assert "exists (dry run)" in (await cluster.moorage("restore", file, "--dry-run"))[1]
    cluster.stop_processes()

    assert "Add --yes" in (await second.moorage("restore", file))[2]
    assert "created (dry run)" in (await second.moorage("restore", file, "--dry-run"))[1]
    assert not await second.list(API, "Function")
    for result in ("created", "exists"):
        code, out, err = await second.moorage("restore", file, "--yes", "-o", "json")
        assert code == 0, out + err
        assert {row["result"] for row in json.loads(out) if row["key"] != "default"} == {result}
    async with serving_on(second, "new") as serving:
        assert await what_users_see(serving, *used) == before
        assert (await second.client.get(TASKS, "tune", "vision")).status.phase == "CANCELED"
        (secret,) = (s for s in await second.list("v1", "Secret") if s["metadata"]["namespace"] == "default")
        owners = {version.metadata.uid for version in await serving.versions()}
        assert secret["metadata"]["ownerReferences"][0]["uid"] in owners
        (login,) = await second.list(API, "RegistryLogin")
        (password,) = (s for s in await second.list("v1", "Secret") if s["metadata"]["namespace"] == "vision")
        assert password["metadata"]["name"] == login["spec"]["secretName"]
        assert base64.b64decode(password["data"]["token"]) == b"hunter2"

        async def promise_is_kept():
            slots = await second.client.list(RESERVATIONS)
            status = (await second.client.get(COMMITMENTS, "launch")).status
            return {slot.spec.target_host for slot in slots} == {"new"} and status.short == 0

        await eventually(promise_is_kept)
    await second.wipe()

    # Velero goes kind by kind, in the alphabet's order, and here under a running controller.
    async with serving_on(second, "newer") as serving:
        await second.create(*map(as_velero_restores, dump))
        assert await what_users_see(serving, *used) == before
        functions = {function.metadata.uid for function in await serving.functions()}
        assert all(v.metadata.owner_references[0].uid in functions for v in await serving.versions())


async def test_a_task_from_a_dump_runs_again_unless_velero_restored_it(cluster):
    def dumped(name):
        manifest = custom("Task", name, "default", work={"image": "example/image:1"})
        manifest["metadata"]["annotations"] = {ID: f"default/{name}=11111111-2222-3333-4444-555555555555"}
        return manifest

    async def phase(name):
        return (await cluster.client.get(TASKS, name, "default")).status.phase

    async with serving_on(cluster, "a") as serving:
        await cluster.create(as_velero_restores(dumped("restored")))
        await cluster.create(dumped("again"))

        await eventually(lambda: phase("again"))
        await eventually(serving.pods)
        assert await phase("restored") is None
        assert len(await serving.pods()) == 1


async def test_a_restore_gives_no_saved_status_to_an_object_whose_spec_differs(cluster, tmp_path):
    saved = custom("Commitment", "launch", team="vision", gpus={"count": 2})
    saved |= {"status": {"observedGeneration": 1, "short": 1}}
    file = tmp_path / "moorage.json"
    file.write_text(json.dumps({"items": [saved]}))
    larger = await cluster.create(custom("Commitment", "launch", team="vision", gpus={"count": 64}))

    assert (await cluster.moorage("restore", file, "--yes"))[0] == 0

    assert "status" not in await cluster.get(larger)


async def test_an_id_that_is_copied_or_claimed_takes_no_calls_from_its_function(cluster):
    old_id = "11111111-2222-3333-4444-555555555555"

    def claiming(name, namespace, noted_key):
        manifest = custom("Function", name, namespace)
        manifest["metadata"]["annotations"] = {ID: f"{noted_key}={old_id}"}
        return manifest

    def version(namespace, function_id):
        deployment = {"id": "d", "scales": [{}], "createdAt": "2027-01-07T00:00:00Z"}
        deployment["updatedAt"] = deployment["createdAt"]
        template = {"image": "example/image:1", "inference": {"port": PORT}}
        spec = {"functionId": function_id, "name": "chat", "template": template, "deployment": deployment}
        return custom("FunctionVersion", "v", namespace) | {"spec": spec}

    await asyncio.gather(*map(cluster.namespace, ("vision", "other", "lost")))
    async with serving_on(cluster, "a") as serving:
        await cluster.create(claiming("chat", "vision", "vision/chat"), version("vision", old_id))
        copy = await cluster.create(claiming("copy", "vision", "vision/chat"))
        await serving.until_status(old_id, ["ACTIVE"])
        await cluster.create(claiming("thief", "other", "other/thief"), version("lost", old_id))
        key = await serving.key("vision", "k")

        async def is_ambiguous():
            return (await serving.request("GET", f"/v2/nvcf/functions/{old_id}/versions")).status == 409

        async def has_its_own_id():
            noted = (await cluster.get(copy))["metadata"]["annotations"][ID]
            return noted == f"vision/copy={copy['metadata']['uid']}"

        async def is_inactive():
            return "ACTIVE" not in (await cluster.moorage("function", "list", "-n", "lost"))[1].split()

        await eventually(is_ambiguous)
        assert (await serving.call(old_id, key=key)).status == 200
        await eventually(has_its_own_id)
        await eventually(is_inactive)
        assert "no Function of this namespace" in json.dumps(await cluster.get(version("lost", old_id)))
