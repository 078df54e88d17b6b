import contextlib
import json

import pytest

from moorage.api import hami
from moorage.api.k8s.pods import PODS
from moorage.kube.errors import ForbiddenError
from tests.support.builders import container, node, pod, stock_node
from tests.support.cluster import eventually


async def test_a_share_is_bound_with_one_write_that_carries_its_allocation(cluster, proxy):
    await cluster.create(node("a"), pod("p", mib=4000, cores=25, initContainers=[container("setup")]))
    controller = await cluster.start_controller(server=proxy.url)

    bound = await cluster.bound("p")

    assert bound.metadata.annotations[hami.ALLOCATED] == ";GPU-a-0,NVIDIA,4000,25:;"
    assert bound.metadata.annotations[hami.ASSIGNED_NODE] == bound.spec.node_name == "a"
    assert await eventually(lambda: cluster.events("p")) == {
        "Scheduled": "Successfully assigned default/p to a"
    }
    writes = [path for method, path, _ in proxy.calls if method != "GET" and "/pods/" in path]
    assert writes == ["/api/v1/namespaces/default/pods/p/binding"]
    assert await controller.metric("moorage_binds_total", result="bound") == 1
    assert await controller.metric("moorage_cards", state="used") == 0.25
    assert await controller.get("/healthz") == "ok\n"


async def test_a_new_leader_reads_the_fleets_pods_and_nodes_once_for_all_its_jobs(cluster, proxy):
    await cluster.create(node("a"), pod("p"))
    await cluster.start_controller(server=proxy.url)
    await cluster.bound("p")

    def lists(plural):
        return [q for _, path, q in proxy.calls if path.endswith(f"/{plural}") and "watch" not in q]

    # The functions job is the last to load its caches, and loads them all at once.
    await eventually(lambda: lists("instancerequests") and lists("configmaps")[1:])
    assert (len(lists("pods")), len(lists("nodes"))) == (1, 1)


async def test_a_waiting_pod_says_why_and_starts_on_the_event_that_helps_it(cluster):
    await cluster.start_controller()
    await cluster.create(node("a"), pod("first", cards=1))
    await cluster.bound("first")
    await cluster.create(pod("second", cards=1), pod("third", cards=1, nodeSelector={"disk": "ssd"}))

    condition = await cluster.waiting("second")
    assert (condition.reason, condition.message) == (
        "Unschedulable",
        "It asks for 1 whole GPU. The GPUs that would suit it are taken: wait for pods to end, "
        "or ask for less. 0/1 nodes fit: 1 CardInsufficientMemory",
    )
    assert await eventually(lambda: cluster.events("second")) == {"FailedScheduling": condition.message}

    await cluster.patch(pod("first"), {"status": {"phase": "Succeeded"}}, "status")
    await cluster.bound("second")

    await cluster.waiting("third")
    await cluster.create(node("b"))
    await cluster.patch(node("b"), {"metadata": {"labels": {"disk": "ssd"}}})
    assert (await cluster.bound("third")).spec.node_name == "b"


async def test_a_terminating_pod_keeps_its_card_until_it_is_gone(cluster):
    await cluster.create(node("a"), pod("old", cards=1))
    await cluster.start_controller()
    await cluster.bound("old")

    await cluster.delete(pod("old"), grace=600)
    await cluster.create(pod("new", cards=1))
    await cluster.waiting("new")

    await cluster.delete(pod("old"))
    await cluster.bound("new")


async def test_higher_priority_goes_first(cluster):
    urgent = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "urgent"}}
    await cluster.apply(urgent | {"value": 1000})
    await cluster.create(node("a"), pod("early", cards=1))

    async def admitted():
        # Admission learns of the class by a watch.
        with contextlib.suppress(ForbiddenError):
            return await cluster.create(pod("late", cards=1, priorityClassName="urgent"))

    await eventually(admitted)
    await cluster.start_controller()

    await cluster.bound("late")
    await cluster.waiting("early")


async def test_pods_of_other_schedulers_are_charged_and_left_alone(cluster):
    await cluster.create(
        stock_node("a", cards=2),
        pod("theirs", cards=1, on="a", schedulerName="default-scheduler"),
        pod("unbound", cards=1, schedulerName="default-scheduler"),
        pod("fits", cards=1),
    )
    await cluster.start_controller()
    assert hami.ALLOCATED not in (await cluster.bound("fits")).metadata.annotations

    await cluster.create(pod("late", cards=1))
    await cluster.waiting("late")
    unbound = await cluster.client.get(PODS, "unbound", "default")
    assert (unbound.spec.node_name, unbound.status.conditions) == ("", ())
    await cluster.assert_audit_is_clean()


