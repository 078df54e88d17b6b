import csv
import io
import json
import time

import pytest

from moorage.api.meta import find_condition
from moorage.api.v1alpha1.teams import TEAMS, USAGE_RECORDS
from moorage.kube.errors import RefusedError
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.gangs import team
from tests.support.promises import custom


async def test_a_namespace_in_two_teams_is_reported_on_both_until_one_lets_go(cluster):
    async def reasons():
        teams = await cluster.client.list(TEAMS)
        return [(c := find_condition(t.status.conditions, "Ready")) and c.reason for t in teams]

    async def settles_on(*wanted):
        async def check():
            return await reasons() == list(wanted)

        await eventually(check)

    with pytest.raises(RefusedError, match=r"spec.namespaces\[0\]"):
        await cluster.create(team("bad", "Not_A_Namespace"))
    await cluster.create(team("speech", "lab"), team("vision", "vision", "lab", weight=2, limit={"gpus": 64}))
    await cluster.namespace("lab")
    await cluster.create(node("a"), pod("torn", namespace="lab", cards=1))
    await cluster.start_controller()
    await settles_on("NamespaceShared", "NamespaceShared")
    assert (await cluster.waiting("torn", "lab", "more than one team")).reason == "NamespaceInTwoTeams"
    assert "speech and vision" in (await cluster.moorage("explain", "lab/torn"))[1]

    await cluster.patch(team("speech"), {"spec": {"namespaces": ["speech"]}})
    await settles_on("Accepted", "Accepted")
    await cluster.bound("torn", "lab")


async def test_a_limit_and_a_budget_hold_pods_back_until_they_are_raised(cluster):
    async def team_command(*arguments):
        code, out, err = await cluster.moorage("team", *arguments)
        assert code == 0, err
        return out

    await cluster.create(node("a", 4))
    await team_command("create", "vision", "-n", "default", "--limit", "1.5", "--limit", "A10=3")
    await cluster.start_controller()
    await cluster.create(pod("whole", cards=1), pod("half", mib=8000))
    await cluster.bound_count(2)
    await cluster.create(pod("more", mib=1000))
    assert (await cluster.waiting("more", saying="1.5 GPUs")).reason == "TeamLimitReached"

    await team_command("set", "vision", "--limit", "none", "--budget", "0.0001/month")
    await cluster.bound("more")

    async def spent():
        condition = find_condition(
            (await cluster.client.get(TEAMS, "vision")).status.conditions, "WithinBudget"
        )
        return condition and condition.reason == "Spent"

    async def scheduler_knows():
        """It learns of the stored status by a watch. No node takes this pod, whenever that is."""
        await cluster.create(probe := pod("probe", cards=1, cpu=10_000))
        reason = (await cluster.waiting("probe")).reason
        await cluster.delete(probe)
        return reason == "TeamBudgetSpent"

    await eventually(spent)
    await eventually(scheduler_knows)
    await cluster.create(pod("late", cards=1))
    assert (await cluster.waiting("late", saying="GPU-hours")).reason == "TeamBudgetSpent"
    (shown,) = json.loads(await team_command("list", "-o", "json"))
    assert (shown["gpus"], shown["waitingPods"], shown["limit"]) == (1.562, 1, {"models": {"A10": 3}})
    await cluster.patch(team("vision"), {"spec": {"budget": None}})
    await cluster.bound("late")


async def test_usage_survives_a_kill_and_a_name_stays_text_in_the_csv(cluster):
    await cluster.create(node("a", 4), team("vision", "default"))
    first = await cluster.start_controller("teams.saveUsageSeconds=1")
    created = time.time()
    await cluster.create(pod("worker", cards=4))
    await cluster.bound("worker")
    began = time.time()
    await eventually(lambda: cluster.list("moorage.dev/v1alpha1", "UsageRecord"))
    first.stop(0)
    await cluster.delete(
        {
            "apiVersion": "coordination.k8s.io/v1",
            "kind": "Lease",
            "metadata": {"name": "moorage-controller", "namespace": "moorage-system"},
        }
    )
    old = custom("UsageRecord", "2026-01-02", through="2026-01-03T00:00:00Z", teams={"=1+1": {"gpuHours": 2}})
    await cluster.create(old)
    second = await cluster.start_controller("teams.saveUsageSeconds=1", "teams.keepUsageDays=3660")
    await cluster.create(pod("probe"))
    await cluster.bound("probe")
    ended = time.time()
    await cluster.delete(pod("worker"))
    deleted = time.time()

    async def recorded():
        records = await cluster.client.list(USAGE_RECORDS)
        return 3600 * sum(r.spec.teams["vision"].gpu_hours for r in records if "vision" in r.spec.teams) / 4

    async def all_stored():
        return await recorded() > ended - began - 2

    await eventually(all_stored)
    second.stop(0)
    assert await recorded() < deleted - created + 2
    _, out, _ = await cluster.moorage("usage", "--period", "all", "-o", "csv")
    rows = {row["team"]: float(row["gpu_hours"]) for row in csv.DictReader(io.StringIO(out))}
    assert rows == {"'=1+1": 2, "vision": pytest.approx(await recorded() * 4 / 3600, abs=1e-5)}
