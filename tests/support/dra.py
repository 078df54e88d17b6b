"""Dynamic resource allocation on Kubernetes 1.34: its feature gates, and manifests as plain dicts."""

import contextlib

from moorage.kube.client import connect
from moorage.kube.credentials import Target
from tests.support.builders import pod
from tests.support.cluster import APISERVER_FLAGS, Cluster

API = "resource.k8s.io/v1"
RULES_API = "resource.k8s.io/v1alpha3"
FINALIZER = "resource.kubernetes.io/delete-protection"
ADMIN_LABELS = {"resource.kubernetes.io/admin-access": "true"}

# Those that are off in 1.34.
GATES = (
    "DRAConsumableCapacity",
    "DRADeviceBindingConditions",
    "DRADeviceTaints",
    "DRAExtendedResource",
    "DRAPartitionableDevices",
)
# For `start_kube_scheduler` and `start_controller_manager`, on an API server that has them too.
GATE_FLAGS = ("--feature-gates=" + ",".join(f"{gate}=true" for gate in GATES),)
GATED_APISERVER_FLAGS = (*APISERVER_FLAGS, *GATE_FLAGS, f"--runtime-config={RULES_API}=true")


@contextlib.asynccontextmanager
async def open_gated_cluster(plane, logs):
    """Hands on an API server with the gates on, which is emptied afterwards."""
    async with connect(Target(plane.kubeconfig)) as client:
        cluster = Cluster(plane, client, logs)
        yield cluster
        await cluster.wipe()
        await client.call("DELETE", f"/apis/{RULES_API}/devicetaintrules")


def attribute(value):
    """A dict is taken as it is, such as `{"version": "1.2.3"}`."""
    if isinstance(value, dict):
        return value
    return {{bool: "bool", int: "int", str: "string"}[type(value)]: value}


def device(name, attributes=None, capacity=None, *, consumes=None, **fields):
    """A capacity is a quantity, or a dict with a policy. `consumes` is `{counter set: {counter: amount}}`."""
    made = {"name": name, **fields}
    if attributes:
        made["attributes"] = {key: attribute(value) for key, value in attributes.items()}
    if capacity:
        made["capacity"] = _amounts(capacity)
    if consumes:
        made["consumesCounters"] = [
            {"counterSet": counter_set, "counters": _amounts(amounts)}
            for counter_set, amounts in consumes.items()
        ]
    return made


def resource_slice(name, driver, devices, *, pool=None, generation=1, slices=1, counters=None, **reach):
    """`reach` is one of nodeName, nodeSelector, allNodes and perDeviceNodeSelection."""
    pool = {"name": pool or name, "generation": generation, "resourceSliceCount": slices}
    spec = {"driver": driver, "pool": pool, "devices": devices, **reach}
    if counters:
        spec["sharedCounters"] = [
            {"name": counter_set, "counters": _amounts(amounts)} for counter_set, amounts in counters.items()
        ]
    return {"apiVersion": API, "kind": "ResourceSlice", "metadata": {"name": name}, "spec": spec}


def node_selector(key, *values):
    terms = [{"matchExpressions": [{"key": key, "operator": "In", "values": list(values)}]}]
    return {"nodeSelectorTerms": terms}


def only_node(name):
    """The selector of an allocation that is local to a node."""
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]}]
    return {"nodeSelectorTerms": terms}


def device_class(name, *expressions, **spec):
    spec = _selectors(expressions) | spec
    return {"apiVersion": API, "kind": "DeviceClass", "metadata": {"name": name}, "spec": spec}


def opaque(driver, **parameters):
    """An entry of a class's or a claim's `config`."""
    return {"opaque": {"driver": driver, "parameters": parameters}}


def taint_rule(name, taint, **selector):
    spec = {"deviceSelector": selector, "taint": taint}
    return {"apiVersion": RULES_API, "kind": "DeviceTaintRule", "metadata": {"name": name}, "spec": spec}


def alternative(name, class_name, *expressions, capacity=None, **fields):
    """An entry of `first_available`."""
    made = {"name": name, "deviceClassName": class_name, **_selectors(expressions), **fields}
    if capacity:
        made["capacity"] = {"requests": {key: str(amount) for key, amount in capacity.items()}}
    return made


def request(name, class_name, *expressions, **fields):
    exactly = alternative(name, class_name, *expressions, **fields)
    return {"name": exactly.pop("name"), "exactly": exactly}


def first_available(name, *alternatives):
    return {"name": name, "firstAvailable": list(alternatives)}


def claim(name, *requests, namespace="default", **fields):
    """`fields` are `constraints` and `config`."""
    spec = {"devices": {"requests": list(requests), **fields}}
    meta = {"name": name, "namespace": namespace}
    return {"apiVersion": API, "kind": "ResourceClaim", "metadata": meta, "spec": spec}


def claim_template(name, *requests, **options):
    made = claim(name, *requests, **options)
    return made | {"kind": "ResourceClaimTemplate", "spec": {"spec": made["spec"]}}


def pod_with_claims(name, *claims, templates=(), **options):
    """Its first container uses all of them, each under the claim's or the template's name."""
    made = pod(name, **options)
    entries = [{"name": each, "resourceClaimName": each} for each in claims]
    entries += [{"name": each, "resourceClaimTemplateName": each} for each in templates]
    if entries:
        made["spec"]["resourceClaims"] = entries
        made["spec"]["containers"][0]["resources"]["claims"] = [{"name": each["name"]} for each in entries]
    return made


async def create_allocated(cluster, manifest):
    """Create a claim with the `status` that its manifest has, as a scheduler would have left it."""
    stored = await cluster.create(manifest | {"metadata": manifest["metadata"] | {"finalizers": [FINALIZER]}})
    return await cluster.patch(stored, {"status": manifest["status"]}, "status")


def _selectors(expressions):
    return {"selectors": [{"cel": {"expression": each}} for each in expressions]} if expressions else {}


def _amounts(amounts):
    return {key: each if isinstance(each, dict) else {"value": str(each)} for key, each in amounts.items()}
