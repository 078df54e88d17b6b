import asyncio
import dataclasses
import importlib

import pytest

from moorage.api.operators.gangs import GROUP_LABEL
from moorage.api.v1alpha1.routing import BURST
from moorage.containment import Source
from moorage.placement.framework.steps import Filter
from tests.simulation.staging import pod, run_staged, staged
from tests.soak.stored import node_of
from tests.support.builders import node, quota
from tests.support.burst import pool
from tests.support.gangs import members, pod_group, team
from tests.support.promises import custom

YEAR_ZERO = {
    "status": {
        "conditions": [{"type": "Odd", "status": "True", "lastTransitionTime": "0000-01-01T00:00:00Z"}]
    }
}


def counted(controller, source):
    return controller.runtime.metrics.get_sample_value("moorage_contained_failures_total", {"source": source})


@staged
async def test_a_running_pod_that_cannot_be_read_closes_its_node_until_it_goes(stage):
    odd = pod("odd", cards=1, on="a")
    await stage.create(node("a"), odd, pod("next", cards=1))
    await stage.patch(odd, YEAR_ZERO, "status")
    await stage.start()

    assert "NodeClosed" in (await stage.waiting("next"))["message"]
    assert "cannot be read" in (await stage.world.cluster.events("odd"))["Unreadable"]
    await stage.delete(odd)
    assert await stage.bound("next") == "a"


@staged
async def test_a_pod_that_becomes_unreadable_keeps_its_card_and_closes_nothing(stage):
    odd = pod("odd", cards=1)
    await stage.create(node("a", 2), odd)
    await stage.start()
    await stage.bound("odd")
    await stage.patch(odd, YEAR_ZERO, "status")

    await stage.create(pod("second", cards=1))
    await stage.bound("second")
    await stage.create(pod("third", cards=1))

    assert (await stage.waiting("third"))["reason"] == "Unschedulable"


@staged
async def test_the_pods_of_a_team_that_cannot_be_read_wait_and_no_others(stage):
    odd = team("vision", "default", limit={"gpus": 1})
    await stage.create(node("a", 4), odd, pod("own", cards=1), pod("other", namespace="other", cards=1))
    await stage.patch(odd, YEAR_ZERO, "status")
    await stage.start()

    assert (await stage.waiting("own"))["reason"] == "TeamUnreadable"
    await stage.bound("other", "other")
    await stage.patch(odd, {"status": {"conditions": None}}, "status")
    await stage.bound("own")


@staged
async def test_a_slot_that_cannot_be_read_closes_its_node(stage):
    odd = custom("Reservation", "odd", team="x", targetHost="a", gpus={"count": 1})
    await stage.create(node("a"), odd, pod("p", cards=1))
    await stage.patch(odd, YEAR_ZERO, "status")
    await stage.start()

    assert "NodeClosed" in (await stage.waiting("p"))["message"]


@staged
async def test_a_group_that_cannot_be_read_holds_its_own_members_with_the_reason(stage):
    await stage.create(node("a", 2), pod_group("job", "two"), *members("job", 1))
    await stage.start()

    assert "PodGroup default/job: it cannot be read" in (await stage.waiting("job-0"))["message"]


