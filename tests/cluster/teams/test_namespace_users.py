"""Kubernetes' own role edit, bound in one namespace, for a user who signs in with a client certificate."""

import asyncio
import base64
import json
import sys

from moorage import clock
from moorage.api.certificates import KeyPair, issue
from moorage.api.meta import API
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.functions import function
from tests.support.gangs import owed

RBAC = "rbac.authorization.k8s.io"
NAMESPACE = "ada-lab"
SECRET = "zanzibar"


def certificate_kubeconfig(plane, path, user):
    authority = KeyPair((plane.pki / "ca.crt").read_bytes(), (plane.pki / "ca.key").read_bytes())
    certificate, key = (
        base64.b64encode(part).decode() for part in issue(user, clock.utc_now(), 1, by=authority)
    )
    config = json.loads(plane.kubeconfig.read_text())
    config["users"][0]["user"] = {"client-certificate-data": certificate, "client-key-data": key}
    config["contexts"][0]["context"]["namespace"] = NAMESPACE
    path.write_text(json.dumps(config))
    return path


async def test_an_editor_asks_and_books_and_can_lose_the_namespace_while_moorage_is_down(cluster, tmp_path):
    cluster.start_controller_manager("clusterrole-aggregation-controller", "namespace-controller")
    for name in (NAMESPACE, SECRET):
        await cluster.namespace(name)
    binding = {
        "apiVersion": f"{RBAC}/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "ada", "namespace": NAMESPACE},
        "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "edit"},
        "subjects": [{"apiGroup": RBAC, "kind": "User", "name": "ada"}],
    }
    teams = (owed(NAMESPACE, 2, selfBooking={"horizon": "7d"}), owed(SECRET, 2))
    pods = (pod("big", namespace=NAMESPACE, cards=8), pod("hidden", namespace=SECRET, cards=8))
    await cluster.create(
        binding, node("a", 4), *teams, *pods, function("upscale", NAMESPACE), function("hidden", SECRET)
    )
    controller = await cluster.start_controller()
    await cluster.waiting("big", NAMESPACE)
    kubeconfig = certificate_kubeconfig(cluster.plane, tmp_path / "ada", "ada")

    async def ada(*arguments):
        command = [sys.executable, "-m", "moorage", *arguments, f"--kubeconfig={kubeconfig}"]
        pipe = asyncio.subprocess.PIPE
        child = await asyncio.create_subprocess_exec(*command, stdout=pipe, stderr=asyncio.subprocess.STDOUT)
        said = (await child.communicate())[0].decode()
        assert "hidden" not in said and (SECRET in arguments or SECRET not in said)
        return child.returncode, said

    code, said = await ada("commit", "create", "deadline", "--gpus=2", "--for=1d")
    assert (code, said.startswith(f"deadline: Accepted. 2 GPU for {NAMESPACE}")) == (0, True), said
    queue, explained, team, trial, elsewhere = await asyncio.gather(
        ada("queue"),
        ada("explain", "pod/big"),
        ada("team", "get", NAMESPACE),
        ada("commit", "create", "more", "--gpus=1", "--for=1h", "--dry-run"),
        ada("queue", "-n", SECRET),
    )
    assert f"Team {NAMESPACE}: holds 2 GPUs, borrows 0, quota 2" in queue[1]
    assert "8 whole GPUs" in queue[1] and "ask for fewer in each pod" in queue[1]
    assert "ask for nvidia.com/gpu: 4 or fewer" in explained[1]
    assert team[0] == 0, team[1]
    assert (trial[0], "more than its quota of 2" in trial[1]) == (1, True), trial[1]
    assert (elsewhere[0], "you may not ask" in elsewhere[1]) == (1, True), elsewhere[1]

    listed, created = await asyncio.gather(
        ada("function", "list"), ada("function", "create", "other", "--image=example/image:1")
    )
    assert (listed[0], "upscale" in listed[1]) == (0, True), listed[1]
    assert (created[0], "put this in a Function's manifest" in created[1]) == (1, True), created[1]
    code, said = await ada("function", "delete", "upscale", "--yes")
    assert (code, f"function {NAMESPACE}/upscale [deleted]" in said) == (0, True), said

    controller.stop(0)
    await cluster.client.call("DELETE", f"/api/v1/namespaces/{NAMESPACE}")

    async def is_gone():
        return NAMESPACE not in [one["metadata"]["name"] for one in await cluster.list("v1", "Namespace")]

    await eventually(is_gone)
    assert await cluster.list(API, "Booking") == []
