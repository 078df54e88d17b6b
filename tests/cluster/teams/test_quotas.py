import itertools
import time
from collections import Counter
from pathlib import Path

import yaml

from moorage.api.k8s.disruptions import DISRUPTION_BUDGETS
from moorage.api.k8s.pods import BORROWER, PODS
from moorage.api.meta import find_condition
from moorage.api.v1alpha1.commitments import COMMITMENTS
from moorage.api.v1alpha1.teams import TEAMS
from moorage.kube.errors import StatusError
from moorage.placement.listers.disruptions import Disruptions
from moorage.placement.sources.pods import pod_claim
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.gangs import disruption_budget, members, owed, pod_group, pods_of, team
from tests.support.promises import PREEMPTIBLE, commitment

WEEK = 7 * 86400
URGENT = {"priorityClassName": "urgent"}


def on(host):
    return {"nodeSelector": {"kubernetes.io/hostname": host}}


async def namespaces(cluster, *names):
    for name in names:
        await cluster.namespace(name)


async def evicted(cluster, count, reason=None):
    """The pods that are being deleted, once there are so many with that reason."""

    async def check():
        leaving = [one for one in await cluster.client.list(PODS) if one.terminating]
        marks = [find_condition(one.status.conditions, "DisruptionTarget") for one in leaving]
        with_reason = [
            one for one, mark in zip(leaving, marks, strict=True) if mark and reason in (None, mark.reason)
        ]
        return with_reason if len(with_reason) >= count else None

    return await eventually(check)


async def finish(cluster, pods):
    for one in pods:
        await cluster.delete(pod(one.metadata.name, namespace=one.metadata.namespace))


async def says(cluster, name, kind, reason):
    async def check():
        condition = find_condition((await cluster.client.get(TEAMS, name)).status.conditions, kind)
        return condition if condition and condition.reason == reason else None

    return await eventually(check)


async def accepted(cluster, name):
    async def check():
        verdict = (await cluster.client.get(COMMITMENTS, name)).verdict
        assert verdict is None or verdict.reason != "Rejected", verdict.message
        return verdict and verdict.status == "True"

    await eventually(check)


async def test_a_team_gets_its_quota_back_across_a_kill_and_books_out_of_it_and_all_of_it_is_explained(
    cluster,
):
    await namespaces(cluster, "red", "blue")
    await cluster.create(
        node("a", 4, model="NVIDIA A100"),
        node("b", 4, model="NVIDIA A100"),
        team("research", limit={"gpus": 8}),
        owed("red", 4, parent="research"),
        owed("blue", 4, parent="research"),
        *pods_of("red", 8),
    )
    first = await cluster.start_controller("leader.leaseSeconds=3", "teams.pastUseHalfLifeHours=0.05")
    await cluster.bound_count(8)

    await cluster.create(*pods_of("blue", 1))
    (victim,) = await evicted(cluster, 1, "ReclaimedForQuota")
    why = find_condition(victim.status.conditions, "DisruptionTarget").message
    assert why.startswith("Reclaimed by another team's work. That team is owed")
    await cluster.create(*pods_of("red", 1, 8))
    await cluster.waiting("red8", "red")

    async def remembers():
        past_use = (await cluster.client.get(TEAMS, "red")).status.past_use
        return past_use and past_use.gpus

    await eventually(remembers)
    first.stop(0)
    second = await cluster.start_controller("leader.leaseSeconds=3")
    await cluster.create(pod("probe"))
    await cluster.bound("probe")
    assert [one.key for one in await evicted(cluster, 1)] == [victim.key]
    await finish(cluster, [victim])
    await cluster.bound("blue0", "blue")

    assert await second.metric("moorage_team_gpus", team="red", parent="research", figure="borrowed") == 3
    assert await second.metric("moorage_team_gpus", team="red", parent="research", figure="past_use") > 0
    table = [line.split() for line in (await cluster.moorage("team", "list"))[1].splitlines()]
    assert [row[:7] for row in table] == [
        ["TEAM", "WEIGHT", "QUOTA", "SHARE", "HELD", "BORROWED", "WAITING"],
        ["research", "1", "8", "8", "8", "0", "1"],
        ["├─blue", "1", "4", "1", "1", "0", "0"],
        ["└─red", "1", "4", "7", "7", "3", "1"],
    ]
    explained = (await cluster.moorage("explain", "red/red8"))[1]
    assert "team research, which is above red, is limited to 8 GPUs" in explained
    assert "It would take team red above its quota and its share" in explained

    start = time.time() + WEEK
    await cluster.create(commitment("next-week", 4, "blue", start=start, end=start + WEEK))
    await accepted(cluster, "next-week")

    async def marked():
        found = [one.key for one in await cluster.client.list(PODS) if BORROWER in one.metadata.annotations]
        return found if len(found) >= 3 else None

    assert [key.partition("/")[0] for key in await eventually(marked)] == ["red"] * 3
    assert not any(one.terminating for one in await cluster.client.list(PODS))
    await cluster.assert_audit_is_clean()


