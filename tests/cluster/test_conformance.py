"""The same tests on the real API server and on the simulation's, so that the second cannot drift."""

import asyncio
import json

import pytest

from moorage.api.k8s.pods import EPOCH, PODS
from moorage.kube.client import MERGE, STRATEGIC, Client
from moorage.kube.errors import StatusError
from moorage.kube.event_recorder import EventRecorder
from moorage.kube.evictor import Cause, Evictor
from tests.simulation.api_server import ApiServer
from tests.simulation.users import URGENT
from tests.simulation.world import fence_manifests
from tests.support import dra
from tests.support.builders import node, pod
from tests.support.cluster import Cluster, eventually
from tests.support.gangs import disruption_budget, team


@pytest.fixture(params=["real", "simulated"])
def api(request, cluster):
    return cluster if request.param == "real" else Cluster(None, Client(ApiServer()), None)


async def code_of(call):
    try:
        await call
    except StatusError as error:
        return error.code
    return 200


def with_meta(manifest, **meta):
    return manifest | {"metadata": manifest["metadata"] | meta}


def version(item):
    return int(item["metadata"]["resourceVersion"])


async def bind(api, name, **meta):
    body = {"metadata": {"name": name, **meta}, "target": {"name": "a"}}
    await api.client.call("POST", PODS.path("default", name, "binding"), body)


async def evict(api, name):
    stored = await api.client.get(PODS, name, "default")
    return await Evictor(api.client, EventRecorder(api.client)).evict(stored, Cause("Test", ""))


async def test_a_name_is_taken_once_and_a_stale_version_conflicts(api):
    first = await api.create(team("t", "x"))
    path = await api.path(first)
    second = await api.patch(first, {"spec": {"weight": 2}})

    assert await code_of(api.create(team("t", "x"))) == 409
    assert await code_of(api.client.call("PUT", path, first)) == 409
    assert await code_of(api.patch(first, {"metadata": first["metadata"]})) == 409
    assert await code_of(api.client.call("PUT", path, second)) == 200
    assert await code_of(api.patch(team("none", "x"), {})) == 404


@pytest.mark.parametrize("manifest", [team("t", "x"), pod("p")], ids=["custom", "built-in"])
@pytest.mark.parametrize("subresource", ["", "status"])
async def test_a_patch_for_another_uid_is_refused_except_on_a_custom_status(api, manifest, subresource):
    await api.create(manifest)
    patch = {"metadata": {"uid": "other", "labels": {"a": "b"}}}

    is_ignored = (manifest["kind"], subresource) == ("Team", "status")
    assert await code_of(api.patch(manifest, patch, subresource)) == (200 if is_ignored else 422)


async def test_the_spec_and_the_status_are_written_apart_and_a_no_op_is_no_write(api):
    made = await api.create(team("t", "x") | {"status": {"observedGeneration": 7}})
    both = {"spec": {"weight": 3}, "status": {"observedGeneration": 1}}
    by_status = await api.patch(made, both, "status")
    by_spec = await api.patch(made, both | {"status": {"observedGeneration": 9}})

    assert (made["spec"]["weight"], made.get("status", {}).get("observedGeneration")) in ((1, None), (1, 0))
    assert (by_status["spec"]["weight"], by_status["metadata"]["generation"]) == (1, 1)
    assert (by_spec["status"]["observedGeneration"], by_spec["metadata"]["generation"]) == (1, 2)
    assert version(made) < version(by_status) < version(by_spec) == version(await api.patch(made, both))


async def test_a_strategic_patch_merges_conditions_by_type_and_a_merge_patch_replaces_them(api):
    async def types_after(*conditions, **options):
        patched = await api.patch(pod("p"), {"status": {"conditions": conditions}}, "status", **options)
        return sorted(condition["type"] for condition in patched["status"]["conditions"])

    await api.create(pod("p"))
    a, b = ({"type": name, "status": "True"} for name in "AB")

    assert await types_after(a, content_type=STRATEGIC) == ["A"]
    assert await types_after(b, content_type=STRATEGIC) == ["A", "B"]
    assert await types_after({"type": "A", "$patch": "delete"}, content_type=STRATEGIC) == ["B"]
    assert await types_after(a) == ["A"]


