"""Faults, from the signal to the release, in staged orders of events."""

import asyncio
import json

import pytest

from moorage import clock
from moorage.api import hami
from moorage.api.meta import moment
from moorage.api.v1alpha1.faults import AGENT_REPORT, LAST_FAILURE
from moorage.api.v1alpha1.routing import HANDOVER
from moorage.dashboard.pages import ViewQuery
from moorage.dashboard.view import Viewer
from moorage.kube.client import STRATEGIC
from moorage.sandbox.agent import SIMULATE_XID
from tests.simulation.repairs import Workshop
from tests.simulation.staging import kai_gang, pod, staged
from tests.simulation.store import timestamp
from tests.soak.stored import condition
from tests.support.builders import node
from tests.support.gangs import disruption_budget
from tests.support.promises import commitment
from tests.support.rollouts import REBOOT, package, rollout

pytestmark = pytest.mark.slow

AUTO = "repair.mode=auto"
EVICT = "repair.mode=evict"


def share(name, on, card, **options):
    return pod(name, mib=1000, on=on, holding=f"GPU-{on}-{card},NVIDIA,1000,0:;", **options)


async def open_workshop(stage, *settings, nodes="a", cards=2, pods=()):
    shop = Workshop(stage, *settings)
    await stage.create(*(node(name, cards, labels={"pool": "p"}) for name in nodes), *pods)
    await stage.start()
    return shop


async def set_condition(stage, name, kind, message="", status="True", seconds_ahead=0):
    entry = {
        "type": kind,
        "status": status,
        "message": message,
        "lastTransitionTime": timestamp(seconds_ahead),
    }
    await stage.patch(node(name), {"status": {"conditions": [entry]}}, "status", STRATEGIC)


async def view_of(stage):
    return await Viewer(stage.world.leader.runtime).view(ViewQuery())


@pytest.mark.parametrize("mode", ["report", "evict", "auto"])
@staged
async def test_a_card_that_fails_under_a_gang_is_told_to_the_node_and_every_member(stage, mode):
    shop = await open_workshop(stage, f"repair.mode={mode}", nodes="abcdefgh", cards=8)
    await stage.create(*kai_gang("train", 64))
    members = {f"train-{index}" for index in range(64)}
    for name in members:
        await stage.bound(name)

    await shop.xid("a", 0, 9999)
    await asyncio.sleep(20)

    assert shop.events("GpuFault") == {"a", *members}
    # A pod's owner may have no right to read Faults.
    assert shop.events("GpuFault", saying="moorage fault get") == {"a"}
    assert condition(shop.node("a"), "GpuFault")["reason"] == "Xid9999"
    assert (
        shop.node("a")["metadata"]["annotations"][LAST_FAILURE]
        == shop.faults()[0]["metadata"]["creationTimestamp"]
    )
    assert (len(stage.evicted), shop.jobs) == (0 if mode == "report" else 1, {})
    (row,) = (await view_of(stage)).boards["faults"].rows
    assert row.state == ("Reported" if mode == "report" else "Needs person")
    metrics = stage.world.leader.runtime.metrics
    assert (
        metrics.get_sample_value("moorage_fault_info", {"node": "a", "card": "GPU-a-0", "cause": "Xid9999"})
        == 1
    )

    await shop.clear(shop.faults()[0])
    await shop.settled()
    await stage.until(lambda: condition(shop.node("a"), "GpuFault")["status"] == "False")
    assert shop.broken("a") == []


@staged
async def test_evict_sends_away_the_cards_sharers_and_nobody_else_and_moves_its_slot(stage):
    replaced_first = share("instance", "a", 0, annotations={HANDOVER: "60"})
    pods = [share("one", "a", 0), share("two", "a", 0), share("neighbour", "a", 1), pod("cpu", on="a")]
    shop = await open_workshop(stage, EVICT, cards=4, pods=[*pods, replaced_first])
    await stage.create(commitment("promise", 1))
    ledger = stage.world.leader.runtime.ledger

    def promised():
        return [card for claim in ledger.claims.values() if claim.slot_group for card in claim.amounts.cards]

    (card,) = await stage.until(promised)
    await shop.xid("a", 0, 95)
    await shop.xid("a", card[-1], 95)
    await asyncio.sleep(30)
    assert stage.evicted == {"one", "two"}
    assert promised() == [{"GPU-a-2": "GPU-a-3", "GPU-a-3": "GPU-a-2"}[card]]

    await shop.reaches("Drained", 2, saying="the next step is yours: reset")
    assert (stage.evicted, shop.jobs) == ({"one", "two", "instance"}, {})
    await stage.create(pod("new", mib=1000))
    await stage.bound("new")
    assert stage.pod("new")["metadata"]["annotations"][hami.ALLOCATED].startswith("GPU-a-1,")