async def test_a_lender_takes_an_idle_card_and_then_a_gang_goes_whole_and_urgent_work_displaces_its_own(
    cluster,
):
    await namespaces(cluster, "red", "blue")
    await cluster.create(
        node("a", 2),
        node("b", 2),
        team("blue", "blue", preemptWithinTeam=True),
        commitment("blue", 4, lend=True),
        pod_group("job", 2, "red"),
    )
    await cluster.start_controller()
    await accepted(cluster, "blue")
    await cluster.create(*members("job", 2, namespace="red", cards=2, labels=PREEMPTIBLE))
    await cluster.bound_count(2)
    await cluster.create(node("idle"), pod("probe", **on("idle")))
    await cluster.bound("probe")

    await cluster.create(*pods_of("blue", 1))
    assert (await cluster.bound("blue0", "blue")).spec.node_name == "idle"
    await cluster.create(*pods_of("blue", 1, 1))
    await finish(cluster, await evicted(cluster, 2, "ReclaimedByReservation"))
    await cluster.create(*pods_of("blue", 3, 2))
    await cluster.bound_count(6)

    # Inside its commitment.
    await cluster.create(pod("urgent", namespace="blue", cards=1, **URGENT, **on("a")))
    (victim,) = await evicted(cluster, 1, "Preempted")
    await finish(cluster, [victim])
    assert (await cluster.bound("urgent", "blue")).metadata.annotations["moorage.dev/slot"]

    # At its limit, with room to spare.
    assert (await cluster.moorage("team", "set", "blue", "--limit", "5"))[1].endswith(
        "limit.gpus: none -> 5\n"
    )
    await cluster.create(node("spare"), pod("second", namespace="blue", cards=1, **URGENT, **on("spare")))
    await finish(cluster, await evicted(cluster, 1, "Preempted"))
    await cluster.bound("second", "blue")
    await cluster.assert_audit_is_clean()


async def test_a_stuck_pod_is_given_up_on_and_meanwhile_a_whole_card_is_gathered_and_a_job_is_spared(cluster):
    """Three fleets in one, since the first has to wait half a minute."""
    nodes = [node(name, labels={"fleet": "stuck"}) for name in ("stuck", "other")]
    stuck_fleet = {"cards": 1, "nodeSelector": {"fleet": "stuck"}}
    await cluster.create(*nodes, pod("stuck", cards=1, **on("stuck")), pod("low", cards=1, **on("other")))
    await cluster.create(node("shared"), *(pod(f"quarter{n}", mib=4000, **on("shared")) for n in range(3)))
    cluster.start_controller_manager("job")
    await cluster.start_controller("scheduling.backfill.afterSeconds=0")
    await cluster.bound_count(5)
    await cluster.delete(pod("stuck"), grace=2)
    await cluster.create(pod("urgent", **stuck_fleet, **URGENT))
    await cluster.waiting("urgent", saying="default/stuck")

    await cluster.create(pod("whole", cards=1, **on("shared")))
    await cluster.waiting("whole")
    await cluster.delete(pod("quarter0"))
    await eventually(lambda: explains(cluster, "whole", "Room that frees up on shared is kept for it."))
    await cluster.create(pod("younger", mib=4000, **on("shared")))
    await cluster.waiting("younger", saying="KeptForEarlierWork")
    for name in ("quarter1", "quarter2"):
        await cluster.delete(pod(name))
    await cluster.bound("whole")

    daemon = pod("daemon", cards=1, **on("pair"))
    owner = {"apiVersion": "apps/v1", "kind": "DaemonSet", "name": "daemon", "uid": "1"}
    daemon["metadata"]["ownerReferences"] = [owner]
    await cluster.create(node("pair", 2), daemon, pod("web", cards=1, **on("pair")))
    await cluster.bound("daemon")
    await cluster.bound("web")
    await cluster.create(pod("preemptor", cards=1, **on("pair"), **URGENT))
    await cluster.waiting("preemptor", saying="is being cleared of default/web")

    spread = {"hami.io/gpu-scheduler-policy": "spread"}
    template = {
        "metadata": {"annotations": spread},
        "spec": pod("", mib=4000, restartPolicy="Never", **on("l4"))["spec"],
    }
    spec = {"backoffLimit": 0, "parallelism": 2, "completions": 2, "template": template}
    job = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "once"}, "spec": spec}
    await cluster.create(node("l4", 2, model="NVIDIA L4"), job)

    async def job_is_bound():
        return sum(one.spec.node_name == "l4" for one in await cluster.client.list(PODS)) == 2

    await eventually(job_is_bound)
    plan = ("defrag", "--model", "L4", "--dry-run")
    assert "2 cannot be freed: a pod's Job has no retry left" in (await cluster.moorage(*plan))[1]
    assert "Evictions: 1." in (await cluster.moorage(*plan, "--force"))[1]

    await cluster.waiting("urgent", saying="default/low")
    await evicted(cluster, 2, "Preempted")
    await cluster.delete(pod("low"))
    assert (await cluster.bound("urgent")).spec.node_name == "other"


