"""Finds what is wrong with a cluster's allocations. It shares no code with Moorage.

`find_faults` takes the Nodes, Pods and all the kinds of resource.k8s.io, once the schedulers are at rest.
"""

from collections import Counter, namedtuple

from kubernetes.utils import parse_quantity

from tests.support.dra import FINALIZER, only_node
from tests.support.dra_inventory import (
    Inventory,
    choices,
    claim_names,
    covers,
    device_id,
    extended_requests,
    of_kind,
    results_of,
    selects,
)

MOST_DEVICES = 32
EXTENDED = "resource.kubernetes.io/extended-resource-claim"

# `subject` names a claim, a pod or a device.
Fault = namedtuple("Fault", "kind subject detail")


def find_faults(objects, predicates, given=()):
    """`given` names the claims that the test allocated itself: they hold devices, and are not judged."""
    inventory = Inventory(objects, predicates)
    claims = {_key(each): each for each in of_kind(objects, "ResourceClaim")}
    pods = {each["metadata"]["uid"]: each for each in of_kind(objects, "Pod")}
    results = [result for claim in claims.values() for result in results_of(claim)]
    faults = [Fault(kind, "/".join(what), "") for kind, what in inventory.overbooked(results)]
    shares = Counter((device_id(result), result["shareID"]) for result in results if "shareID" in result)
    faults += [Fault("share-id", "/".join(device), share) for (device, share), n in shares.items() if n > 1]
    for (_, name), claim in claims.items():
        if name not in given:
            faults += [Fault(kind, name, detail) for kind, detail in _claim_faults(inventory, claim, pods)]
    for pod in pods.values():
        if pod["spec"].get("nodeName") and pod.get("status", {}).get("phase") not in ("Succeeded", "Failed"):
            found = _pod_faults(inventory, pod, claims)
            faults += [Fault(kind, pod["metadata"]["name"], detail) for kind, detail in found]
    return faults


def broken_constraints(inventory, claim, results):
    for constraint in claim["spec"]["devices"].get("constraints", []):
        name = constraint.get("matchAttribute") or constraint["distinctAttribute"]
        covered = [result for result in results if covers(constraint, result["request"])]
        values = [inventory.devices[device_id(result)].typed(name) for result in covered]
        different = min(1, len(values)) if "matchAttribute" in constraint else len(values)
        if None in values or len(set(values)) != different:
            yield "constraint", f"{constraint}: {values}"


def expected_config(inventory, claim, chosen, wanted):
    """`(source, opaque)` for one request, in the order in which a driver must see them."""
    of_class = inventory.classes[wanted["deviceClassName"]]["spec"].get("config", [])
    of_claim = [each for each in claim["spec"]["devices"].get("config", []) if covers(each, chosen)]
    entries = [("FromClass", each["opaque"]) for each in of_class]
    return entries + [("FromClaim", each["opaque"]) for each in of_claim]


def _key(manifest):
    return manifest["metadata"].get("namespace"), manifest["metadata"]["name"]


def _claim_faults(inventory, claim, pods):
    status = claim.get("status", {})
    if "allocation" not in status:
        if EXTENDED in claim["metadata"].get("annotations", {}):
            yield "extended-resource", "the claim of a failed attempt was left"
        return
    if FINALIZER not in claim["metadata"].get("finalizers", []):
        yield "finalizer", "it is allocated without one"
    holders = [pods.get(entry["uid"]) for entry in status.get("reservedFor", [])]
    users = [pod for pod in holders if pod and claim["metadata"]["name"] in claim_names(pod)]
    bound = [pod["spec"]["nodeName"] for pod in users if pod["spec"].get("nodeName")]
    if not bound:
        yield "held-by-nobody", "no bound pod uses it"
    elif len(bound) < len(holders):
        yield "reserved-for", "it is reserved for a pod that is not bound with it"

    results = results_of(claim)
    unknown = [device_id(result) for result in results if device_id(result) not in inventory.devices]
    if unknown:
        yield "unknown-device", f"{unknown} are not in their pools' newest generation"
        return
    node = inventory.nodes[bound[0]] if bound else None
    yield from _request_faults(inventory, claim, results, node)
    yield from broken_constraints(inventory, claim, results)
    devices = [inventory.devices[device_id(result)] for result in results]
    if node:
        yield from _node_selector_faults(inventory, status["allocation"].get("nodeSelector"), devices, node)
    if any(device.spec.get("bindingConditions") for device in devices):
        yield from _binding_faults(status, results, bound)


def _request_faults(inventory, claim, results, node):
    requests = claim["spec"]["devices"].get("requests", [])
    known = {name for request in requests for name in choices(request)}
    used = {result["request"] for result in results}
    if len(results) > MOST_DEVICES or used - known:
        yield "count", f"{len(results)} results, for {sorted(used)}"
    for request in requests:
        chosen = {name: wanted for name, wanted in choices(request).items() if name in used}
        if len(chosen) != 1:
            kind = "alternatives" if "firstAvailable" in request else "count"
            yield kind, f"{request['name']} is met by {sorted(chosen)}"
        for name, wanted in chosen.items():
            own = [result for result in results if result["request"] == name]
            yield from _count_faults(inventory, wanted, own, node)
            yield from _config_faults(inventory, claim, name, wanted)
            for result in own:
                yield from _result_faults(inventory, wanted, result)


