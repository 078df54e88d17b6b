"""`moorage drain`, `moorage rollout undo`, and what `plan` and `audit` say of drains."""

import asyncio

import pytest

from moorage.api.v1alpha1.drains import DRAIN_PROGRESS, DRAIN_REQUEST, DrainRequest
from moorage.api.v1alpha1.rollouts import ROLLOUTS
from moorage.commitments.component import COMPONENT as COMMITMENTS
from moorage.controller.components import snapshot
from moorage.errors import MoorageError
from moorage.maintenance.commands.drains import follow, machine_named, plan_drain, request_drain
from moorage.maintenance.commands.preview import preview, written_rollout
from moorage.maintenance.commands.undo import undone
from moorage.maintenance.component import MaintenanceComponent
from tests.simulation.repairs import Workshop
from tests.simulation.staging import pod, staged
from tests.support.builders import node
from tests.support.gangs import disruption_budget
from tests.support.promises import commitment
from tests.support.rollouts import REBOOT, package, policy, pool, rollout

pytestmark = pytest.mark.slow

TOLERANT = {"tolerations": [{"operator": "Exists"}]}


async def drain(stage, name, request=DrainRequest.PLAIN, seconds=60):
    client = stage.world.cluster.client
    await request_drain(client, await machine_named(client, name), request)
    return await follow(client, name, seconds, lambda _: None, drains=request is not None)


async def maintenance_state(stage):
    _, components = await snapshot(stage.world.cluster.client, stage.world.settings)
    return next(one.state for one in components if isinstance(one, MaintenanceComponent))


async def plan_of(stage, *manifests):
    state = await maintenance_state(stage)
    return preview(state, written_rollout(state, manifests))


async def status_of(stage, name, wanted):
    async with asyncio.timeout(200):
        while True:
            await asyncio.sleep(1)
            stored = await stage.world.cluster.client.get(ROLLOUTS, name)
            if (stored.status.status, stored.status.observed_generation) == (
                wanted,
                stored.metadata.generation,
            ):
                return stored


def slots(stage):
    return [claim.host for claim in stage.world.leader.runtime.ledger.claims.values() if claim.slot_group]


@staged
async def test_a_drain_moves_slots_evicts_and_outlasts_a_restart_and_undrain_puts_the_node_back(stage):
    guarded = pod("guarded", on="a", labels={"app": "guarded"})
    await stage.create(node("a", 2), pod("job", cards=1), guarded, commitment("promise", 1))
    await stage.create(disruption_budget("guarded", {"app": "guarded"}))
    await stage.start()
    await stage.bound("job")
    await stage.until(lambda: slots(stage))
    assert plan_drain((await maintenance_state(stage)).runtime, "a").leaves_short == {"promise": 1}

    with pytest.raises(MoorageError, match="still waits for the slots of promise to move off it"):
        await drain(stage, "a", seconds=20)
    assert stage.evicted == set()
    await stage.create(node("b"))
    with pytest.raises(MoorageError, match=r"default/guarded to go \(a PodDisruptionBudget refuses"):
        await drain(stage, "a", seconds=20)
    await stage.restart()
    await stage.delete(disruption_budget("guarded", {}))
    assert (await drain(stage, "a")).spec.unschedulable
    assert (stage.evicted, slots(stage), stage.pod("job")) == ({"job", "guarded"}, ["b"], None)

    await stage.create(pod("next", cards=1, **TOLERANT))
    await stage.waiting("next")
    undrained = await drain(stage, "a", None)
    assert undrained.metadata.annotations.keys().isdisjoint((DRAIN_REQUEST, DRAIN_PROGRESS))
    assert (undrained.spec.unschedulable, await stage.bound("next")) == (False, "a")


@staged
async def test_a_forced_drain_leaves_a_commitment_short_and_audit_says_so(stage):
    client = stage.world.cluster.client
    await stage.create(node("a", 2), commitment("promise", 2))
    await stage.start()
    await asyncio.sleep(5)
    assert await COMMITMENTS.audit(client) == []

    await stage.patch(node("a"), {"spec": {"unschedulable": True}})
    (finding,) = await COMMITMENTS.audit(client)
    assert (finding.subject, finding.problem) == (
        "commitment promise",
        "broken promise: 0 of 2 GPUs are held",
    )

    await drain(stage, "a", DrainRequest.FORCE)
    assert await COMMITMENTS.audit(client) == [finding]
    assert (await drain(stage, "a", None)).spec.unschedulable


@staged
async def test_a_rollout_keeps_off_a_drained_node_and_says_why(stage):
    shop = Workshop(stage)
    await stage.create(*pool("p", 2))
    await stage.start()
    await drain(stage, "p-0")
    await stage.create(rollout("p", {"aa": package()}))

    assert (await status_of(stage, "p", "blocked")).status.message == "p-0: `moorage drain` has it"
    assert list(shop.jobs) == ["p-1"]
    await drain(stage, "p-0", None)
    await status_of(stage, "p", "complete")