@pytest.mark.parametrize(
    ("function", "source", "bound_to"),
    [
        ("moorage.runtime.ledger_feed.pod_claim", Source.HANDLER, "a"),
        ("moorage.scheduling.controllers.scheduler.as_waiting", Source.HANDLER, None),
        ("moorage.scheduling.controllers.binder.binding", Source.WRITE, None),
        ("moorage.scheduling.controllers.pod_status.with_condition", Source.WRITE, None),
    ],
)
def test_a_bug_that_one_pod_triggers_is_counted_and_reported_on_it(monkeypatch, function, source, bound_to):
    module, _, name = function.rpartition(".")
    usual = getattr(importlib.import_module(module), name)

    def buggy(subject, *arguments, **options):
        if name == "with_condition" or subject.metadata.name == "cursed":
            raise ZeroDivisionError("staged")
        return usual(subject, *arguments, **options)

    async def scenario(stage):
        cursed = pod("cursed", cards=9 if name == "with_condition" else 1, on=bound_to)
        await stage.create(node("a", 2), node("b"), cursed)
        controller = await stage.start()
        await stage.create(
            pod("other", cards=1, nodeSelector={"kubernetes.io/hostname": "b"} if bound_to else {})
        )

        await stage.bound("other")
        await asyncio.sleep(1)
        assert "ZeroDivisionError" in (await stage.world.cluster.events("cursed"))["InternalError"]
        assert counted(controller, source) >= 1
        if bound_to:
            await stage.create(pod("beside", cards=1))
            assert "NodeClosed" in (await stage.waiting("beside"))["message"]
        stage.world.failures.clear()

    monkeypatch.setattr(function, buggy)
    run_staged(scenario)


@staged
async def test_a_decision_that_raises_fails_its_own_pod_and_is_tried_again(stage, monkeypatch):
    await stage.create(node("a", 2))
    controller = await stage.start()
    engine = controller.runtime.engine
    usual = engine.place
    monkeypatch.setattr(
        engine,
        "place",
        lambda view, request, *more, **named: (
            (request.pod_info.labels and 1 / 0) or usual(view, request, *more, **named)
        ),
    )

    await stage.create(pod("cursed", cards=1, labels={"cursed": "yes"}), pod("other", cards=1))

    assert (await stage.waiting("cursed"))["reason"] == "SchedulerError"
    assert (node_of(stage.pod("other")), counted(controller, Source.DECISION)) == ("a", 1)
    monkeypatch.undo()
    await stage.bound("cursed")
    stage.world.failures.clear()


@staged
async def test_a_plugin_or_listener_that_raises_stops_nothing_else(stage):
    await stage.create(node("a", 2))
    controller = await stage.start()
    engine = controller.runtime.engine
    broken = Filter(
        "broken", check=lambda cycle_state, _: 1 / 0 if cycle_state.request.pod_info.labels else None
    )
    engine.pipeline = dataclasses.replace(engine.pipeline, filters=(broken,))
    controller.runtime.ledger.listeners.append(lambda change: change.new and 1 / 0)

    await stage.create(pod("cursed", cards=1, labels={"cursed": "yes"}), pod("other", cards=1))

    assert "the step broken failed" in (await stage.waiting("cursed"))["message"]
    assert node_of(stage.pod("other")) == "a"
    assert counted(controller, Source.PLUGIN) and counted(controller, Source.LISTENER)
    stage.world.failures.clear()


@pytest.mark.slow
@staged
async def test_gangs_that_are_deleted_between_two_slices_are_skipped(stage):
    await stage.create(node("a"))
    await stage.start()
    asyncio.get_running_loop().reading_seconds = 1e-4
    pods = [pod(f"p{index}", cards=1, labels={GROUP_LABEL: f"g{index}"}) for index in range(600)]

    await asyncio.gather(*map(stage.create, pods))
    await stage.until(lambda: any("conditions" in stage.pod(p["metadata"]["name"])["status"] for p in pods))
    await asyncio.gather(*map(stage.delete, pods))

    await stage.create(pod("after", cards=1))
    await stage.bound("after")


@pytest.mark.parametrize("size", [{"mib": 8000}, {"cards": 1}, {"percent": 50}])
@pytest.mark.parametrize("idle_cards", [7, 0])
@staged
async def test_a_pod_over_its_quota_has_a_reason_of_its_own_and_rents_nothing(stage, size, idle_cards):
    await stage.create(node("a", 1 + idle_cards), quota(mib=17000), pool(), pod("first", cards=1))
    await stage.start()
    await stage.bound("first")

    await stage.create(pod("over", labels={BURST: "cloud"}, **size))

    assert (await stage.waiting("over"))["reason"] == "ResourceQuotaNotFit"
    assert not stage.world.cloud.rentals
    await stage.delete(stage.pod("first"))
    assert await stage.bound("over") == "a"
