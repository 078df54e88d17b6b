"""An example of every kind that a controller watches, and the values at the edges of each sort of field."""

import re
from pathlib import Path

import yaml

from moorage import install
from moorage.api import hami
from moorage.api.k8s.devices import TAINT_RULE_KINDS
from moorage.api.k8s.pods import PREEMPTIBLE
from moorage.api.operators.gangs import GROUP_KINDS, GROUP_LABEL, KUBERNETES_GROUPS
from moorage.api.v1alpha1.routing import BURST
from moorage.api.v1alpha1.topologies import OTHERS_TOPOLOGIES
from tests.support import dra
from tests.support.builders import node, pod, quota, stock_node
from tests.support.burst import pool
from tests.support.functions import function
from tests.support.gangs import disruption_budget, pod_group, team
from tests.support.promises import commitment, custom, hypervisor
from tests.support.rollouts import package, policy, rollout

NAMESPACE = "odd"
UNSERVED = (*KUBERNETES_GROUPS, *TAINT_RULE_KINDS)
"""The tests' API server has none of these kinds, and serves no definition in a group of its own."""
_GROUP_KINDS = [kind for kind in GROUP_KINDS if kind not in UNSERVED]
_THEN = "2026-01-01T00:00:00Z"
_LATER = "2036-01-01T00:00:00Z"
EDGES = {
    "flag": [True, False],
    "number": [0, -1, 1, 2**31 - 1, 2**53, 2**63 - 1, -(2**63), 0.5, 1e-300, 1e300],
    "time": [
        "0000-01-01T00:00:00Z",
        "0001-01-01T00:00:00+23:59",
        "9999-12-31T23:59:59-23:59",
        "1970-01-01T00:00:00Z",
    ],
    "amount": ["0", "-1", "1n", "0.5", "1e102", "1e-102", "9223372036854775807", "8Ei", "999999999w", "1ms"],
    "text": [
        "",
        " ",
        "x" * 63,
        "a/b",
        "{",
        "null",
        "[]",
        "[{}]",
        ",,,:;",
        "%s{0}",
        "\u00e9\n\x00",
        "9" * 40,
        "[" * 3000,
    ],
}


def sort_of(value):
    if isinstance(value, bool):
        return "flag"
    if not isinstance(value, str):
        return "number"
    if re.match(r"\d{4}-\d\d-", value):
        return "time"
    return "amount" if re.fullmatch(r"[\d.]+[A-Za-z]{0,2}", value) else "text"


def definitions():
    """Of other projects' kinds, with no schema, as some of them ship."""
    hypervisors = yaml.safe_load(
        (Path(__file__).parents[2] / "examples/commitments/hypervisor-crd.yaml").read_text()
    )
    found = {}
    for kind in (*_GROUP_KINDS, *OTHERS_TOPOLOGIES):
        name = f"{kind.plural}.{kind.group}"
        meta = {"name": name, "annotations": {"api-approved.kubernetes.io": "unapproved"}}
        spec = {
            "group": kind.group,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"kind": kind.name, "plural": kind.plural},
            "versions": [],
        }
        versions = found.setdefault(name, hypervisors | {"metadata": meta, "spec": spec})["spec"]["versions"]
        version = {"name": _version(kind), "storage": not versions, "subresources": {"status": {}}}
        versions.append(hypervisors["spec"]["versions"][0] | version)
    return [hypervisors, *found.values()]


def _version(kind):
    return kind.api_version.split("/")[1]


def _other_projects_kinds():
    for kind in _GROUP_KINDS:
        limits = {"scheduleTimeoutSeconds": 1, "minResources": {"cpu": "1"}}
        yield pod_group("odd", 2, NAMESPACE, api_version=kind.api_version, **limits)
    for kind in OTHERS_TOPOLOGIES:
        # The versions of one kind share their objects' names.
        levels = custom("Topology", f"odd-{_version(kind)}", levels=[{"nodeLabel": "odd"}])
        yield levels | {"apiVersion": kind.api_version}


def _filled(schema):
    """A value with every field of a schema."""
    if "enum" in schema:
        return schema["enum"][0]
    match schema.get("type"):
        case "object" if "properties" in schema:
            return {
                name: _filled(field) for name, field in schema["properties"].items() if "pattern" not in field
            }
        case "object":
            values = schema.get("additionalProperties")
            return {"odd": _filled(values)} if isinstance(values, dict) else {}
        case "array":
            return [_filled(schema["items"])]
        case "string":
            return _THEN if schema.get("format") == "date-time" else "1"
        case "boolean":
            return True
    return 1