@staged
async def test_pods_that_tolerate_every_taint_are_drained_like_any_other(stage):
    shop = Workshop(stage)
    pods = [pod(f"gpu-{index}", cards=1, labels={"app": "x"}, **TOLERANT) for index in (0, 1)]
    budget = disruption_budget("x", {"app": "x"})
    budget["spec"]["minAvailable"] = 2
    await stage.create(*pool("p", 2), *pods, pod("cpu", on="p-0", **TOLERANT), budget)
    await stage.start()
    await asyncio.sleep(3)
    reboot = rollout("p", {"aa": package(interrupt=REBOOT)})

    (batch,) = (await plan_of(stage, reboot)).batches
    assert {name for one in batch.nodes for name in one.evicts} == {
        "default/cpu",
        "default/gpu-0",
        "default/gpu-1",
    }
    await stage.create(reboot)
    await asyncio.sleep(30)
    assert (shop.reboots, stage.evicted) == ({}, {"cpu"})

    # What another scheduler puts back in spite of the cordon would be evicted without end.
    await stage.create(pod("returned", on="p-0", **TOLERANT))
    await stage.delete(budget)
    await status_of(stage, "p", "complete")
    assert (shop.reboots, stage.evicted) == ({"p-0": 1, "p-1": 1}, {"cpu", "gpu-0", "gpu-1"})


def driver(version, **more):
    packages = {"driver": package(version, interrupt=REBOOT, uninstall={"enabled": True}), **more}
    return rollout("p", packages, interruptionBudget={"count": 1})


async def undo(stage):
    client = stage.world.cluster.client
    earlier = await undone(client, await client.get(ROLLOUTS, "p"))
    planned = preview(await maintenance_state(stage), earlier)
    await client.replace(ROLLOUTS, earlier)
    await status_of(stage, "p", "complete")
    return [one.name for batch in planned.batches for one in batch.nodes]


@pytest.mark.parametrize("is_reapplied", [True, False])
@staged
async def test_undo_takes_a_failed_upgrade_back_on_the_changed_node_alone(stage, is_reapplied):
    shop = Workshop(stage)
    old = driver("570.86.15")
    await stage.create(*pool("p", 4), old)
    await stage.start()
    await status_of(stage, "p", "complete")
    with pytest.raises(MoorageError, match="has no earlier packages"):
        await undo(stage)
    shop.jobs.clear()
    shop.failing.append("upgrade")
    await stage.patch(old, {"spec": driver("580.65.06")["spec"]})
    await status_of(stage, "p", "erroring")

    if is_reapplied:
        planned = await plan_of(stage, old)
        assert (planned.batches, list(planned.blocked)) == ([], ["p-0"])
        await stage.patch(old, {"spec": old["spec"]})
        assert "run: moorage rollout undo p" in (await status_of(stage, "p", "blocked")).status.message

    assert await undo(stage) == ["p-0"]
    again = ["uninstall", "uninstall-interrupt", "apply", "config", "interrupt", "post-interrupt"]
    assert shop.jobs == {"p-0": ["upgrade", *again]}
    assert not shop.node("p-0")["spec"]["unschedulable"]


@staged
async def test_undo_of_a_complete_rollout_goes_to_the_revision_before_and_uninstalls_what_was_added(stage):
    shop = Workshop(stage)
    await stage.create(*pool("p", 1), driver("1.0.0"))
    await stage.start()
    for version in ("2.0.0", "3.0.0"):
        await status_of(stage, "p", "complete")
        added = {"extra": package(uninstall={"enabled": True})} if version == "3.0.0" else {}
        await stage.patch(driver(""), {"spec": driver(version, **added)["spec"]})
    await status_of(stage, "p", "complete")

    await undo(stage)

    state = shop.node("p-0")["metadata"]["annotations"]["moorage.dev/nodeState_p"]
    assert ("driver|2.0.0" in state, "3.0.0" in state, "extra" in state) == (True, False, False)
    maps = await stage.world.cluster.list("v1", "ConfigMap")
    assert sum("revision" in one["metadata"]["name"] for one in maps) == 2


@pytest.mark.parametrize(
    ("strategy", "warning"),
    [
        (None, "no failure stops it"),
        (
            {"fixed": {"failureThreshold": 1}},
            "once 50% of the nodes have had their turn, no failure stops it",
        ),
        ({"fixed": {"failureThreshold": 1, "safetyLimit": 100}}, None),
    ],
)
@staged
async def test_plan_warns_of_the_failures_that_would_not_stop_a_rollout(stage, strategy, warning):
    await stage.create(*pool("p", 4))
    manifests = (
        policy("pace", {"count": 1}, strategy),
        rollout("p", {"aa": package()}, deploymentPolicy="pace"),
    )

    notes = (await plan_of(stage, *manifests)).notes

    assert [warning in note for note in notes] == ([True] if warning else [])
