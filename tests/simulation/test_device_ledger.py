"""GPUs that come by DRA are cards like any others: for quotas, slots, gangs, preemption and the reports."""

import asyncio

import pytest

from moorage.api import hami
from moorage.commitments.component import CommitmentsComponent
from moorage.controller.components import snapshot
from moorage.controller.status import fleet_status
from moorage.ledger.allowances import MICRO
from moorage.scheduling.component import SchedulingComponent
from moorage.scheduling.reports.explain import explain_on_snapshot
from tests.simulation.devices import (
    GPU,
    HAMI,
    allocated_claims,
    devices_of,
    dra_node,
    start_with,
    template,
    user,
)
from tests.simulation.staging import pod, staged
from tests.simulation.store import SLICES
from tests.soak.stored import node_of
from tests.support import dra
from tests.support.builders import quota
from tests.support.gangs import pod_group, team
from tests.support.promises import commitment


async def look(stage):
    return await snapshot(stage.world.cluster.client, stage.world.settings)


async def holders(stage):
    """Of each card of the fleet, as `moorage status` has them."""
    runtime, _ = await look(stage)
    cards = (card for node in fleet_status(runtime).nodes for card in node.cards)
    return [[f"{holder.kind} {holder.name}" for holder in card.holders] for card in cards]


async def findings(stage, component=SchedulingComponent):
    found = await component.audit(stage.world.cluster.client)
    return [f"{finding.subject}: {finding.problem}" for finding in found]


def allocated(name, pool, device, driver=GPU, **result):
    results = [{"request": "main", "driver": driver, "pool": pool, "device": device, **result}]
    status = {"allocation": {"devices": {"results": results}, "nodeSelector": dra.only_node(pool)}}
    return dra.claim(name, dra.request("main", driver)) | {"status": status}


def members(name, size, *templates, **options):
    labels = {"scheduling.x-k8s.io/pod-group": name}
    return [user(f"{name}-{index}", *templates, labels=labels, **options) for index in range(size)]


@staged
async def test_a_card_is_free_only_when_its_claim_says_so(stage):
    await start_with(stage, dra_node("a", "nvidia=1"), template("gpu"))
    await stage.create(user("first", "gpu"))
    await stage.bound("first")
    await stage.create(user("second", "gpu"))
    await asyncio.sleep(1)
    (claim,) = allocated_claims(stage)

    stage.world.kube_controllers.claims.is_paused = True
    await stage.delete(stage.pod("first"))
    assert await stage.waiting("second")
    await stage.restart()
    assert await stage.waiting("second")
    assert await holders(stage) == [[f"ResourceClaim {claim}"]]

    stage.world.kube_controllers.claims.is_paused = False
    assert await stage.bound("second")
    assert await holders(stage) == [["Pod default/second"]]


@staged
async def test_another_schedulers_allocation_is_charged_and_left_alone(stage):
    leader = await start_with(stage, dra_node("a", "nvidia=2"), template("gpu"), team("own", "default"))
    await dra.create_allocated(stage.world.cluster, allocated("theirs", "a", "gpu-0"))

    await stage.create(user("first", "gpu"), user("second", "gpu"))

    await stage.bound("first")
    assert await stage.waiting("second")
    assert devices_of(stage, "first") == ["a/gpu-1"]
    assert leader.runtime.ledger.held_by("own") == {"NVIDIA A100": 2 * MICRO}


@staged
async def test_cards_stay_charged_while_their_driver_restarts(stage):
    leader = await start_with(stage, dra_node("a", "nvidia=1"), template("gpu"), team("own", "default"))
    await stage.create(user("first", "gpu"))
    await stage.bound("first")
    (published,) = stage.world.store.items(SLICES).values()

    await stage.delete(published)
    await stage.create(user("second", "gpu"))
    await asyncio.sleep(1)
    assert sum(leader.runtime.ledger.held_by("own").values()) == MICRO
    await stage.restart()
    await stage.create(published)

    assert await stage.waiting("second")
    assert await holders(stage) == [["Pod default/first"]]


@staged
async def test_pods_that_share_a_claim_are_charged_for_it_once_until_the_last_has_gone(stage):
    shared = dra.claim("shared", dra.request("main", GPU))
    nodes = (dra_node("a", "nvidia=1"), dra_node("b", "nvidia=1"))
    leader = await start_with(stage, *nodes, shared, team("own", "default", limit={"gpus": 1}))

    await stage.create(*(user(name, claims=["shared"]) for name in "pqr"))

    assert len({await stage.bound(name) for name in "pqr"}) == 1
    for name in "pqr":
        assert leader.runtime.ledger.held_by("own") == {"NVIDIA A100": MICRO}
        await stage.delete(stage.pod(name))
        await asyncio.sleep(5)
    assert leader.runtime.ledger.held_by("own") == {}
    assert list(leader.runtime.ledger.claims) == []