async def explains(cluster, name, text):
    return text in (await cluster.moorage("explain", name))[1]


async def test_converted_queues_are_accepted_and_mistakes_in_the_tree_are_named_and_edits_are_shown(cluster):
    sample = Path(__file__).parents[2] / "support" / "queues.yaml"
    code, out, notes = await cluster.moorage("convert", str(sample))
    assert (code, "lendingLimit is left out" in notes) == (0, True)
    await cluster.create(node("a", 2), *(one for one in yaml.safe_load_all(out) if one["kind"] == "Team"))
    await cluster.create(
        team("orphan", parent="gone"),
        team("x", parent="y"),
        team("y", parent="x"),
        team("thin", quota={"gpus": 1}),
        owed("greedy", 2, parent="thin"),
    )
    controller = await cluster.start_controller()

    await says(cluster, "vision", "Ready", "Accepted")
    assert "there is no such Team" in (await says(cluster, "orphan", "Ready", "ParentMissing")).message
    assert "x > y > x" in (await says(cluster, "x", "Ready", "ParentCycle")).message
    assert "2 GPUs, of 1" in (await says(cluster, "greedy", "QuotaBacked", "ExceedsParent")).message
    assert "GPUs, of 2" in (await says(cluster, "ads", "QuotaBacked", "FleetTooSmall")).message
    assert await controller.metric("moorage_teams_unsound") > 3
    await cluster.namespace("ads")
    await cluster.create(pod("large", namespace="ads", cards=4))
    await cluster.waiting("large", "ads")
    assert await controller.metric("moorage_team_waiting_under_quota_gpus", team="ads") == 4

    _, out, _ = await cluster.moorage("team", "set", "ads", "-n", "ads-dev", "--quota", "H100=2")
    assert out.splitlines()[1:] == ["  namespaces: ads -> ads-dev", "  quota.models.H100: none -> 2"]
    await cluster.moorage(
        "team", "set", "ads", "--add-namespace", "ads,more", "--remove-namespace", "ads-dev"
    )
    assert (await cluster.client.get(TEAMS, "ads")).spec.namespaces == ("ads", "more")
    code, _, error = await cluster.moorage("team", "set", "company", "--parent", "research")
    assert (code, "company > research > company" in error) == (2, True)


async def test_disruption_budgets_are_judged_as_the_eviction_api_judges_them(cluster):
    states = [("Pending", "False"), ("Running", "False"), ("Running", "True")]
    healths = [(0, 1, 2), (0, 2, 2), (1, 3, 2), (0, 0, 0)]
    cases = itertools.product(states, healths, (None, "AlwaysAllow"), (1, 2))
    for number, ((phase, ready), (allowed, current, desired), policy, budgets) in enumerate(cases):
        labels = {"case": str(number)}
        await cluster.create(manifest := pod(f"p{number}", labels=labels, on="a"))
        status = {"phase": phase, "conditions": [{"type": "Ready", "status": ready}]}
        await cluster.patch(manifest, {"status": status}, "status")
        for copy in range(budgets):
            budget = disruption_budget(f"b{number}-{copy}", labels)
            budget["spec"]["unhealthyPodEvictionPolicy"] = policy
            await cluster.create(budget)
            health = {"disruptionsAllowed": allowed, "currentHealthy": current, "desiredHealthy": desired}
            await cluster.patch(
                budget, {"status": health | {"observedGeneration": 1, "expectedPods": 3}}, "status"
            )
    pods = {one.key: one for one in await cluster.client.list(PODS)}
    disruptions = Disruptions(pods)
    for budget in await cluster.client.list(DISRUPTION_BUDGETS):
        disruptions.put(budget)

    async def api_refuses(name):
        body = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
        try:
            path = PODS.path("default", name, "eviction")
            await cluster.client.call("POST", path, body, params={"dryRun": "All"}, patient=False)
        except StatusError:
            return True
        return False

    expected = {key: await api_refuses(one.metadata.name) for key, one in pods.items()}
    assert {
        key: bool(disruptions.refused([pod_claim(one)], Counter())) for key, one in pods.items()
    } == expected
    assert set(expected.values()) == {True, False}