async def test_a_gated_pod_waits_for_its_gate(cluster):
    await cluster.create(
        node("a"), pod("gated", schedulingGates=[{"name": "example.com/gate"}]), pod("later")
    )
    await cluster.start_controller()
    await cluster.bound("later")
    assert (await cluster.waiting("gated")).reason == "SchedulingGated"

    await cluster.patch(pod("gated"), {"spec": {"schedulingGates": None}})

    await cluster.bound("gated")


async def test_senseless_pods_wait_with_the_field_and_the_fix_and_stop_nothing(cluster):
    claims = [{"name": "gpu", "resourceClaimName": "gpu"}]
    await cluster.create(
        node("a"),
        pod("bytes", mib="16Gi"),
        pod("policy", mib=100, annotations={hami.NODE_POLICY: "tightest"}),
        pod("dra", resourceClaims=claims),
        pod("vast", cpu="9e18", memory="8Ei"),
        pod("fine", mib=100),
    )
    await cluster.start_controller()

    await cluster.bound("fine")
    assert (await cluster.waiting("bytes", saying="nvidia.com/gpumem is in MiB")).message.endswith(
        "Write 16384."
    )
    assert (await cluster.waiting("policy", saying=hami.NODE_POLICY)).reason == "InvalidRequest"
    assert (
        await cluster.waiting("dra", saying="no ResourceClaim default/gpu")
    ).reason == "ResourceClaimNotReady"
    await cluster.waiting("vast", saying="InsufficientCpu")

    await cluster.patch(pod("policy"), {"metadata": {"annotations": {hami.NODE_POLICY: "binpack"}}})
    await cluster.bound("policy")


async def test_twenty_pods_at_once_for_two_cards_get_one_card_each(cluster):
    await cluster.create(node("a", cards=2))
    await cluster.start_controller()

    await cluster.create_many(pod(f"p{i}", mib=10000) for i in range(20))

    placed = await cluster.bound_count(2)
    assert {p.metadata.annotations[hami.ALLOCATED][:7] for p in placed} == {"GPU-a-0", "GPU-a-1"}
    for name in {f"p{i}" for i in range(20)} - {p.metadata.name for p in placed}:
        await cluster.waiting(name, saying="CardInsufficientMemory")


async def test_status_explain_and_audit_work_with_the_controller_down(cluster):
    await cluster.create(
        node("a"), node("b", taints=[{"key": "spot", "effect": "NoSchedule"}]), pod("p", mib=9000)
    )
    controller = await cluster.start_controller()
    await cluster.bound("p")
    controller.stop()
    await cluster.create(pod("q", mib=9000))

    status = json.loads((await cluster.moorage("status", "-o", "json"))[1])
    assert [h["name"] for h in status["nodes"][0]["cards"][0]["holders"]] == ["default/p"]
    assert [waiting["name"] for waiting in status["waiting"]] == ["default/q"]
    why_not = (await cluster.moorage("explain", "q"))[1]
    assert "nvidia.com/gpumem: 7000" in why_not
    assert "add a toleration for spot:NoSchedule" in why_not
    assert "strands the least GPU" in (await cluster.moorage("explain", "default/p"))[1]
    assert await cluster.moorage("explain", "nobody") == (1, "", "error: there is no pod default/nobody\n")
    await cluster.assert_audit_is_clean()


async def test_room_that_kube_scheduler_has_cleared_for_a_pod_is_not_taken(cluster):
    head = {"apiVersion": "scheduling.k8s.io/v1", "kind": "PriorityClass", "metadata": {"name": "theirs"}}
    await cluster.apply(head | {"value": 1000})
    theirs = pod("theirs", cards=2, schedulerName="default-scheduler", priorityClassName="theirs")
    victims = [pod(name, cards=1, on="a") for name in ("quick", "slow")]
    await cluster.create(stock_node("a", 2), *victims, theirs)
    cluster.start_kube_scheduler()
    await cluster.start_controller()

    async def is_nominated():
        return (await cluster.get(theirs))["status"].get("nominatedNodeName")

    await eventually(is_nominated)
    await cluster.delete(victims[0])
    await cluster.create(pod("ours", cards=1))
    assert (await cluster.waiting("ours")).reason == "Unschedulable"

    await cluster.delete(theirs)
    await cluster.bound("ours")


@pytest.mark.parametrize(
    ("setting", "message"),
    [("schedule.enabled=false", 'no settings section "schedule"'), ("install.imagee=x", "`imagee`")],
)
async def test_status_refuses_a_mistyped_setting(cluster, setting, message):
    code, _, err = await cluster.moorage("status", "--set", setting)

    assert code == 2
    assert message in err