@staged
async def test_the_ladder_is_a_reset_a_reboot_and_a_person_and_outlasts_reboots_and_restarts(stage):
    shop = await open_workshop(stage, AUTO, pods=[share("hit", "a", 0), share("neighbour", "a", 1)])
    exporter = "nvidia.com/gpu.deploy.dcgm-exporter"
    await stage.patch(node("a"), {"metadata": {"labels": {exporter: "true"}}})

    await shop.xid("a", 0, 95)
    await stage.until(lambda: shop.jobs)
    assert shop.node("a")["metadata"]["labels"][exporter] != "true"
    await shop.settled()
    assert list(shop.phases.values()) == [
        ["Reported", "Closed", "Drained", "Resetting", "Validating", "Released"]
    ]
    assert (stage.evicted, shop.broken("a"), shop.node("a")["metadata"]["labels"][exporter]) == (
        {"hit"},
        [],
        "true",
    )

    await shop.xid("a", 0, 95)
    await shop.reaches("Released", 2)
    await shop.settled()
    assert (stage.evicted, shop.node("a")["spec"]["unschedulable"]) == ({"hit", "neighbour"}, False)

    await stage.restart()
    await shop.xid("a", 0, 95)
    await shop.reaches("NeedsPerson", saying="it is back after the reboot")
    await stage.patch(node("a"), {"status": {"nodeInfo": {"bootID": "by hand"}}}, "status")
    await asyncio.sleep(10)
    assert shop.broken("a") == ["GPU-a-0"]
    assert (shop.jobs["a"], shop.breaches) == (["reset", "validate", "reboot", "validate"], [])


@pytest.mark.parametrize(
    ("failing", "hanging", "jobs", "phase"),
    [
        (["reset"], [], "reset reboot validate", "Released"),
        ([], ["reset"], "reset reboot validate", "Released"),
        (["validate"], [], "reset validate reboot validate", "Released"),
        (["validate", "validate"], [], "reset validate reboot validate", "NeedsPerson"),
        ([], ["validate"], "reset validate reboot validate", "NeedsPerson"),
        (["reset"], ["reboot"], "reset reboot", "NeedsPerson"),
    ],
)
@staged
async def test_a_step_that_fails_or_hangs_leads_up_the_ladder(stage, failing, hanging, jobs, phase):
    deadlines = (f"repair.{step}Seconds=15" for step in ("reset", "reboot", "validation"))
    shop = await open_workshop(stage, AUTO, *deadlines, nodes="ab")
    shop.failing += failing
    shop.hanging.update(hanging)

    await shop.xid("a", 0, 95)
    fault = await shop.reaches(phase)
    await asyncio.sleep(5)

    assert (shop.jobs["a"], shop.breaches) == (jobs.split(), [])
    assert shop.node("a")["spec"]["unschedulable"] == (phase == "NeedsPerson")
    if phase == "NeedsPerson":
        await shop.xid("b", 0, 95)
        await shop.reaches("Drained", on="b", saying="room in repair.interruptionBudget")
        shop.hanging.clear()
        await shop.clear(fault)
        await shop.settled()
        assert not shop.node("a")["spec"]["unschedulable"]


@staged
async def test_all_the_cards_of_a_node_share_one_reboot_and_each_counts_it(stage):
    shop = await open_workshop(stage, AUTO, cards=4)
    for card, code in enumerate((79, 79, 95, 79)):
        await shop.xid("a", card, code)
    await shop.settled()
    assert shop.jobs["a"] == ["reboot", "validate"]

    await shop.xid("a", 3, 79)
    await shop.reaches("NeedsPerson")