async def test_a_finalizer_keeps_an_object_until_it_is_removed(api):
    made = await api.create(with_meta(team("t", "x"), finalizers=["example.com/keep"]))
    wrong = {"preconditions": {"uid": "other"}}

    assert await code_of(api.client.call("DELETE", await api.path(made), wrong)) == 409
    await api.delete(made)
    kept = (await api.get(made))["metadata"]
    assert ("deletionTimestamp" in kept, kept["generation"]) == (True, 2)
    await api.patch(made, {"metadata": {"finalizers": []}})
    assert await api.get(made) is None


async def test_only_a_bound_pod_that_has_not_ended_gets_a_grace_period_which_can_only_shrink(api):
    async def grace_after(name, seconds):
        await api.delete(pod(name), grace=seconds)
        stored = await api.get(pod(name))
        return stored and stored["metadata"]["deletionGracePeriodSeconds"]

    await api.create(pod("unbound"), pod("bound", on="a"), pod("ended", on="a"))
    await api.patch(pod("ended"), {"status": {"phase": "Failed"}}, "status")

    assert [await grace_after(name, None) for name in ("unbound", "ended")] == [None, None]
    assert [await grace_after("bound", seconds) for seconds in (None, 60, 10, 0)] == [30, 30, 10, None]


async def test_a_binding_lands_once_on_the_version_that_it_names_and_brings_its_annotations(api):
    await api.apply(URGENT)

    async def created():
        return await code_of(api.create(pod("p", priorityClassName="urgent"))) == 200

    await eventually(created)
    made = await api.get(pod("p"))
    nominated = await api.patch(made, {"status": {"nominatedNodeName": "a"}}, "status")
    await api.delete(URGENT)

    assert (made["spec"]["priority"], made["status"]["phase"]) == (1000, "Pending")
    assert await code_of(bind(api, "p", resourceVersion=str(version(made)))) == 409
    assert await code_of(bind(api, "p", uid="other")) == 409
    await bind(api, "p", resourceVersion=str(version(nominated)), annotations={"a": "b"})
    assert [await code_of(bind(api, name)) for name in ("p", "none")] == [409, 404]
    bound = await api.client.get(PODS, "p", "default")
    assert (bound.spec.node_name, bound.metadata.annotations) == ("a", {"a": "b"})
    assert [(c.type, c.status) for c in bound.status.conditions] == [("PodScheduled", "True")]


