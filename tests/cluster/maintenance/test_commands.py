import json

from tests.support.builders import node
from tests.support.rollouts import SETTINGS, package, pool, rollout


async def test_the_commands_steer_a_rollout_and_an_outside_reboot_can_reapply_it(yard):
    async def run(*words):
        code, out, err = await yard.moorage("rollout", *words)
        assert code == 0, err
        return out

    await yard.create(*pool("cli", 2, {"moorage.dev/ignore": "true"}), rollout("cli", {"aa": package()}))
    await run("pause", "cli")
    await yard.cluster.start_controller(*SETTINGS, "maintenance.reapplyOnReboot=true")
    assert (await run("unignore", "cli-[01]")).count("is unignored") == 2
    await yard.status("cli", "paused")
    assert yard.runs("cli") == []

    await run("resume", "cli")
    shown = json.loads(await run("status", "cli", "--watch", "-o", "json"))
    assert [(n["name"], n["stages"]) for n in shown["nodes"]] == [
        (f"cli-{i}", ["aa:1.0.0 config complete"]) for i in (0, 1)
    ]
    assert await yard.cluster.list("v1", "ConfigMap", labelSelector="moorage.dev/name=cli") == []

    assert "would run again on: cli-0, cli-1" in await run("reset", "cli", "--dry-run")
    await run("rerun", "cli", "aa", "--stage", "config", "--node", "cli-0", "--yes")
    await yard.patch(node("cli-1"), {"status": {"nodeInfo": {"bootID": "a power cut"}}}, "status")

    await yard.until(lambda: len(yard.stages("cli")) == 7)
    await yard.status("cli", "complete")
    assert yard.stages("cli", "cli-0")[2:] == ["config aa"]
    assert yard.stages("cli", "cli-1")[2:] == ["apply aa", "config aa"]
    code, _, err = await yard.moorage("rollout", "pause", "nope")
    assert (code, err) == (1, 'error: there is no rollout "nope". Rollouts: cli.\n')
