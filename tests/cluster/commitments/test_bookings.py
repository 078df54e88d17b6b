import asyncio
import json
import re
import time

import pytest
from aiohttp import web

from moorage.api import hami
from moorage.api.k8s.pods import BORROWER, LEAVE_BY, PODS, SLOT
from moorage.api.meta import find_condition
from moorage.api.v1alpha1.commitments import COMMITMENTS
from moorage.kube.errors import RefusedError
from tests.support.builders import node, pod
from tests.support.cluster import eventually
from tests.support.promises import HOUR, PREEMPTIBLE, commitment, custom, failing, stamp

DEDICATED = [{"key": "moorage.dev/dedicated", "effect": "NoSchedule"}]


def writes(proxy):
    return [path for method, path, _ in proxy.calls if method != "GET" and "/apis/moorage.dev/" in path]


async def terminating(cluster, name, namespace="default"):
    async def check():
        found = await cluster.client.get(PODS, name, namespace)
        return found if found.terminating else None

    return await eventually(check)


async def test_of_fifty_requests_for_the_last_eight_cards_one_is_accepted_and_then_all_is_quiet(
    cluster, desk, proxy
):
    await cluster.create(node("a", 8, taints=DEDICATED))
    controller = await cluster.start_controller(server=proxy.url)

    await asyncio.gather(*(cluster.create(commitment(f"team-{i}", 8)) for i in range(50)))
    answers = [await desk.until(f"team-{i}", bool) for i in range(50)]

    (winner,) = [found for found in answers if found.verdict.reason != "Rejected"]
    assert (winner.verdict.reason, find_condition(winner.status.conditions, "Guaranteed").status) == (
        "Accepted",
        "True",
    )
    assert [(slot.status.host, slot.spec.gpus.count) for slot in (await desk.slots()).values()] == [("a", 8)]
    reasons = [
        c.reason for item in (*answers, *(await desk.slots()).values()) for c in item.status.conditions
    ]
    assert all(re.fullmatch("([A-Z][a-z]+)+", reason) for reason in reasons)

    # Ten more passes over it write nothing. The last commitment shows that they have been made.
    proxy.calls.clear()
    for turn in range(10):
        await cluster.patch(commitment(winner.key, 8), {"metadata": {"labels": {"turn": str(turn)}}})
    await cluster.create(node("b", 1))
    await controller.sees_cards(9)
    await cluster.create(commitment("last", 1))
    await desk.says("last", "Accepted")
    assert not [path for path in writes(proxy) if "team-" in path]
    assert (await cluster.client.get(COMMITMENTS, winner.key)).status == winner.status


async def test_a_booked_node_is_kept_from_autoscalers_until_its_booking_goes(cluster):
    karpenter = "karpenter.sh/do-not-disrupt"
    autoscaler = "cluster-autoscaler.kubernetes.io/scale-down-disabled"
    booking = commitment("next-week", 16, start=time.time() + 24 * HOUR)
    await cluster.create(node("a", 8), node("pinned", 8, annotations={karpenter: "true"}), node("idle", 0))
    controller = await cluster.start_controller()
    await controller.sees_cards(16)

    async def marked(**wanted):
        nodes = {n["metadata"]["name"]: n["metadata"] for n in await cluster.list("v1", "Node")}
        return wanted == {
            name: [key for key in (karpenter, autoscaler) if meta.get("annotations", {}).get(key) == "true"]
            for name, meta in nodes.items()
        }

    await cluster.create(booking)
    await eventually(lambda: marked(a=[karpenter, autoscaler], pinned=[karpenter, autoscaler], idle=[]))

    await cluster.delete(booking)
    await eventually(lambda: marked(a=[], pinned=[karpenter], idle=[]))


async def test_nonsense_is_refused_by_field_and_nothing_is_stored(cluster):
    now = time.time()
    for manifest, field in (
        (commitment("x", -1), "spec.gpus.count"),
        (commitment("x", 10**12), "spec.gpus.count"),
        (commitment("x", 6, gpus={"perNode": 4}), "gpus.perNode"),
        (commitment("x", 1, gpus={"cpu": "-1"}), "spec.gpus.cpu"),
        (commitment("x", 1, gpus={"memory": -1}), "spec.gpus.memory"),
        (commitment("x", 1, start=now + HOUR, end=now), "end must be after start"),
        (commitment("x", 1, commitmentUUID="ABCDEF"), "spec.commitmentUUID"),
        (custom("Commitment", "x", gpus={"count": 1}), "team is required"),
        (custom("Commitment", "x", team="t", gpus={"count": 1}, start="0000-01-01T00:00:00Z"), "spec.start"),
        (custom("Reservation", "x", team="t"), "give resources or gpus"),
        (custom("Pipeline", "x", schedulingDomain="nova", type="detector"), "spec.type"),
    ):
        with pytest.raises(RefusedError, match=re.escape(field)):
            await cluster.create(manifest)
    assert await cluster.client.list(COMMITMENTS) == []


