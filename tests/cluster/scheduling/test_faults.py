"""After each fault every pod that fits is bound, none is bound that does not, and the audit is clean."""

import asyncio

import pytest
from aiohttp import web

from moorage.api import hami
from moorage.api.k8s.pods import PODS
from moorage.sandbox.setup import account_kubeconfig
from tests.support.builders import node, pod
from tests.support.cluster import Controller, eventually


class Gate:
    """Keeps the first Binding back until it is opened, and then passes it on."""

    def __init__(self, proxy):
        self.reached, self.opened, self.passed = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._proxy, proxy.intercept = proxy, self._intercept

    async def _intercept(self, request, body):
        if not is_bind(request) or self.reached.is_set():
            return None
        self.reached.set()
        await self.opened.wait()
        response = await self._proxy.forward(request, body)
        self.passed.set()
        return response


def is_bind(request):
    return request.path.endswith("/binding") and "dryRun" not in request.query


async def fill_exactly(cluster):
    """160 quarter cards, and ten pods more than fit."""
    await cluster.create_many(node(f"n{i}", cards=4) for i in range(10))
    await cluster.create_many(pod(f"p{i}", mib=4000) for i in range(170))


async def assert_exactly_full(cluster, controller):
    await cluster.bound_count(160)

    async def settled():
        return (
            await controller.metric("moorage_pods_waiting")
            == await controller.metric("moorage_pods_waiting", state="queued")
            == 10
        )

    await eventually(settled)
    assert len(await cluster.bound_count(160)) == 160
    await cluster.assert_audit_is_clean()


def at_bind(proxy, number, action):
    """Run `action` as that Binding goes by. Returns an event that is set once it has."""
    seen, done = [], asyncio.Event()

    async def intercept(request, body):
        if is_bind(request) and (seen.append(request) or len(seen) == number):
            action()
            done.set()

    proxy.intercept = intercept
    return done


async def test_kill_9_during_a_burst_of_binds(cluster, proxy):
    await fill_exactly(cluster)
    killed = at_bind(proxy, 70, lambda: first.stop(0))
    first = await cluster.start_controller("leader.leaseSeconds=4", server=proxy.url, wait=False)
    await killed.wait()
    assert len(await cluster.bound_count(1)) < 160

    await assert_exactly_full(cluster, await cluster.start_controller())


async def test_the_api_server_restarts_during_a_burst_of_binds(cluster, proxy):
    await fill_exactly(cluster)
    killed = at_bind(proxy, 70, lambda: cluster.plane.apiserver.stop(0))
    controller = await cluster.start_controller(server=proxy.url, wait=False)
    await killed.wait()

    cluster.plane.apiserver.start()
    await asyncio.to_thread(cluster.plane.wait_until_ready)

    await assert_exactly_full(cluster, controller)
    assert controller.running


@pytest.mark.parametrize("lands", [True, False])
async def test_a_bind_with_no_reply_keeps_its_card_until_the_outcome_is_known(cluster, proxy, lands):
    await cluster.create(node("a"))
    controller = await cluster.start_controller(server=proxy.url)
    lost = []

    async def lose_reply(request, body):
        if is_bind(request) and "/first/" in request.path:
            lost.append((request, body))
            return proxy.hang_up(request)
        return None

    proxy.intercept = lose_reply
    await cluster.create(pod("first", cards=1))
    await eventually(lambda: controller.metric("moorage_binds_total", result="unknown"))
    await cluster.create(pod("second", cards=1))
    await cluster.waiting("second")

    if lands:
        # The request was only slow: it arrives long after its sender saw the connection drop.
        assert (await proxy.forward(*lost[0])).status == 201
    else:
        proxy.intercept = None

    await cluster.bound("first")
    await cluster.waiting("second")
    await cluster.assert_audit_is_clean()


