"""What a cluster's slices, classes and taint rules offer, by Kubernetes' rules and with no code of Moorage's.

Objects are plain dicts. There is no CEL here: whoever wrote an expression gives a Python predicate for it,
which takes a `Device` and raises KeyError where the expression would fail.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

from kubernetes.utils import parse_quantity

IMPLICIT_PREFIX = "deviceclass.resource.kubernetes.io/"


@dataclass
class Device:
    driver: str
    pool: str
    spec: dict
    # Its own spec or its slice's, whichever says what nodes it is on.
    reach: dict
    taints: list

    @property
    def id(self):
        return self.driver, self.pool, self.spec["name"]

    @property
    def shared(self):
        return self.spec.get("allowMultipleAllocations", False)

    @property
    def local(self):
        return bool(self.reach.get("nodeName") or self.spec.get("bindsToNode"))

    def typed(self, name):
        """An attribute as `(type, value)`, or None."""
        attributes = self.spec.get("attributes", {})
        found = attributes.get(name) or attributes.get(name.removeprefix(f"{self.driver}/"))
        return next(iter(found.items())) if found else None

    def __getitem__(self, name):
        if self.typed(name) is None:
            raise KeyError(name)
        return self.typed(name)[1]

    def capacity(self, name):
        return parse_quantity(self.spec.get("capacity", {})[name]["value"])

    def is_on(self, node):
        if self.reach.get("nodeName"):
            return self.reach["nodeName"] == node["metadata"]["name"]
        return selects(self.reach.get("nodeSelector"), node)

    def untolerated(self, wanted, effects=("NoSchedule", "NoExecute")):
        return [
            taint
            for taint in self.taints
            if taint["effect"] in effects
            and not any(_tolerates(toleration, taint) for toleration in wanted.get("tolerations", []))
        ]

    def consumption(self, wanted):
        """What a request would take of each capacity, or None if even the idle device could not serve it."""
        requests = wanted.get("capacity", {}).get("requests", {})
        capacities = self.spec.get("capacity", {})
        if not requests.keys() <= capacities.keys():
            return None
        taken = {name: _rounded(requests.get(name), capacity) for name, capacity in capacities.items()}
        if any(amount is None or amount > self.capacity(name) for name, amount in taken.items()):
            return None
        return taken


class Inventory:
    def __init__(self, objects, predicates):
        self.predicates = predicates
        self.nodes = {each["metadata"]["name"]: each for each in of_kind(objects, "Node")}
        self.classes = {each["metadata"]["name"]: each for each in of_kind(objects, "DeviceClass")}
        self.devices = {}
        self.counters = {}
        # The devices of pools that are incomplete or invalid. They are in `devices` too.
        self.unusable = set()
        rules = [rule["spec"] for rule in of_kind(objects, "DeviceTaintRule")]
        pools = defaultdict(list)
        for each in of_kind(objects, "ResourceSlice"):
            pools[each["spec"]["driver"], each["spec"]["pool"]["name"]].append(each["spec"])
        for (driver, pool), slices in pools.items():
            newest = max(spec["pool"]["generation"] for spec in slices)
            self._add_pool(driver, pool, [s for s in slices if s["pool"]["generation"] == newest], rules)

    def _add_pool(self, driver, pool, slices, rules):
        devices = []
        for spec in slices:
            for counter_set in spec.get("sharedCounters", []):
                for name, counter in counter_set["counters"].items():
                    self.counters[driver, pool, counter_set["name"], name] = parse_quantity(counter["value"])
            for each in spec.get("devices", []):
                reach = each if spec.get("perDeviceNodeSelection") else spec
                identity = {"driver": driver, "pool": pool, "device": each["name"]}
                added = [rule["taint"] for rule in rules if _rule_applies(rule, identity)]
                devices.append(Device(driver, pool, each, reach, each.get("taints", []) + added))
        by_id = {each.id: each for each in devices}
        self.devices |= by_id
        complete = len(slices) == slices[0]["pool"]["resourceSliceCount"]
        counted = all(key in self.counters for each in devices for key in _counters_of(each))
        if not (complete and counted and len(by_id) == len(devices)):
            self.unusable |= by_id.keys()

    def passes_selectors(self, device, wanted):
        """The class's come first. Raises KeyError if one fails."""
        selectors = self.classes[wanted["deviceClassName"]]["spec"].get("selectors", [])
        selectors = selectors + wanted.get("selectors", [])
        return all(self.predicates[selector["cel"]["expression"]](device) for selector in selectors)

    def matches(self, wanted, node):
        """The devices on a node that a request describes, free or not."""
        return [
            each
            for each in self.devices.values()
            if each.is_on(node)
            and self.passes_selectors(each, wanted)
            and each.consumption(wanted) is not None
        ]

    def class_for(self, resource, node):
        """The name of the class that serves an extended resource on a node, or None."""
        if parse_quantity(node["status"]["allocatable"].get(resource, 0)):
            return None
        if resource.startswith(IMPLICIT_PREFIX):
            name = resource.removeprefix(IMPLICIT_PREFIX)
            return name if name in self.classes else None
        named = [
            name
            for name, each in self.classes.items()
            if each["spec"].get("extendedResourceName") == resource
        ]
        # The newest, and of those the first by name.
        return max(sorted(named), key=self._created, default=None)

    def _created(self, class_name):
        return self.classes[class_name]["metadata"].get("creationTimestamp", "")

    def overbooked(self, results):
        """`(kind, what)` for each device, capacity and counter that these results take too much of."""
        holders = defaultdict(list)
        for result in results:
            if not result.get("adminAccess"):
                holders[device_id(result)].append(result)
        counted = Counter()
        for identity, held in holders.items():
            device = self.devices.get(identity)
            if len(held) > 1 and not (device and device.shared):
                yield "allocated-twice", identity
            if device is None:
                continue
            counted.update(_counters_of(device))
            for name in device.spec.get("capacity", {}):
                used = sum(parse_quantity(each.get("consumedCapacity", {}).get(name, 0)) for each in held)
                if used > device.capacity(name):
                    yield "capacity-exceeded", (*identity, name)
        for key, used in counted.items():
            if used > self.counters.get(key, 0):
                yield "counter-exceeded", key