async def test_borrowers_use_a_slot_until_it_starts_and_a_budget_cannot_keep_them(cluster, desk):
    await cluster.namespace("vision")
    await cluster.create(node("a", 2))
    await cluster.start_controller("commitments.reclaimLeadSeconds=1", "commitments.reclaimGraceSeconds=5")
    await cluster.create(commitment("x", 2, "vision", start=time.time() + HOUR, lend=True))
    await desk.says("x", "Accepted")
    await cluster.create(pod("too-long", cards=1, activeDeadlineSeconds=HOUR))
    await cluster.create(pod("in-time", cards=1, activeDeadlineSeconds=600))
    await cluster.waiting("too-long")
    start = (await desk.slots())["x-0"].spec.start_time
    assert int((await cluster.bound("in-time")).metadata.annotations[LEAVE_BY]) == start.timestamp()
    why = (await cluster.moorage("explain", "too-long"))[1]
    assert "would fit on a, but for" in why and "slot x-0 of commitment x starts at" in why
    await cluster.delete(pod("too-long"))
    await cluster.delete(pod("in-time"))

    borrowing = {"cards": 1, "terminationGracePeriodSeconds": 3600}
    await cluster.create(pod("endless", cards=1))
    await cluster.waiting("endless")
    await cluster.create(pod("plain", labels=PREEMPTIBLE, **borrowing))
    await cluster.create(pod("guarded", labels=PREEMPTIBLE | {"app": "g"}, **borrowing))
    assert (await cluster.bound("plain")).metadata.annotations[BORROWER] == "true"
    await cluster.bound("guarded")
    await cluster.patch(pod("plain"), {"metadata": {"labels": None}})
    running = {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}
    await cluster.patch(pod("guarded"), {"status": running}, "status")
    budget = {"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "g"}}
    await cluster.create(budget | {"spec": {"maxUnavailable": 0, "selector": {"matchLabels": {"app": "g"}}}})
    await cluster.create(pod("owner", namespace="vision", cards=2))
    await cluster.waiting("owner", "vision")

    await cluster.patch(commitment("x", 2), {"spec": {"start": stamp(time.time() + 3)}})
    for name in ("plain", "guarded"):
        leaving = await terminating(cluster, name)
        assert leaving.metadata.deletion_grace_period_seconds <= 5
        assert find_condition(leaving.status.conditions, "DisruptionTarget")
    assert (await cluster.waiting("owner", "vision", "is being cleared")).reason == "Reclaiming"
    await cluster.delete(pod("plain"))
    await cluster.delete(pod("guarded"))
    assert (await cluster.bound("owner", "vision")).metadata.annotations[SLOT] == "x-0"
    used = await desk.until("x", lambda found: found.status.used_resources)
    assert (used.status.used_resources, used.status.assigned_instances) == ({"gpus": "2"}, ("vision/owner",))
    assert "slot x-0 of commitment x" in (await cluster.moorage("explain", "vision/owner"))[1]

    # Back to back: the owner outlives its slot, and is the next team's to reclaim.
    turn = time.time() + 3
    await cluster.patch(commitment("x", 2), {"spec": {"end": stamp(turn)}})
    # On a busy machine the turn may have come by the time of the answer.
    await desk.until("x", lambda found: found.verdict.reason in ("Accepted", "Expired"))
    await cluster.create(commitment("y", 2, "default", start=turn, lend=True))
    await terminating(cluster, "owner", "vision")
    assert time.time() >= int(turn)
    await cluster.delete(pod("owner", namespace="vision"))
    assert (await cluster.bound("endless")).metadata.annotations[SLOT] == "y-0"
    await desk.says("x", "Expired")
    assert list(await desk.slots()) == ["y-0"]

    # A lent card is taken back when an owner's pod arrives.
    await cluster.create(pod("guest", namespace="vision", cards=1, labels=PREEMPTIBLE))
    await cluster.bound("guest", "vision")
    await cluster.create(pod("second", cards=1))
    await terminating(cluster, "guest", "vision")
    why, moved = await asyncio.gather(
        cluster.moorage("explain", "second"), cluster.moorage("commit", "move", "y", "--team=vision")
    )
    assert why[1] == (
        "default/second: Waiting. It goes into its team's slot y-0 on a, "
        "once that is cleared of vision/guest.\nIt asks for 1 whole GPU.\nIt is number 1 of 1 in the queue.\n"
    )
    assert moved[0] == 2 and "default/endless" in moved[2] and "--yes" in moved[2]
    await cluster.delete(pod("guest", namespace="vision"))
    assert (await cluster.bound("second")).metadata.annotations[SLOT] == "y-0"


async def test_a_failed_bind_leaks_no_slot_even_across_a_restart(cluster, desk, proxy):
    async def refuse_a(request, _):
        if re.search(r"/pods/a\d/binding", request.path):
            return web.json_response({"message": "no"}, status=403)
        return None

    proxy.intercept = refuse_a
    await cluster.create(node("a", 1), commitment("x", 1, "default"))
    controller = await cluster.start_controller(server=proxy.url)
    await desk.says("x", "Accepted")

    await cluster.create(pod("a1", cards=1))
    await cluster.waiting("a1", saying="403")
    await cluster.delete(pod("a1"))
    await cluster.create(pod("b1", cards=1))
    assert (await cluster.bound("b1")).metadata.annotations[SLOT] == "x-0"

    await cluster.delete(pod("b1"))
    await cluster.create(pod("a2", cards=1))
    await cluster.waiting("a2", saying="403")
    await desk.kill(controller)
    await cluster.delete(pod("a2"))
    await cluster.create(pod("b2", cards=1))
    await cluster.start_controller()
    assert (await cluster.bound("b2")).metadata.annotations[SLOT] == "x-0"


async def test_a_slot_wraps_running_pods_moves_off_faults_and_gets_freed_room_before_waiting_pods(
    cluster, desk
):
    await cluster.namespace("vision")
    await cluster.create(node("a", 2), custom("Team", "team", namespaces=["vision"]))
    await cluster.start_controller()
    await cluster.create(pod("old", namespace="vision", cards=2))
    await cluster.bound("old", "vision")
    await cluster.create(commitment("x", 2, "team"), commitment("typo", 1, gpus={"model": "H200"}))
    accepted = await desk.says("x", "Accepted")
    assert accepted.status.used_resources == {"gpus": "2"}
    assert find_condition(accepted.status.conditions, "Guaranteed").reason == "SharedNodes"
    assert "spec.gpus.model" in (await desk.says("typo", "Rejected")).verdict.message

    await cluster.create(node("b", 1), pod("first", cards=1), pod("second", cards=1))
    assert (await cluster.bound("first")).spec.node_name == "b"
    await cluster.delete(pod("old", namespace="vision"))
    await desk.until("x", lambda found: not found.status.used_resources)
    await cluster.waiting("second")

    await cluster.patch(node("a"), {"metadata": failing(node("a", 2), 0)["metadata"]})
    short = await desk.says("x", "Reserving")
    assert short.status.short == 1 and short.verdict.message.startswith("short by 1 of 2 GPUs: card GPU-a-0")
    code, out, _ = await cluster.moorage("audit")
    assert code == 1 and "broken promise: 1 of 2 GPUs" in out

    await cluster.delete(pod("first"))
    await desk.says("x", "Accepted")
    await cluster.waiting("second")
    await cluster.create(node("c", 2, labels={"spare": "yes"}, unschedulable=True))
    await cluster.delete(node("a"))
    await desk.says("x", "Reserving")
    await cluster.patch(node("c"), {"spec": {"unschedulable": False}})
    await desk.says("x", "Accepted")
    assert sorted(slot.status.host for slot in (await desk.slots()).values()) == ["b", "c"]
    assert "GPU-c-1" in (await cluster.bound("second")).metadata.annotations[hami.ALLOCATED]
    await cluster.assert_audit_is_clean()


async def test_a_slot_holds_from_its_spec_and_is_never_placed_again(cluster, desk, proxy):
    async def lose_status(request, _):
        if request.path.endswith("/first/status"):
            return web.json_response({"message": "etcd is busy"}, status=500)
        return None

    def slot(name, **resources):
        return custom("Reservation", name, team="x", resources=resources)

    proxy.intercept = lose_status
    await cluster.create(slot("first", memory="48Gi", cpu=20))
    await cluster.create(node("a", 0, cpu=30, memory_gib=64))
    controller = await cluster.start_controller(server=proxy.url)

    async def saved():
        return (await desk.slots())["first"].spec.target_host

    await eventually(saved)
    await cluster.create(slot("second", memory="48Gi"), pod("stranger", cpu=10), pod("greedy", cpu=1))
    await desk.slot("second", "NoHostsFound")
    await cluster.bound("stranger")
    await cluster.waiting("greedy")
    await desk.kill(controller)

    await cluster.create(node("0-better", 0, cpu=30, memory_gib=50))
    await cluster.start_controller()
    restored = await desk.slot("first", "ReservationActive")
    assert (restored.status.host, restored.metadata.generation, restored.status.decisions) == ("a", 2, ())
    assert (await desk.slot("second", "ReservationActive")).status.host == "0-better"


async def test_the_command_line_books_resizes_and_cancels(cluster, desk):
    async def commit(*arguments, code=0):
        result = await cluster.moorage("commit", *arguments, "--tz=Europe/Berlin")
        assert result[0] == code and "Traceback" not in result[2], result
        return result[1] + result[2] if "json" not in arguments else json.loads(result[1])

    await cluster.create(node("a", 8, model="NVIDIA H100"), node("b", 8, model="NVIDIA H100"))
    await cluster.start_controller()
    booking = ("--team=default", "--gpus=16", "--model=H100", "--start=2099-01-08 09:00", "--for=4d")

    assert "would be Accepted" in await commit("create", "x", *booking, "--dry-run")
    assert "spec.gpus.model" in await commit("create", "x", *booking, "--model=B200", code=2)
    assert await cluster.client.list(COMMITMENTS) == []
    assert "from 2099-01-08 09:00 CET to 2099-01-12 09:00 CET" in await commit("create", "x", *booking)
    assert "fits: 2099-01-12 09:00 CET to 2099-01-16 09:00 CET" in await commit(
        "create", "y", *booking, code=1
    )
    assert (await commit("resize", "x", "--gpus=17", "-o", "json", code=1))["largestCount"] == 16
    await desk.says("x", "Accepted")
    assert len((await commit("split", "x", "part", "--gpus=4", "-o", "json"))["slots"]) == 1
    await commit("resize", "x", "--gpus=6")

    listed, shown, free, why = await asyncio.gather(
        commit("list"),
        commit("show", "x", "-o", "json"),
        commit("availability", "--start=2099-01-07", "--for=1w", "-o", "json"),
        commit("explain", "x"),
    )
    assert re.search(r"^x +default +6 H100 +2099-01-08 09:00 CET .*Accepted", listed, re.M) and "#|" in listed
    assert [slot["gpus"] for slot in shown["slots"]] == [6]
    assert [step["available"] for step in free] == [16, 6, 16]
    assert "pipeline gpu-slots chose a" in why

    assert "--yes" in await commit("cancel", "x", code=2)
    await commit("cancel", "x", "--yes")
    await desk.gone(custom("Reservation", "x-0"))
    assert [found.key for found in await cluster.client.list(COMMITMENTS)] == ["part"]

    # Asking for what a manifest was refused gets today's answer.
    await cluster.patch(commitment("part", 4), {"spec": {"gpus": {"count": 17}}})
    await desk.says("part", "Rejected")
    await cluster.create(node("c", 1, model="NVIDIA H100"))
    assert "part: Accepted. 17 H100" in await commit("resize", "part", "--gpus=17")
    assert "17 H100 for other" in await commit("move", "part", "--team=other")
    assert {slot.spec.team for slot in (await desk.slots("part")).values()} == {"other"}


async def test_windows_share_a_node_and_a_pod_is_charged_to_the_slot_whose_card_it_gets(cluster, desk):
    def window(name, start, end):
        return commitment(
            name, 8, start=midnight + start * HOUR, end=midnight + end * HOUR, nodeSelector={"for": "later"}
        )

    midnight = time.time() + 24 * HOUR
    await cluster.create(node("a", 8, labels={"for": "later"}), window("early", 3, 4), window("late", 7, 9))
    await cluster.create(node("b", 2, labels={"for": "now"}))
    await cluster.start_controller()
    await desk.says("early", "Accepted")
    await desk.says("late", "Accepted")
    await cluster.create(window("third", 3.5, 5))
    refused = await desk.says("third", "Rejected")
    assert refused.status.alternatives.earliest_start.timestamp() == int(midnight + 4 * HOUR)
    assert "is not tried again" in (await cluster.moorage("commit", "resize", "third", "--gpus=8"))[2]

    for name in ("first", "second"):
        await cluster.create(commitment(name, 1, "default", nodeSelector={"for": "now"}))
        await desk.says(name, "Accepted")
    await cluster.patch(
        node("b"), {"metadata": {"annotations": failing(node("b", 2), 0)["metadata"]["annotations"]}}
    )
    await desk.says("first", "Reserving")
    await cluster.create(pod("p", cards=1))
    notes = (await cluster.bound("p")).metadata.annotations
    assert (
        notes[SLOT] == "second-0"
        and (await desk.slots())["second-0"].spec.cards[0].id in notes[hami.ALLOCATED]
    )
