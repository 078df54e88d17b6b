"""The checker that judges allocations must be able to fail: each case spoils one thing in a sound cluster."""

import copy
from types import SimpleNamespace

import pytest

from tests.support import dra
from tests.support.builders import container, stock_node
from tests.support.dra_checker import EXTENDED, find_faults
from tests.support.dra_inventory import results_of
from tests.support.dra_search import Search
from tests.support.dra_worlds import World

DRIVER = "gpu.example.com"
PREDICATES = {
    kind: lambda device, kind=kind: device["kind"] == kind for kind in ("card", "part", "shared", "nic")
}
HOT = {"key": "example.com/hot", "effect": "NoSchedule"}
STEPS = {"value": "8Gi", "requestPolicy": {"default": "2Gi", "validRange": {"min": "2Gi", "step": "2Gi"}}}


def devices():
    cards = [dra.device(f"card{i}", {"kind": "card", "numa": i // 2, "index": i}) for i in range(8)]
    parts = [dra.device(f"part{i}", {"kind": "part"}, consumes={"gpu": {"slots": 1 + i}}) for i in range(3)]
    shared = dra.device("shared", {"kind": "shared"}, {"memory": STEPS}, allowMultipleAllocations=True)
    return [*cards, *parts, shared]


def claims():
    tolerations = [{"key": "example.com/cold", "operator": "Exists"}]
    constraints = [{"matchAttribute": f"{DRIVER}/numa"}, {"distinctAttribute": f"{DRIVER}/index"}]
    either = dra.first_available(
        "r", dra.alternative("a", "gpu", "card"), dra.alternative("b", "gpu", "card")
    )
    return [
        dra.claim("pair", dra.request("r", "gpu", "card", count=2), constraints=constraints),
        dra.claim(
            "one", dra.request("r", "gpu", "card", tolerations=tolerations), config=[dra.opaque(DRIVER, b=1)]
        ),
        dra.claim("either", either),
        dra.claim("parts", dra.request("r", "gpu", "part", count=2)),
        dra.claim("share", dra.request("r", "gpu", "shared", capacity={"memory": "3Gi"})),
        dra.claim("other-share", dra.request("r", "gpu", "shared")),
        dra.claim("admin", dra.request("r", "gpu", "card", allocationMode="All", adminAccess=True)),
        dra.claim("nic", dra.request("r", "gpu", "nic")),
        dra.claim("extended", dra.request("container-0-request-1", "gpu")),
    ]


@pytest.fixture(scope="module")
def sound():
    """One pod on node `a`, with a claim of every sort."""
    node = stock_node("a", 0, labels={"rack": "1"})
    nic = dra.device("nic", {"kind": "nic"}, bindingConditions=["up"], bindingFailureConditions=["down"])
    local = dra.resource_slice("a", DRIVER, devices(), nodeName="a", counters={"gpu": {"slots": 3}})
    remote = dra.resource_slice("rack", DRIVER, [nic], nodeSelector=dra.node_selector("rack", "1"))
    gpus = dra.device_class("gpu", config=[dra.opaque(DRIVER, a=1)], extendedResourceName="example.com/gpu")
    objects = [node, stock_node("b", 0), local, remote, gpus]

    by_name = {each["metadata"]["name"]: each for each in claims()}
    for claim in by_name.values():
        allocation = Search(objects, PREDICATES).allocation(claim, node)
        claim["status"] = {"allocation": allocation | {"allocationTimestamp": "2025-01-01T00:00:00Z"}}
        claim["status"]["reservedFor"] = [{"resource": "pods", "name": "user", "uid": "1"}]
        claim["metadata"]["finalizers"] = [dra.FINALIZER]
        objects.append(claim)
    up = {"driver": DRIVER, "pool": "rack", "device": "nic", "conditions": [{"type": "up", "status": "True"}]}
    by_name["nic"]["status"]["devices"] = [up]
    by_name["extended"]["metadata"]["annotations"] = {EXTENDED: "true"}
    by_name["extended"]["metadata"]["ownerReferences"] = [{"uid": "1", "controller": True}]

    main = container(cpu=1, extra={"example.com/gpu": 1})
    pod = dra.pod_with_claims("user", *list(by_name)[:-1], on="a", containers=[main])
    pod["metadata"]["uid"] = "1"
    mapping = {
        "containerName": "main",
        "resourceName": "example.com/gpu",
        "requestName": "container-0-request-1",
    }
    pod["status"] = {
        "extendedResourceClaimStatus": {"resourceClaimName": "extended", "requestMappings": [mapping]}
    }
    return SimpleNamespace(
        objects=[*objects, pod],
        pod=pod,
        node=node,
        slice=local["spec"],
        claims=by_name,
        status={name: each["status"] for name, each in by_name.items()},
        allocation={name: each["status"]["allocation"] for name, each in by_name.items()},
        results={name: results_of(each) for name, each in by_name.items()},
    )


def test_a_sound_cluster_has_no_faults(sound):
    assert find_faults(sound.objects, PREDICATES) == []


def more_shares(c):
    for name in ("share", "other-share"):
        c.results[name][0]["consumedCapacity"] = {"memory": "6Gi"}


DAMAGE = [
    ("allocated-twice", lambda c: c.results["one"][0].update(device="card0")),
    ("counter-exceeded", lambda c: c.results["parts"][1].update(device="part2")),
    ("capacity-exceeded", more_shares),
    ("consumed-capacity", lambda c: c.results["share"][0].update(consumedCapacity={"memory": "3Gi"})),
    ("consumed-capacity", lambda c: c.results["other-share"][0].pop("consumedCapacity")),
    ("share-id", lambda c: c.results["share"][0].pop("shareID")),
    ("share-id", lambda c: c.results["share"][0].update(shareID=c.results["other-share"][0]["shareID"])),
    ("selector", lambda c: c.results["one"][0].update(device="part2")),
    ("selector", lambda c: c.slice["devices"][8].pop("attributes")),
    ("count", lambda c: c.results["pair"].pop()),
    ("count", lambda c: c.results["one"][0].update(request="unknown")),
    ("repeated-device", lambda c: c.results["share"].append(c.results["share"][0])),
    ("all", lambda c: c.results["admin"].pop()),
    ("constraint", lambda c: c.results["pair"][1].update(device="card7")),
    ("constraint", lambda c: c.slice["devices"][1]["attributes"].update(numa={"bool": False})),
    ("constraint", lambda c: c.slice["devices"][1]["attributes"].update(index={"int": 0})),
    ("alternatives", lambda c: c.results["either"].append(c.results["either"][0] | {"request": "r/b"})),
    ("alternatives", lambda c: c.results["either"][0].update(request="r")),
    ("taint", lambda c: c.slice["devices"][2].update(taints=[HOT])),
    ("taint", lambda c: c.objects.append(dra.taint_rule("hot", HOT, pool="rack"))),
    ("admin-access", lambda c: c.results["one"][0].update(adminAccess=True)),
    ("unusable-pool", lambda c: c.slice["pool"].update(resourceSliceCount=2)),
    ("unusable-pool", lambda c: c.slice["devices"].append(c.slice["devices"][7])),
    (
        "unknown-device",
        lambda c: c.objects.append(dra.resource_slice("new", DRIVER, [], pool="a", generation=2)),
    ),
    ("node-selector", lambda c: c.allocation["one"].pop("nodeSelector")),
    ("node-selector", lambda c: c.allocation["nic"].pop("nodeSelector")),
    ("config", lambda c: c.allocation["one"]["devices"]["config"].pop()),
    ("config", lambda c: c.allocation["one"]["devices"]["config"].reverse()),
    ("foreign-config", lambda c: c.claims["one"]["spec"]["devices"].pop("config")),
    ("copied-tolerations", lambda c: c.results["one"][0].pop("tolerations")),
    ("copied-conditions", lambda c: c.results["nic"][0].pop("bindingFailureConditions")),
    ("binding-conditions", lambda c: c.status["nic"].pop("devices")),
    ("binding-conditions", lambda c: c.allocation["nic"].pop("allocationTimestamp")),
    ("reserved-for", lambda c: c.status["one"]["reservedFor"][0].update(uid="2")),
    ("reserved-for", lambda c: c.status["one"]["reservedFor"].append({"name": "gone", "uid": "2"})),
    ("unreachable", lambda c: c.pod["spec"].update(nodeName="b")),
    ("unreachable", lambda c: c.allocation["nic"].update(nodeSelector=dra.only_node("b"))),
    ("finalizer", lambda c: c.claims["one"]["metadata"].pop("finalizers")),
    ("held-by-nobody", lambda c: c.pod["spec"].pop("nodeName")),
    ("held-by-nobody", lambda c: c.objects.remove(c.pod)),
    ("extended-resource", lambda c: c.pod.pop("status")),
    (
        "extended-resource",
        lambda c: c.pod["spec"]["containers"][0]["resources"]["limits"].update({"example.com/gpu": 2}),
    ),
    ("extended-resource", lambda c: c.claims["extended"]["metadata"].pop("ownerReferences")),
    ("extended-resource", lambda c: c.node["status"]["allocatable"].update({"example.com/gpu": "1"})),
    ("extended-resource", lambda c: c.status["extended"].clear()),
]


@pytest.mark.parametrize(("kind", "damage"), DAMAGE, ids=[kind for kind, _ in DAMAGE])
def test_each_kind_of_fault_is_found(sound, kind, damage):
    cluster = copy.deepcopy(sound)

    damage(cluster)

    assert kind in {fault.kind for fault in find_faults(cluster.objects, PREDICATES)}


@pytest.mark.parametrize("gates", [True, False])
def test_twins_get_the_same_verdict_and_about_half_of_the_worlds_have_room(gates):
    verdicts = [
        [bool(World(seed, tag, "any", gates=gates).placements) for seed in range(60)]
        for tag in ("one", "two")
    ]

    assert verdicts[0] == verdicts[1]
    assert 20 <= sum(verdicts[0]) <= 40