def _count_faults(inventory, wanted, results, node):
    devices = sorted(map(device_id, results))
    if len(set(devices)) < len(devices):
        yield "repeated-device", f"one request has {devices}"
    if wanted.get("allocationMode") != "All":
        if len(devices) != wanted.get("count", 1):
            yield "count", f"{len(devices)} devices for {wanted}"
    elif node:
        try:
            matches = sorted(device.id for device in inventory.matches(wanted, node))
        except KeyError as error:
            yield "selector", f"a device on the node has no {error}"
            return
        if devices != matches:
            yield "all", f"it has {devices}, and {matches} match"


def _config_faults(inventory, claim, chosen, wanted):
    entries = claim["status"]["allocation"]["devices"].get("config", [])
    seen = [(entry["source"], entry["opaque"]) for entry in entries if covers(entry, chosen)]
    expected = expected_config(inventory, claim, chosen, wanted)
    remaining = iter(seen)
    if not all(entry in remaining for entry in expected):
        yield "config", f"{chosen} needs {expected} in that order, and has {seen}"
    if any(entry not in expected for entry in seen):
        yield "foreign-config", f"{chosen} needs only {expected}, and has {seen}"


def _result_faults(inventory, wanted, result):
    device = inventory.devices[device_id(result)]
    if device.id in inventory.unusable:
        yield "unusable-pool", f"the pool of {device.id} is incomplete or invalid"
    try:
        if not inventory.passes_selectors(device, wanted):
            yield "selector", f"{device.id} does not match"
    except KeyError as error:
        yield "selector", f"{device.id} has no {error}"
    if device.untolerated(wanted):
        yield "taint", f"{device.id} has {device.untolerated(wanted)}"
    if result.get("adminAccess", False) != wanted.get("adminAccess", False):
        yield "admin-access", f"{result} for {wanted}"
    if result.get("tolerations", []) != wanted.get("tolerations", []):
        yield "copied-tolerations", f"{result} for {wanted}"
    for field in ("bindingConditions", "bindingFailureConditions"):
        if result.get(field, []) != device.spec.get(field, []):
            yield "copied-conditions", f"{field} of {result}"

    taken = device.consumption(wanted)
    recorded = {name: parse_quantity(amount) for name, amount in result.get("consumedCapacity", {}).items()}
    # Admin access takes nothing, so it need not record a share.
    if taken is not None and result.get("adminAccess") and not recorded:
        return
    if taken is None or recorded != (taken if device.shared else {}):
        yield "consumed-capacity", f"{device.id} should give {taken}, and gives {recorded}"
    if device.shared != ("shareID" in result):
        yield "share-id", f"{result}"


def _node_selector_faults(inventory, selector, devices, node):
    if not all(device.is_on(node) for device in devices):
        yield "unreachable", f"not all of {[device.id for device in devices]} are on the pod's node"
    if any(device.local for device in devices):
        right = selector == only_node(node["metadata"]["name"])
    elif not any(device.reach.get("nodeSelector") for device in devices):
        right = selector is None
    else:
        right = all(
            selects(selector, other) == all(device.is_on(other) for device in devices)
            for other in inventory.nodes.values()
        )
    if not right:
        yield "node-selector", f"{selector}"


def _binding_faults(status, results, bound):
    if "allocationTimestamp" not in status["allocation"]:
        yield "binding-conditions", "there is no allocationTimestamp"
    met = {
        (device_id(each), condition["type"])
        for each in status.get("devices", [])
        for condition in each.get("conditions") or []
        if condition["status"] == "True"
    }
    needed = {(device_id(each), name) for each in results for name in each.get("bindingConditions", [])}
    if bound and needed - met:
        yield "binding-conditions", f"a pod was bound before {sorted(needed - met)}"


def _pod_faults(inventory, pod, claims):
    node = inventory.nodes[pod["spec"]["nodeName"]]
    meta = pod["metadata"]
    entry = {"resource": "pods", "name": meta["name"], "uid": meta["uid"]}
    for name in claim_names(pod):
        status = claims.get((meta.get("namespace"), name), {}).get("status", {})
        if "allocation" not in status or entry not in status.get("reservedFor", []):
            yield "reserved-for", f"it is bound, and claim {name} is not reserved for it"
        elif not selects(status["allocation"].get("nodeSelector"), node):
            yield "unreachable", f"claim {name} does not reach its node"
    yield from _extended_resource_faults(inventory, pod, node, claims)


def _extended_resource_faults(inventory, pod, node, claims):
    requests = {}
    mappings = set()
    for name, container, resource, count in extended_requests(pod):
        class_name = inventory.class_for(resource, node)
        if class_name:
            requests[name] = (class_name, count)
            mappings.add((container, resource, name))
    status = pod.get("status", {}).get("extendedResourceClaimStatus", {})
    found = {
        (m["containerName"], m["resourceName"], m["requestName"]) for m in status.get("requestMappings", [])
    }
    if found != mappings:
        yield "extended-resource", f"its mappings are {sorted(found)}, and should be {sorted(mappings)}"
    claim = claims.get((pod["metadata"].get("namespace"), status.get("resourceClaimName")))
    if claim is None:
        return
    asked = {
        each["name"]: (each["exactly"]["deviceClassName"], each["exactly"].get("count", 1))
        for each in claim["spec"]["devices"]["requests"]
    }
    if asked != requests:
        yield "extended-resource", f"its claim asks for {asked}, and should ask for {requests}"
    owners = [each["uid"] for each in claim["metadata"].get("ownerReferences", []) if each.get("controller")]
    if owners != [pod["metadata"]["uid"]] or claim["metadata"].get("annotations", {}).get(EXTENDED) != "true":
        yield "extended-resource", "its claim is not annotated, or not owned by it"