@staged
async def test_a_fault_that_comes_after_the_reboot_and_before_the_release_is_not_lost(stage):
    shop = await open_workshop(stage, AUTO)
    await shop.xid("a", 0, 79)
    await shop.reaches("Validating")
    await shop.xid("a", 0, 79)

    await shop.reaches("NeedsPerson", 2)
    await asyncio.sleep(5)
    assert (shop.reboots, shop.broken("a"), shop.node("a")["spec"]["unschedulable"]) == (
        {"a": 1},
        ["GPU-a-0"],
        False,
    )


@staged
async def test_a_fault_from_before_somebody_elses_reboot_reboots_nothing(stage):
    shop = await open_workshop(stage, EVICT, nodes="ab")
    await shop.xid("a", 0, 79)
    await set_condition(stage, "b", "KernelDeadlock")
    await shop.reaches("Drained", 2)
    stage.world.leader.kill()

    for name in "ab":
        await stage.patch(node(name), {"status": {"nodeInfo": {"bootID": "by hand"}}}, "status")
    shop.configure(AUTO)
    await stage.start()
    await shop.settled()
    await asyncio.sleep(20)

    assert (shop.jobs, len(shop.faults())) == ({}, 2)


@staged
async def test_77_nodes_that_report_at_once_trip_the_breaker_and_only_a_person_resets_it(stage):
    names = [f"n{index}" for index in range(160)]
    pods = [share(f"on-{name}", name, 0) for name in names[:77]]
    shop = await open_workshop(stage, AUTO, nodes=names, cards=1, pods=pods)

    await asyncio.gather(*(shop.xid(name, 0, 79) for name in names[:77]))
    await shop.reaches("Reported", 77, saying="the breaker has tripped")
    await stage.restart()
    await asyncio.sleep(20)
    assert (stage.evicted, shop.jobs) == (set(), {})
    assert stage.world.leader.runtime.metrics.get_sample_value("moorage_repair_breaker_tripped") == 1

    await shop.clear(await shop.reaches("NeedsPerson", saying="moorage fault clear breaker-1"))
    await shop.settled()
    assert (shop.reboots, shop.most_in_turn, shop.breaches) == (dict.fromkeys(names[:77], 1), 16, [])


@staged
async def test_the_breaker_stays_tripped_when_its_window_has_passed_and_its_faults_have_gone(stage):
    shop = await open_workshop(stage, AUTO, "repair.breaker={nodes: 2, seconds: 5}", nodes="abcde")
    for name in "ab":
        await set_condition(stage, name, "KernelDeadlock")
    await shop.reaches("NeedsPerson")
    for name in "ab":
        await set_condition(stage, name, "KernelDeadlock", status="False")
    await asyncio.sleep(20)

    await shop.xid("c", 0, 95)
    await shop.reaches("Reported", on="c", saying="the breaker has tripped")


@staged
async def test_a_reboot_waits_for_its_window_and_for_room_for_the_nodes_slots(stage):
    opens = moment(clock.now() + 120)
    shop = await open_workshop(
        stage, AUTO, f"repair.maintenanceWindows=[{{start: '{opens:%H:%M}', duration: 1h}}]"
    )
    await stage.create(commitment("promise", 1))
    await shop.xid("a", 0, 79)

    await shop.reaches("Drained", saying="its maintenance window")
    await shop.reaches("Drained", saying="would leave commitments short: promise by 1")
    await stage.create(node("b"))
    await shop.settled()

    slots = [c.host for c in stage.world.leader.runtime.ledger.claims.values() if c.slot_group]
    assert (shop.reboots, slots) == ({"a": 1}, ["b"])


@staged
async def test_rollouts_and_repairs_share_the_fleets_cap_and_never_a_node(stage):
    shop = await open_workshop(stage, AUTO, "maintenance.maxNodes=1", nodes="ab")
    shop.hanging.add("reset")
    await shop.xid("a", 0, 95)
    await shop.reaches("Resetting")
    await stage.create(rollout("p", {"aa": package(interrupt=REBOOT)}))
    await asyncio.sleep(20)
    assert shop.jobs == {"a": ["reset"]}

    shop.hanging = {"apply"}
    await stage.delete(node("a"))
    await stage.until(lambda: shop.jobs.get("b"))
    await shop.xid("b", 0, 95)
    await shop.reaches("Drained", on="b", saying="the rollout p to leave the node")