@staged
async def test_a_teams_limit_holds_for_claims_shares_and_plain_limits_together(stage):
    half = template("half", HAMI, capacity={"memory": "20Gi", "cores": 0})
    nodes = (dra_node("a", "nvidia=8"), dra_node("b", "hami=8"))
    await start_with(stage, *nodes, template("gpu"), half, team("own", "default", limit={"gpus": 2.5}))
    await stage.create(user("claim", "gpu"), user("share", "half"), pod("plain", cards=1))
    for name in ("claim", "share", "plain"):
        await stage.bound(name)

    await stage.create(user("more", "half"))

    assert (await stage.waiting("more"))["reason"] == "TeamLimitReached"
    await stage.delete(stage.pod("share"))
    await stage.until(lambda: node_of(stage.pod("more")), seconds=10)


@staged
async def test_a_limit_holds_for_a_claim_of_which_nothing_can_be_said_beforehand(stage):
    anything = dra.device_class("anything")
    limited = team("own", "default", limit={"gpus": 1})
    await start_with(stage, dra_node("a", "nvidia=4"), dra_node("b", "compute-domain"), anything, limited)

    await stage.create(template("four", "anything", count=4), user("greedy", "four"))

    assert (await stage.waiting("greedy"))["status"] == "False"
    assert allocated_claims(stage) == []


@staged
async def test_an_urgent_pod_evicts_one_holder_however_long_its_claim_takes_to_be_released(stage):
    await start_with(stage, dra_node("a", "nvidia=2"), template("gpu"))
    await stage.create(user("low-0", "gpu"), user("low-1", "gpu"))
    await stage.bound("low-1")
    await stage.create(user("urgent", "gpu", urgent=True))
    await stage.until(lambda: stage.evicted)

    stage.world.kube_controllers.claims.is_paused = True
    await asyncio.sleep(15)
    assert not node_of(stage.pod("urgent"))
    stage.world.kube_controllers.claims.is_paused = False

    assert await stage.bound("urgent")
    assert len(stage.evicted) == 1


@staged
async def test_a_shared_claim_is_preempted_with_all_its_pods_or_not_at_all(stage):
    claims = [dra.claim(name, dra.request("main", GPU)) for name in ("lowly", "mixed")]
    await start_with(stage, dra_node("a", "nvidia=2"), template("gpu"), *claims)
    sharers = {"low-0": "lowly", "low-1": "lowly", "low-2": "mixed"}
    await stage.create(*(user(name, claims=[claim]) for name, claim in sharers.items()))
    await stage.create(user("equal", claims=["mixed"], urgent=True))
    for name in (*sharers, "equal"):
        await stage.bound(name)

    await stage.create(user("first", "gpu", urgent=True), user("second", "gpu", urgent=True))

    assert await stage.bound("first")
    assert await stage.waiting("second")
    assert stage.evicted == {"low-0", "low-1"}


@staged
async def test_a_team_reclaims_its_quota_from_a_borrower_that_came_by_a_claim(stage):
    await stage.world.cluster.namespace("owed")
    teams = (team("owed", "owed", quota={"gpus": 1}), team("borrower", "default", quota={"gpus": 1}))
    await start_with(
        stage, dra_node("a", "nvidia=2"), template("gpu"), template("gpu", namespace="owed"), *teams
    )
    await stage.create(user("first", "gpu"), user("second", "gpu"))
    await stage.bound("second")

    await stage.create(user("owner", "gpu", namespace="owed"))

    assert await stage.bound("owner", "owed")
    assert len(stage.evicted) == 1


@staged
async def test_a_commitment_keeps_its_cards_from_claims_and_its_teams_claims_run_inside_it(stage):
    await stage.world.cluster.namespace("vision")
    templates = (template("gpu"), template("gpu", namespace="vision"))
    leader = await start_with(stage, dra_node("a", "nvidia=2"), *templates, team("vision", "vision"))
    await stage.create(commitment("booked", 1, team="vision", gpus={"model": "A100"}))
    await stage.until(lambda: leader.runtime.ledger.slot_groups)

    await stage.create(user("first", "gpu"), user("second", "gpu"))
    await stage.bound("first")
    assert await stage.waiting("second")
    await stage.create(user("owner", "gpu", namespace="vision"))

    assert await stage.bound("owner", "vision")
    assert stage.pod("owner", "vision")["metadata"]["annotations"]["moorage.dev/slot"].startswith("booked")