def _built_in(api_version, kind, *, namespaced=False, **fields):
    meta = {"name": "odd"} | ({"namespace": NAMESPACE} if namespaced else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": meta, **fields}


def _pods():
    near = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "odd"}}}
    spread = near | {"maxSkew": 1, "minDomains": 1, "whenUnsatisfiable": "DoNotSchedule"}
    wishes = {hami.USE_MODELS: "A10", hami.CARD_POLICY: "spread", hami.CARD_WEIGHTS: "slot=1,core=1,memory=1"}
    status = {"phase": "Running", "startTime": _THEN}
    status["conditions"] = [{"type": "PodScheduled", "status": "True", "lastTransitionTime": _THEN}]
    shared = {
        "namespace": NAMESPACE,
        "mib": 10,
        "cores": 1,
        "cpu": "1m",
        "memory": "1Mi",
        "activeDeadlineSeconds": 999,
    }
    shared |= {"terminationGracePeriodSeconds": 1, "extra": {"example.com/thing": "1"}}
    yield pod("bound", on="odd", holding="GPU-odd-0,NVIDIA,10,1:;", **shared) | {"status": status}
    yield pod(
        "waiting", annotations=wishes, labels={"app": "odd", PREEMPTIBLE: "true", BURST: "odd"}, **shared
    )
    yield pod("member", labels={GROUP_LABEL: "odd"}, **shared) | {"status": {"nominatedNodeName": "odd"}}
    volumes = [{"name": "data", "persistentVolumeClaim": {"claimName": "odd"}}]
    affinity = {
        "podAntiAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "podAffinityTerm": near}]
        }
    }
    yield pod("fussy", volumes=volumes, topologySpreadConstraints=[spread], affinity=affinity, **shared)


def _storage():
    api = "storage.k8s.io/v1"
    size = {"storage": "1Gi"}
    modes = {"accessModes": ["ReadWriteOnce"], "storageClassName": "odd"}
    yield _built_in(api, "StorageClass", provisioner="odd", volumeBindingMode="WaitForFirstConsumer")
    yield _built_in(api, "CSIDriver", spec={"storageCapacity": True})
    yield _built_in(
        api, "CSINode", spec={"drivers": [{"name": "odd", "nodeID": "odd", "allocatable": {"count": 1}}]}
    )
    yield _built_in(
        api, "CSIStorageCapacity", namespaced=True, storageClassName="odd", capacity="1Gi", nodeTopology={}
    )
    yield _built_in(
        "v1",
        "PersistentVolume",
        spec=modes | {"capacity": size, "csi": {"driver": "odd", "volumeHandle": "odd"}},
    )
    yield _built_in(
        "v1", "PersistentVolumeClaim", namespaced=True, spec=modes | {"resources": {"requests": size}}
    )


def _devices():
    driver = "gpu.nvidia.com"
    selector = f"device.attributes['{driver}'].type == 'gpu'"
    facts = {"type": "gpu", "uuid": "GPU-odd-2", "productName": "A10", "index": 1, "odd": True}
    facts |= {"driverVersion": {"version": "1.2.3"}, "resource.kubernetes.io/numaNode": 0}
    policy = {"default": "1Gi", "validRange": {"min": "1Mi", "max": "16Gi", "step": "1Mi"}}
    shared = {"memory": {"value": "16Gi", "requestPolicy": policy}}
    taints = [{"key": "odd", "effect": "NoSchedule", "timeAdded": _THEN}]
    part = {"type": "mig", "parentUUID": "GPU-odd-4"}
    devices = [
        dra.device("whole", facts, {"memory": "16Gi"}, taints=taints),
        dra.device("shared", facts | {"uuid": "GPU-odd-3"}, shared, allowMultipleAllocations=True),
        dra.device("part", part, {"memory": "4Gi"}, consumes={"card": {"memory": "4Gi"}}),
    ]
    config = [dra.opaque(driver, odd="odd")]
    yield dra.device_class("odd", selector, extendedResourceName="example.com/odd", config=config)
    yield dra.resource_slice("odd", driver, devices, counters={"card": {"memory": "16Gi"}}, nodeName="odd")
    request = dra.request("main", "odd", selector, count=1, capacity={"memory": "1Gi"})
    result = {"request": "main", "driver": driver, "pool": "odd", "device": "shared"}
    result |= {"shareID": "00000000-0000-4000-8000-000000000000", "consumedCapacity": {"memory": "1Gi"}}
    allocation = {"devices": {"results": [result]}, "nodeSelector": dra.only_node("odd")}
    status = {"allocation": allocation, "reservedFor": [{"resource": "pods", "name": "bound", "uid": "odd"}]}
    yield dra.claim("held", request, namespace=NAMESPACE) | {"status": status}
    tolerant = dra.alternative("all", "odd", allocationMode="All", tolerations=[{"operator": "Exists"}])
    either = dra.first_available("other", tolerant, dra.alternative("one", "odd", count=1))
    constraints = [{"matchAttribute": f"{driver}/type"}]
    yield dra.claim("free", request, either, namespace=NAMESPACE, constraints=constraints, config=config)
    made = {"resourceClaimStatuses": [{"name": "made", "resourceClaimName": "free"}]}
    limits = {"extra": {"example.com/odd": "1"}}
    claimant = dra.pod_with_claims("claimant", "held", templates=["made"], namespace=NAMESPACE, **limits)
    yield claimant | {"status": made}