@staged
async def test_a_disruption_budget_holds_a_repair_up_until_its_deadline(stage):
    guarded = share("guarded", "a", 0, labels={"app": "guarded"})
    shop = await open_workshop(stage, AUTO, "repair.drainSeconds=30", pods=[guarded])
    await stage.create(disruption_budget("guarded", {"app": "guarded"}))
    await shop.xid("a", 0, 95)

    await shop.reaches("NeedsPerson", saying="a PodDisruptionBudget refuses its eviction")
    assert (stage.evicted, shop.jobs) == (set(), {})


@staged
async def test_a_card_that_needs_a_reset_when_idle_keeps_its_pod(stage):
    shop = await open_workshop(stage, AUTO, pods=[share("job", "a", 0)])
    signal = {
        "id": "1",
        "cause": "RemapPending",
        "action": "resetWhenIdle",
        "card": "GPU-a-0",
        "devices": ["GPU-a-0"],
    }
    await shop.annotate("a", AGENT_REPORT, json.dumps({"bootID": "simulated", "signals": [signal]}))

    await shop.reaches("Reported", saying="will be reset when it is idle")
    assert shop.broken("a") == []
    await stage.delete(pod("job"))
    await shop.settled()
    assert (stage.evicted, shop.jobs["a"]) == (set(), ["reset", "validate"])


@staged
async def test_another_detectors_condition_closes_its_card_only_on_request_and_is_repaired_once(stage):
    shop = await open_workshop(stage, pods=[share("hit", "a", 1), share("neighbour", "a", 0)])
    await shop.annotate("a", AGENT_REPORT, '{"bootID":"simulated"}')
    message = "ErrorCode:119 PCI:0002:00:00 GPU_UUID:GPU-a-1 timeout Recommended Action=COMPONENT_RESET;"
    await set_condition(stage, "a", "SysLogsXIDError", message)
    await shop.reaches("Reported", saying="repair.mode is report")
    assert shop.broken("a") == []

    state = "dgxc.nvidia.com/nvsentinel-state"
    await stage.patch(node("a"), {"metadata": {"labels": {state: "quarantined"}}})
    shop.configure(AUTO)
    await stage.restart()
    await shop.reaches("Reported", saying="NVSentinel is acting")
    await stage.patch(node("a"), {"metadata": {"labels": {state: None}}})
    await shop.reaches("Resetting")
    assert shop.broken("a") == ["GPU-a-1"]

    await shop.settled()
    await asyncio.sleep(20)
    assert (stage.evicted, shop.jobs["a"], len(shop.faults())) == ({"hit"}, ["reset", "validate"], 1)


@staged
async def test_a_card_in_use_that_leaves_the_registration_is_a_fault_and_keeps_its_pods_in_view(stage):
    shop = await open_workshop(stage, pods=[share("job", "a", 1)])
    whole = shop.node("a")["metadata"]["annotations"][hami.REGISTRATION]

    for occurrence in (1, 2):
        await shop.annotate(
            "a", hami.REGISTRATION, hami.encode_registration(hami.decode_registration(whole)[:1])
        )
        assert (await shop.reaches("Reported"))["spec"]["signal"]["cause"] == "CardMissing"
        await stage.restart()
        view = await view_of(stage)
        card = view.nodes.rows[0].cards[1]
        assert (view.cards.broken, view.overbooked) == (100, 0)
        assert (card.id, [holder.name for holder in card.holders]) == ("GPU-a-1", ["default/job"])
        await shop.annotate("a", hami.REGISTRATION, whole)
        await shop.reaches("Released", occurrence)
    await shop.settled()
    assert (shop.broken("a"), stage.evicted) == ([], set())