@staged
async def test_a_gang_allocates_nothing_until_all_its_claims_fit(stage):
    nodes = [dra_node(name, "nvidia=2,compute-domain") for name in "ab"]
    templates = (template("gpu"), template("channel", "compute-domain-default-channel.nvidia.com"))
    await start_with(stage, *nodes, *templates, pod_group("job", 3))

    await stage.create(*members("job", 3, "gpu", "channel"))
    assert await stage.waiting("job-0")
    assert allocated_claims(stage) == []
    await stage.create(dra_node("c", "nvidia=2,compute-domain"))

    assert {await stage.bound(f"job-{index}") for index in range(3)} == {"a", "b", "c"}


@staged
async def test_a_gang_whose_members_share_a_claim_allocates_it_once(stage):
    nodes = (dra_node("a", "nvidia=1"), dra_node("b", "nvidia=1"))
    await start_with(stage, *nodes, dra.claim("shared", dra.request("main", GPU)), pod_group("job", 3))

    await stage.create(*members("job", 3, claims=["shared"]))

    assert len({await stage.bound(f"job-{index}") for index in range(3)}) == 1
    assert sorted(map(len, await holders(stage))) == [0, 1]


@pytest.mark.slow
@staged
async def test_a_card_that_a_plugin_and_a_driver_both_publish_is_one_card(stage):
    await start_with(stage, dra_node("a", "nvidia=2", cards=2), template("gpu"))
    await stage.create(pod("share", mib=1000))
    await stage.bound("share")

    await stage.create(user("claim", "gpu"), user("late", "gpu"))
    await stage.bound("claim")
    await stage.create(pod("whole", cards=1))

    assert await stage.waiting("late")
    assert await stage.waiting("whole")
    assert sorted(await holders(stage)) == [["Pod default/claim"], ["Pod default/share"]]
    assert await findings(stage) == []


@staged
async def test_the_stock_plugin_and_a_driver_never_have_pods_on_one_node_at_once(stage):
    await start_with(stage, dra_node("a", "nvidia=2", allocatable={hami.GPU: "2"}), template("gpu"))
    await stage.create(pod("plain", cards=1))
    await stage.bound("plain")

    await stage.create(user("claim", "gpu"))
    assert "CardsPublishedTwice" in (await stage.waiting("claim"))["message"]
    await stage.delete(stage.pod("plain"))
    await stage.bound("claim")
    await stage.create(pod("later", cards=1))

    assert "CardsPublishedTwice" in (await stage.waiting("later"))["message"]
    assert sorted(await holders(stage)) == [[], ["Pod default/claim"]]


@staged
async def test_audit_names_what_two_schedulers_have_given_out_twice(stage):
    nodes = (dra_node("whole", "nvidia=1"), dra_node("shared", "hami=1"), dra_node("mig", "nvidia-mig=1"))
    await start_with(stage, *nodes, dra_node("both", "nvidia=1", cards=1))
    share = {"driver": HAMI, "consumedCapacity": {"memory": "30Gi", "cores": "0"}}
    await stage.create(pod("share", mib=10, on="both", holding="GPU-both-0,NVIDIA,10,0:;"))
    for claim in (
        *(allocated(name, "whole", "gpu-0") for name in ("a", "b")),
        *(allocated(name, "shared", "hami-gpu-0", shareID=name, **share) for name in ("c", "d")),
        *(allocated("e", "mig", "gpu-0-mig-1g5gb-0"), allocated("f", "mig", "gpu-0-mig-2g10gb-0")),
        allocated("g", "both", "gpu-0"),
        allocated("admin", "both", "gpu-0", adminAccess=True),
    ):
        await dra.create_allocated(stage.world.cluster, claim)

    assert await findings(stage) == [
        f"counter set {GPU}/mig/gpu-0-counter-set: over-booked: 2 memory-slice-0 of 1, "
        "held by default/e, default/f",
        f"device {GPU}/whole/gpu-0: over-booked: it is allocated 2 times, held by default/a, default/b",
        f"device {HAMI}/shared/hami-gpu-0: over-booked: 60Gi memory of 40960Mi, held by default/c, default/d",
        "card GPU-both-0 of node both: over-booked: default/g holds all of it, "
        "and pod default/share is on it",
    ]


