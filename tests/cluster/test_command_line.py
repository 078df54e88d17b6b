"""The verbs on each noun, against a real API server and with no controller."""

import asyncio
import io
import json
import subprocess
import sys

import pytest
import yaml

from moorage.api.meta import API
from moorage.api.v1alpha1.functions import VERSIONS
from moorage.api.v1alpha1.rollouts import ROLLOUTS
from moorage.api.v1alpha1.teams import TEAMS
from tests.support.rollouts import package, pool, rollout


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def run(cluster, moorage, monkeypatch):
    """Returns stdout, or stderr if it is to fail. With no `answer` there is no terminal."""
    monkeypatch.setenv("KUBECONFIG", str(cluster.plane.kubeconfig))

    async def run(line, code=0, answer=None):
        monkeypatch.setattr(sys, "stdin", Terminal(f"{answer}\n") if answer else io.StringIO())
        result = await asyncio.to_thread(moorage, *line.split())
        assert result[0] == code, result
        return result[2] if code else result[1]

    return run


async def test_a_team_is_deleted_after_a_question_at_a_terminal_and_with_none_in_a_script(
    cluster, run, monkeypatch
):
    for name in ("vision", "speech", "sound"):
        await run(f"team create {name}")
    as_yaml = yaml.safe_load(await run("team get team.moorage.dev/vision -o yaml"))
    assert as_yaml == json.loads(await run("team get vision -o json"))

    with monkeypatch.context() as shell:
        shell.setenv("_MOORAGE_COMPLETE", "complete_bash")
        shell.setenv("COMP_WORDS", "moorage team delete s")
        shell.setenv("COMP_CWORD", "3")
        assert (await run("")).split() == ["sound", "speech"]

    await run("team delete vision --dry-run")
    await run("team delete vision", code=1, answer="n")
    await run("team delete team/speech", answer="y")
    await run("team delete sound")
    assert [team.key for team in await cluster.client.list(TEAMS)] == ["vision"]


async def test_a_rollout_is_made_changed_and_deleted_only_after_its_plan_and_a_yes(cluster, run, tmp_path):
    async def stored():
        return await cluster.client.get(ROLLOUTS, "cli")

    await cluster.create(*pool("cli", 1))
    packages = {"aa": package(uninstall={"enabled": True}), "bb": package(dependsOn={"aa": "1.0.0"})}
    (file := tmp_path / "rollout.json").write_text(json.dumps(rollout("cli", packages)))

    assert "cli-0" in await run(f"rollout create -f {file} --dry-run")
    assert "Add --yes" in await run(f"rollout create -f {file}", code=2)
    assert await stored() is None
    await run(f"rollout create -f {file} --yes")
    assert "exists already" in await run(f"rollout create -f {file} --yes", code=1)
    assert await run("rollout list -o json") == await run("rollout status -o json")
    assert "cli-0" in await run("rollout get noderollout/cli")

    assert "It has: aa, bb" in await run("rollout set cli cc=2.0.0", code=2)
    await run("rollout set cli aa=2.0.0", code=1, answer="n")
    assert (await stored()).spec.packages["aa"].version == "1.0.0"
    await run("rollout set cli aa=2.0.0", answer="y")
    assert (await stored()).spec.packages["bb"].depends_on == {"aa": "2.0.0"}

    await run("rollout pause cli", answer="n")
    await run("rollout resume cli", code=1, answer="n")
    assert "moorage.dev/pause" in (await stored()).metadata.annotations

    assert "Packages to uninstall: aa." in await run("rollout delete cli --dry-run")
    await run("rollout delete cli", code=2)
    await run("rollout delete rollout/cli --yes")
    assert await stored() is None


async def test_functions_and_keys_have_the_verbs_and_a_narrow_list(cluster, run):
    async def version():
        (only,) = await cluster.client.list(VERSIONS)
        return only

    await run("function create upscale --image example/image:1")
    assert "not deployed" in await run("function set upscale --max 3", code=1)
    await run("function deploy upscale --timeout 0 --concurrency 2")
    await run("function set function/upscale --max 3")
    await run("function set upscale --max 9 --dry-run")
    (scale,) = (await version()).deployment.scales
    assert (scale.max, scale.concurrency) == (3, 2)

    narrow = await run("function list -A")
    wide = await run("function list -o wide")
    function_id = (await version()).spec.function_id
    assert (function_id in narrow, function_id in wide) == (False, True)
    assert narrow.splitlines()[1].split()[:2] == ["default", "upscale"]
    assert max(map(len, narrow.splitlines())) <= 80

    await cluster.namespace("vision")
    await run("function key create ci -n vision")
    assert "vision" in await run("function key list -A")
    assert json.loads(await run("function key get apikey/ci -n vision -o json"))["name"] == "ci"
    await run("function key delete ci -n vision --dry-run")
    await run("function key revoke ci -n vision")
    assert json.loads(await run("function key list -A -o json")) == []

    await run("function delete function.moorage.dev/upscale --yes")
    assert await cluster.list(API, "Function") == []


async def test_a_claim_that_ended_with_its_pod_does_not_say_terminated_twice(cluster, run):
    spec = {"podRef": {"namespace": "vision", "name": "train", "uid": "1"}, "poolRef": "cloud"}
    claim = {"apiVersion": API, "kind": "NodeClaim", "metadata": {"name": "c1"}, "spec": spec}
    status = {"phase": "Terminated", "reason": "Terminated", "message": "the pod was deleted"}
    status["skipped"] = [{"offer": "runpod h100:1", "reason": "OverBudget"}]
    await cluster.create(claim)
    await cluster.patch(claim, {"status": status}, "status")

    assert (await run("burst list")).count("Terminated") == 1
    assert "the pod was deleted" in await run("burst list -o wide")
    assert json.loads(await run("burst list -o json"))[0]["reason"] == "Terminated"
    assert json.loads(await run("burst list -n default -o json")) == []
    assert "OverBudget" in await run("burst get pod/train -n vision")
    assert await run("burst get nodeclaim/c1") == await run("burst get vision/train")


def test_kubectl_explain_shows_the_descriptions(plane):
    command = [
        plane.binaries / "kubectl",
        f"--kubeconfig={plane.kubeconfig}",
        "explain",
        "function.spec.scale",
    ]

    shown = subprocess.check_output([*command, f"--cache-dir={plane.pki}/cache"], text=True)

    assert "The most instances." in shown
    assert "<no description>" not in shown