@staged
async def test_a_node_whose_registration_is_removed_is_closed_until_it_offers_real_cards(stage):
    shop = await open_workshop(stage, pods=[pod("wants-three", cards=3)])
    await stage.waiting("wants-three")

    await shop.annotate("a", hami.REGISTRATION, None)
    await stage.waiting("wants-three")
    await stage.restart()
    await stage.waiting("wants-three")
    view = await view_of(stage)
    assert view.cards.free == 0
    assert "was removed, and the 20 nvidia.com/gpu that it offers are seats" in view.nodes.rows[0].note

    await stage.patch(node("a"), {"status": {"allocatable": {hami.GPU: "4"}}}, "status")
    await stage.bound("wants-three")


@staged
async def test_a_new_node_takes_no_gpu_work_until_its_burn_in_has_passed(stage):
    shop = await open_workshop(stage, AUTO, "repair.burnIn=true", cards=1, pods=[share("old", "a", 0)])
    await stage.create(pod("waits", cards=1))
    shop.failing.append("validate")

    await stage.create(node("bad"))
    await shop.reaches("NeedsPerson", saying="its validation failed")
    await stage.waiting("waits")
    await stage.create(node("good"))

    assert await stage.bound("waits") == "good"
    assert shop.faults("Released", "good")
    assert shop.jobs == {"bad": ["validate"], "good": ["validate"]}


@staged
async def test_signals_that_cannot_be_read_end_no_fault_and_a_bad_simulation_is_named(stage):
    shop = await open_workshop(stage)
    await shop.annotate("a", SIMULATE_XID, "GPU-z:95")
    await stage.until(lambda: shop.events("InvalidSimulation"))
    await shop.xid("a", 0, 95)
    await shop.reaches("Reported")

    await shop.annotate("a", AGENT_REPORT, "[" * 5000)
    await asyncio.sleep(5)

    assert {fault["spec"]["signal"]["cause"] for fault in shop.faults("Reported")} == {
        "Xid95",
        "UnreadableSignals",
    }


@pytest.mark.parametrize(("keep_seconds", "is_kept"), [(120, True), (0, False)])
@staged
async def test_an_evicted_members_replacement_finds_its_room_kept_by_a_new_leader_too(
    stage, keep_seconds, is_kept
):
    shop = await open_workshop(stage, EVICT, f"repair.keepRoomSeconds={keep_seconds}", nodes="abc", cards=1)
    group, *members, replacement = kai_gang("train", 3)
    group["spec"]["minMember"] = 2
    await stage.create(group, *members)
    failing = await stage.bound("train-0")
    await stage.bound("train-1")

    await shop.xid(failing, 0, 95)
    await shop.reaches("Drained")
    await stage.create(pod("queued", cards=1))
    if not is_kept:
        await stage.bound("queued")
        return
    assert "KeptForEarlierWork" in (await stage.waiting("queued"))["message"]
    await stage.restart()
    await stage.waiting("queued")
    await stage.create(replacement)
    await stage.bound("train-2")

    await asyncio.sleep(200)
    assert "lostMembers" not in shop.node(failing)["metadata"]["annotations"]["moorage.dev/repair"]


@staged
async def test_a_member_that_a_budget_holds_back_does_not_keep_room_idle_for_ever(stage):
    shop = await open_workshop(stage, EVICT, nodes="ab", cards=1)
    await stage.create(*kai_gang("train", 1, labels={"app": "x"}), disruption_budget("x", {"app": "x"}))
    await shop.xid(await stage.bound("train-0"), 0, 95)
    await shop.reaches("Closed", saying="PodDisruptionBudget")

    await stage.create(pod("queued", cards=1))
    await stage.waiting("queued")
    await asyncio.sleep(150)
    assert await stage.bound("queued")
    assert stage.evicted == set()


@staged
async def test_deleting_a_node_does_not_put_its_broken_card_back_in_use(stage):
    shop = await open_workshop(stage, EVICT)
    await shop.xid("a", 0, 95)
    await shop.reaches("Drained")
    report = shop.node("a")["metadata"]["annotations"][AGENT_REPORT]
    boot = shop.node("a")["status"].get("nodeInfo", {})

    await stage.delete(node("a"))
    await shop.reaches("Released")
    again = node("a", 2, annotations={AGENT_REPORT: report})
    await stage.create(again | {"status": again["status"] | {"nodeInfo": boot}})

    await shop.reaches("Drained")
    assert [len(shop.faults(phase)) for phase in ("Released", "Drained")] == [1, 1]