async def test_a_refused_bind_frees_its_card_says_why_and_is_tried_again(cluster, proxy):
    async def refuse(request, body):
        denied = is_bind(request) and "/denied/" in request.path
        return web.json_response({"message": "policy says no"}, status=403) if denied else None

    proxy.intercept = refuse
    await cluster.create(node("a"), pod("denied", cards=1))
    await cluster.start_controller(server=proxy.url)
    assert (await cluster.waiting("denied", saying="policy says no")).reason == "SchedulerError"

    await cluster.create(pod("other", cards=1))
    await cluster.bound("other")

    proxy.intercept = None
    await cluster.delete(pod("other"))
    await cluster.bound("denied")


@pytest.mark.parametrize("recreated", [False, True])
async def test_a_pod_deleted_mid_bind_frees_its_card_and_its_namesake_gets_its_own(cluster, proxy, recreated):
    gate = Gate(proxy)
    await cluster.create(node("a"), pod("p", cards=1))
    await cluster.start_controller(server=proxy.url)
    await gate.reached.wait()

    proxy.watches_flow.clear()
    await cluster.delete(pod("p"))
    await cluster.create(pod("p" if recreated else "q", mib=3000), pod("rest", mib=13000))
    gate.opened.set()
    await gate.passed.wait()
    proxy.watches_flow.set()

    bound = await cluster.bound("p" if recreated else "q")
    assert bound.metadata.annotations[hami.ALLOCATED] == "GPU-a-0,NVIDIA,3000,0:;"
    await cluster.bound("rest")
    await cluster.assert_audit_is_clean()


async def test_a_pod_deleted_while_the_watch_is_down_frees_its_cards_at_the_relist(cluster, proxy):
    await cluster.create(node("a", cards=8), pod("old", cards=8))
    await cluster.start_controller(server=proxy.url)
    await cluster.bound("old")

    async def expire(request, body):
        return (
            web.json_response({"code": 410}, status=410)
            if "watch" in request.query and request.path.endswith("/pods")
            else None
        )

    proxy.intercept = expire
    proxy.drop_watches()
    await cluster.delete(pod("old"))
    await cluster.create(pod("new", cards=8))

    await cluster.bound("new")


async def test_a_removed_node_takes_no_pods_and_its_pods_are_replaced_elsewhere(cluster):
    template = pod("web", cards=1, labels={"app": "web"})
    spec = {"replicas": 2, "selector": {"matchLabels": {"app": "web"}}}
    spec["template"] = {"metadata": {"labels": {"app": "web"}}, "spec": template["spec"]}
    cluster.start_controller_manager("replicaset-controller")
    cluster.start_simulated_kubelet()
    await cluster.create(
        node("a", cards=3),
        {"apiVersion": "apps/v1", "kind": "ReplicaSet", "metadata": {"name": "web"}, "spec": spec},
    )
    controller = await cluster.start_controller()
    orphans = await cluster.bound_count(2)

    await cluster.delete(node("a"))
    await controller.sees_cards(0)
    await cluster.create(pod("late", cards=1))
    await cluster.waiting("late", saying="NoNodes")
    # Kubernetes' pod collector does the same, a minute later.
    for orphan in orphans:
        await cluster.client.delete(PODS, orphan, grace_seconds=0)
    await cluster.create(node("b", cards=3))

    async def all_run_on_b():
        return [(p.spec.node_name, p.status.phase) for p in await cluster.client.list(PODS)] == [
            ("b", "Running")
        ] * 3

    await eventually(all_run_on_b)
    await cluster.assert_audit_is_clean()


async def test_a_forbidden_call_is_one_line_and_exit_1(cluster, moorage, tmp_path):
    account = {
        "apiVersion": "v1",
        "kind": "ServiceAccount",
        "metadata": {"name": "nobody", "namespace": "moorage-system"},
    }
    await cluster.apply(account)
    kubeconfig = await account_kubeconfig(cluster.client, cluster.plane, "nobody")

    code, _, err = await asyncio.to_thread(moorage, "status", "--kubeconfig", kubeconfig)
    assert (code, err.count("\n")) == (1, 1)
    assert "cannot list resource" in err
    assert "run `moorage queue`" in err

    controller = cluster.run(Controller(kubeconfig, tmp_path / "forbidden.log", []))
    await eventually(lambda: not controller.running)
    assert "is forbidden" in controller.log.read_text().splitlines()[-1]