def of_kind(objects, kind):
    return [each for each in objects if each["kind"] == kind]


def device_id(result):
    return result["driver"], result["pool"], result["device"]


def results_of(claim):
    return claim.get("status", {}).get("allocation", {}).get("devices", {}).get("results", [])


def claim_names(pod):
    """The claims that a pod uses, however they were made. None stands for one that is not made yet."""
    status = pod.get("status", {})
    made = {each["name"]: each.get("resourceClaimName") for each in status.get("resourceClaimStatuses", [])}
    entries = pod["spec"].get("resourceClaims", [])
    names = [each.get("resourceClaimName") or made.get(each["name"]) for each in entries]
    if "extendedResourceClaimStatus" in status:
        names.append(status["extendedResourceClaimStatus"]["resourceClaimName"])
    return names


def choices(request):
    """The ways to meet a request, in order, by the name that a result has for each."""
    if "exactly" in request:
        return {request["name"]: request["exactly"]}
    return {f"{request['name']}/{each['name']}": each for each in request["firstAvailable"]}


def covers(entry, chosen):
    """Whether a constraint or a config applies to the request or alternative of that name."""
    names = entry.get("requests")
    return not names or chosen in names or chosen.partition("/")[0] in names


def extended_requests(pod):
    """`(request name, container name, resource, count)` for each resource with a domain that is asked for."""
    containers = pod["spec"].get("initContainers", []) + pod["spec"]["containers"]
    for i, container in enumerate(containers):
        resources = container.get("resources", {})
        amounts = resources.get("limits", {}) | resources.get("requests", {})
        for j, resource in enumerate(sorted(amounts)):
            count = int(parse_quantity(amounts[resource]))
            if "/" in resource and count:
                yield f"container-{i}-request-{j}", container["name"], resource, count


def selects(selector, node):
    """No selector selects every node."""
    if selector is None:
        return True
    labels = node["metadata"].get("labels", {})
    fields = {"metadata.name": node["metadata"]["name"]}
    return any(
        all(_meets(rule, labels) for rule in term.get("matchExpressions", []))
        and all(_meets(rule, fields) for rule in term.get("matchFields", []))
        for term in selector["nodeSelectorTerms"]
    )


def _meets(rule, labels):
    value = labels.get(rule["key"])
    values = rule.get("values", [])
    verdicts = {"In": value in values, "NotIn": value not in values}
    verdicts |= {"Exists": value is not None, "DoesNotExist": value is None}
    return verdicts[rule["operator"]]


def _rule_applies(rule, identity):
    return "deviceSelector" in rule and rule["deviceSelector"].items() <= identity.items()


def _tolerates(toleration, taint):
    if toleration.get("effect") and toleration["effect"] != taint["effect"]:
        return False
    if toleration.get("key") and toleration["key"] != taint["key"]:
        return False
    return toleration.get("operator") == "Exists" or toleration.get("value", "") == taint.get("value", "")


def _counters_of(device):
    return {
        (device.driver, device.pool, use["counterSet"], name): parse_quantity(counter["value"])
        for use in device.spec.get("consumesCounters", [])
        for name, counter in use["counters"].items()
    }


def _rounded(requested, capacity):
    policy = capacity.get("requestPolicy", {})
    if requested is None:
        return parse_quantity(policy.get("default", capacity["value"]))
    amount = parse_quantity(requested)
    if "validValues" in policy:
        values = map(parse_quantity, policy["validValues"])
        return min((value for value in values if value >= amount), default=None)
    if "validRange" not in policy:
        return amount
    limits = {name: parse_quantity(value) for name, value in policy["validRange"].items()}
    amount = max(amount, limits["min"])
    if "step" in limits:
        amount = limits["min"] + math.ceil((amount - limits["min"]) / limits["step"]) * limits["step"]
    return amount if amount <= limits.get("max", amount) else None