async def test_an_eviction_spends_its_budget_and_a_pod_under_two_budgets_stays(api):
    ready = {"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}}
    for name, labels in (("first", {"a": "1"}), ("second", {"a": "1"}), ("both", {"a": "1", "b": "1"})):
        await api.create(pod(name, on="a", labels=labels))
        await api.patch(pod(name), ready, "status")
    for label in "ab":
        budget = await api.create(disruption_budget(label, {label: "1"}))
        status = {"observedGeneration": 1, "disruptionsAllowed": 1, "currentHealthy": 3, "desiredHealthy": 2}
        await api.patch(budget, {"status": status}, "status")

    assert [await evict(api, name) for name in ("both", "first", "second", "first")] == [
        False,
        True,
        False,
        True,
    ]
    first = await api.client.get(PODS, "first", "default")
    assert first.terminating and "DisruptionTarget" in {
        condition.type for condition in first.status.conditions
    }


async def test_a_watch_resumes_from_a_version_and_follows_its_selector(api):
    since = version(await api.create(node("old", labels={"pool": "x"})))
    await api.create(node("a", labels={"pool": "x"}), node("b"))
    await api.patch(node("a"), {"metadata": {"labels": {"more": "1"}}})
    await api.patch(node("a"), {"metadata": {"labels": {"pool": None}}})
    await api.patch(node("b"), {"metadata": {"labels": {"pool": "x"}}})
    await api.delete(node("b"))
    params = {"watch": "1", "resourceVersion": str(since), "labelSelector": "pool=x"}

    async with asyncio.timeout(20), api.client.stream("/api/v1/nodes", params, 30) as lines:
        events = [json.loads(await anext(lines)) for _ in range(5)]

    told = [f"{event['type']} {event['object']['metadata']['name']}" for event in events]
    assert told == ["ADDED a", "MODIFIED a", "DELETED a", "ADDED b", "DELETED b"]
    versions = [version(event["object"]) for event in events]
    assert versions == sorted(set(versions))


async def test_a_list_follows_its_selectors(api):
    await api.create(pod("bound", on="a", labels={"x": "1"}), pod("waits"))

    async def names(**params):
        return [item["metadata"]["name"] for item in await api.list("v1", "Pod", **params)]

    assert await names() == ["bound", "waits"]
    assert await names(labelSelector="x") == await names(fieldSelector="spec.nodeName!=") == ["bound"]
    assert await names(fieldSelector="metadata.name=waits") == ["waits"]


async def test_a_claims_status_is_written_apart_and_its_finalizer_outlasts_its_deletion(api):
    results = [{"request": "main", "driver": "example.com", "pool": "a", "device": "one"}]
    consumers = [{"resource": "pods", "name": "p", "uid": "u"}]
    held = {"status": {"allocation": {"devices": {"results": results}}, "reservedFor": consumers}}
    made = await api.create(dra.claim("c", dra.request("main", "any")) | held)
    protected = await api.patch(made, {"metadata": {"finalizers": [dra.FINALIZER]}} | held)

    assert made["status"] == protected["status"] == {}
    stale = {"metadata": {"resourceVersion": str(version(made))}}
    assert await code_of(api.patch(made, stale | held, "status")) == 409
    assert (await api.patch(made, held, "status"))["status"] == held["status"]
    await api.delete(made)
    released = await api.patch(made, {"status": {"allocation": None, "reservedFor": None}}, "status")
    assert (released["status"], "deletionTimestamp" in released["metadata"]) == ({}, True)
    await api.patch(made, {"metadata": {"finalizers": None}})
    assert await api.get(made) is None


async def test_slices_and_classes_have_no_namespace_and_slices_are_listed_by_node(api):
    slices = [dra.resource_slice(name, "example.com", [dra.device("one")], nodeName=name) for name in "ab"]
    template = dra.claim_template("t", dra.request("main", "any"))
    await api.create(*slices, dra.device_class("any"), template)

    async def paths(kind, **params):
        found = await api.list(dra.API, kind, **params)
        return [(await api.path(item)).removeprefix(f"/apis/{dra.API}/") for item in found]

    assert await paths("ResourceSlice", fieldSelector="spec.nodeName=b") == ["resourceslices/b"]
    assert await paths("DeviceClass") == ["deviceclasses/any"]
    assert await paths("ResourceClaimTemplate") == ["namespaces/default/resourceclaimtemplates/t"]


async def test_the_fence_admits_only_the_epoch_that_was_published(api):
    policy, _ = manifests = fence_manifests()
    api.admission += manifests
    await api.create(*manifests)
    notes = "object.metadata.?annotations.orValue({})"
    condition = {"name": "not-from-the-leader", "expression": f"{notes}[?'{EPOCH}'].orValue('') != 'abc'"}
    await api.patch(policy, {"spec": {"matchConditions": [condition]}}, content_type=STRATEGIC)

    async def is_in_force():
        codes = [await code_of(bind(api, "none", annotations={EPOCH: epoch})) for epoch in ("abc", "old")]
        return codes == [404, 422]

    await eventually(is_in_force)
    assert await code_of(bind(api, "none")) == 404


async def test_the_fence_admits_a_claims_status_only_from_the_field_manager_that_was_published(api):
    policy, _ = manifests = fence_manifests()
    api.admission += manifests
    await api.create(*manifests)
    expression = "request.options.?fieldManager.orValue('') != 'moorage-leader-abc'"
    condition = {"name": "not-from-the-leader", "expression": expression}
    await api.patch(policy, {"spec": {"matchConditions": [condition]}}, content_type=STRATEGIC)
    path = await api.path(await api.create(dra.claim("c", dra.request("main", "any"))), "status")

    async def code_for(manager):
        params = {"fieldManager": manager}
        return await code_of(api.client.call("PATCH", path, {}, content_type=MERGE, params=params))

    async def is_in_force():
        return [await code_for(f"moorage-leader-{epoch}") for epoch in ("abc", "old")] == [200, 422]

    await eventually(is_in_force)
    assert await code_for("kube-scheduler") == 200