@staged
async def test_explain_names_the_claim_of_a_pod_that_runs_and_of_one_that_waits(stage):
    await start_with(stage, dra_node("a", "nvidia=2"), template("gpu"), template("two", count=2))
    await stage.create(user("runs", "gpu"))
    await stage.bound("runs")
    await stage.create(user("waits", "two"))
    await stage.waiting("waits")

    async def explained(name):
        runtime, components = await look(stage)
        return explain_on_snapshot(runtime, components, runtime.pods.items[f"default/{name}"])

    assert any(note.endswith(f"has {GPU}/a/gpu-0.") for note in (await explained("runs")).notes)
    (obstacle,) = (await explained("waits")).refused[0].obstacles
    assert obstacle.problem == "claim two, request main: 1/2 DevicesInUse"


@pytest.mark.slow
@pytest.mark.parametrize("restarts", [False, True])
@staged
async def test_the_stock_plugin_gets_no_pod_while_a_claims_driver_is_down(stage, restarts):
    await start_with(stage, dra_node("a", "nvidia=2", allocatable={hami.GPU: "2"}), template("gpu"))
    await stage.create(user("claim", "gpu"))
    await stage.bound("claim")

    await stage.delete(*stage.world.store.items(SLICES).values())
    await (stage.restart() if restarts else asyncio.sleep(700))
    await stage.create(pod("plain", cards=1))

    assert await stage.waiting("plain")


@pytest.mark.slow
@staged
async def test_a_booking_in_use_stays_while_its_driver_restarts_and_the_cards_go_if_it_never_returns(stage):
    leader = await start_with(stage, dra_node("a", "nvidia=1"), template("gpu"), team("own", "default"))
    ledger = leader.runtime.ledger
    await stage.create(commitment("booked", 1, team="own", gpus={"model": "A100"}))
    await stage.until(lambda: ledger.slot_groups)
    await stage.create(user("owner", "gpu"))
    await stage.bound("owner")
    (published,) = stage.world.store.items(SLICES).values()
    await stage.create(dra_node("b", "nvidia=1"))

    await stage.delete(published)
    await asyncio.sleep(60)
    assert [claim.host for claim in ledger.claims.values() if claim.slot_group] == ["a"]
    assert "its driver may be restarting" in ledger.host_state("a").host.card_fault

    await asyncio.sleep(600)
    assert ledger.host_state("a").host.cards == ()


@staged
async def test_tolerating_a_taint_does_not_lift_an_administrators_cordon(stage):
    cordoned = dra_node("a", "nvidia=1")
    cordoned["metadata"]["annotations"][hami.CARD_CORDON] = "GPU-a-0"
    rule = dra.taint_rule("xid", {"key": "xid", "effect": "NoSchedule"}, driver=GPU)
    await start_with(stage, cordoned, rule, template("tolerant", tolerations=[{"operator": "Exists"}]))

    await stage.create(user("bold", "tolerant"))

    assert "CardCordoned" in (await stage.waiting("bold"))["message"]


@staged
async def test_a_plain_pod_is_told_of_the_taint_and_not_of_a_cordon(stage):
    rule = dra.taint_rule("xid", {"key": "xid", "effect": "NoSchedule"}, driver=GPU)
    await start_with(stage, dra_node("a", "nvidia=1"), rule)
    await stage.create(pod("plain", cards=1))
    await stage.waiting("plain")

    runtime, components = await look(stage)
    said = str(explain_on_snapshot(runtime, components, runtime.pods.get("default/plain")))

    assert "repair the tainted devices" in said
    assert hami.CARD_CORDON not in said


@staged
async def test_a_resource_quota_counts_a_claim_that_has_no_pod(stage):
    await start_with(
        stage, dra_node("a", "nvidia=1"), dra_node("b", "nvidia=1"), template("gpu"), quota(mib=40960)
    )
    idle = await dra.create_allocated(stage.world.cluster, allocated("idle", "a", "gpu-0"))

    await stage.create(user("p", "gpu"))

    assert (await stage.waiting("p"))["reason"] == "ResourceQuotaNotFit"
    await stage.delete(idle)
    await stage.until(lambda: node_of(stage.pod("p")), seconds=10)


@staged
async def test_audit_counts_a_booking_on_a_drivers_cards_and_sees_who_breaks_it(stage):
    await start_with(stage, dra_node("a", "nvidia=1"), commitment("promise", 1))
    await asyncio.sleep(5)
    assert await findings(stage, CommitmentsComponent) == []

    await dra.create_allocated(stage.world.cluster, allocated("theirs", "a", "gpu-0"))
    await stage.create(user("squatter", claims=["theirs"], on="a", schedulerName="another"))
    found = await findings(stage, CommitmentsComponent)
    assert any("default/squatter cannot be evicted" in finding for finding in found), found

    (published,) = stage.world.store.items(SLICES).values()
    await stage.delete(published)
    found = await findings(stage, CommitmentsComponent)
    assert found == ["commitment promise: broken promise: 0 of 1 GPUs are held"]