def _own_kinds():
    slot = {"team": "odd", "targetHost": "odd", "gpus": {"count": 1}, "startTime": _THEN, "endTime": _LATER}
    slot |= {
        "resources": {"cpu": "1", "pods": 1},
        "cards": [{"id": "GPU-odd-1", "memoryMiB": 100, "cores": 1}],
    }
    window = {"days": ["Sat"], "start": "23:00", "duration": "4h", "timeZone": "Europe/Berlin"}
    box = {"image": "odd", "nodePoolRef": "odd", "ttl": "1h"}
    yield team(
        "odd",
        NAMESPACE,
        weight=1,
        limit={"gpus": 99, "models": {"A10": 99}},
        budget={"gpuHours": 999, "period": "month"},
    )
    yield custom("UsageRecord", "2026-01-01", through=_THEN, teams={"odd": {}})
    yield commitment(
        "odd", 1, gpus={"model": "A10", "memoryMiB": 10, "cpu": "1"}, start=1_700_000_000, end=2_100_000_000
    )
    yield custom("Reservation", "odd", **slot)
    yield _in_namespace(custom("Booking", "odd", gpus={"count": 1}, start=_THEN, end=_LATER))
    yield _in_namespace(custom("Query", "odd", topic="queue", arguments="{}"))
    yield custom(
        "CommitmentChange", "odd", requestID="odd", entries=[{"name": "changed", "slots": {"changed": slot}}]
    )
    yield custom(
        "Pipeline", "odd", schedulingDomain="slots", weighers=[{"name": "soft-taints", "multiplier": 1}]
    )
    yield custom("Topology", "default", levels=[{"nodeLabel": "odd"}])
    yield custom("FlavorGroup", "odd", flavors=[{"name": "odd", "vcpus": 1, "memoryMB": 1}])
    yield custom("ProjectQuota", "odd", projectID="odd", quota={"odd": {"odd": 1}})
    yield pool("odd", budget=1, burstAfter="1s", failover={"blocklistTTL": "1m"})
    yield custom(
        "NodeClaim", "odd", podRef={"namespace": NAMESPACE, "name": "odd", "uid": "odd"}, poolRef="odd"
    )
    yield _in_namespace(custom("Sandbox", "odd", **box))
    yield _in_namespace(custom("SandboxSet", "odd", replicas=0, template={"spec": box}))
    signal = {"id": "odd", "cause": "Xid95", "action": "reset", "card": "GPU-odd-7", "devices": ["GPU-odd-7"]}
    yield custom("Fault", "odd", source="agent", node="odd", signal=signal)
    yield policy("odd", {"count": 1})
    yield rollout("odd", {"odd": package()}, maintenanceWindows=[window], interruptionBudget={"count": 1})
    yield function("odd", NAMESPACE, scale={"min": 0, "max": 1, "idleTimeout": "1m"})
    yield _in_namespace(custom("Task", "odd", work={"image": "odd", "maxRuntime": "1h"}))
    yield _in_namespace(
        custom("RegistryLogin", "odd", hostname="odd", artifactTypes=["MODEL"], secretName="odd")
    )
    yield custom(
        "TokenRecord", "odd", day="2026-01-01", counts=[{"team": "odd", "key": "odd", "model": "odd"}]
    )


def _in_namespace(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"namespace": NAMESPACE}}


def examples():
    schemas = {
        d["spec"]["names"]["kind"]: d["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
        for d in install.definitions()
    }
    maintained = {"namespace": "moorage-system", "name": "odd", "labels": {"moorage.dev/rollout": "odd"}}
    job = {"template": {"spec": {"restartPolicy": "Never", "containers": [{"name": "odd", "image": "odd"}]}}}
    marks = {"moorage.dev/nodeState_odd": "{}", "moorage.dev/turn_odd": "{}", "moorage.dev/defrag": "{}"}
    ready = {
        "conditions": [{"type": "Ready", "status": "True", "reason": "Odd", "lastTransitionTime": _THEN}]
    }
    odd_node = node(
        "odd",
        8,
        labels={"pool": "odd"},
        annotations=marks | {hami.LINK_SCORES: "[]", hami.LOCK: _THEN},
        allocatable={"example.com/thing": "999"},
    )
    return [
        _built_in("v1", "Namespace") | {"metadata": {"name": "odder", "labels": {"odd": "odd"}}},
        odd_node | {"status": odd_node["status"] | ready},
        stock_node("stock", labels={"nvidia.com/gpu.memory": "16000"}),
        quota("odd", NAMESPACE, mib=10**6, cores=10**6),
        disruption_budget("odd", {"app": "odd"}, NAMESPACE)
        | {"status": {"disruptionsAllowed": 1, "observedGeneration": 1} | ready},
        *_other_projects_kinds(),
        hypervisor("odd", vms=["odd"]),
        *_storage(),
        *_devices(),
        *(own | {"status": _filled(schemas[own["kind"]]["properties"]["status"])} for own in _own_kinds()),
        *_pods(),
        _built_in("batch/v1", "Job", spec=job) | {"metadata": maintained, "status": {"failed": 1}},
        _built_in("v1", "ConfigMap", data={"odd": "odd"}) | {"metadata": maintained},
    ]
