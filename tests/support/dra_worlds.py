"""Small seeded worlds of nodes, devices and claims, each with one pod to be judged.

All of a world's names contain its tag, so hundreds can share an API server. The same seed with another tag
gives a twin. A world leaves out what would make the verdict depend on the order of a scheduler's search.
"""

import itertools
import random
from functools import cached_property

from tests.support import dra
from tests.support.builders import container, stock_node
from tests.support.dra_inventory import IMPLICIT_PREFIX, choices, claim_names, of_kind, results_of
from tests.support.dra_search import Search

NAMESPACE = "worlds"
WORLD_LABEL = "example.com/world"
RACK_LABEL = "example.com/rack"
NUMA = "topology.example.com/numa"
GIB = 2**30
# With the gates on, kube-scheduler 1.34.3 crashes when it takes a request's Nth device from a slice of fewer
# than N. So no slice is then smaller than this, and a request for all devices sees only one slice on a node.
LARGEST_COUNT = 3

# The odds that a world has each feature.
FEATURES = {
    "remote pools": 0.3,
    "old generation": 0.15,
    "incomplete pool": 0.08,
    "repeated device": 0.04,
    "all": 0.2,
    "match": 0.25,
    "alternatives": 0.3,
    "admin": 0.12,
    "held": 0.4,
    "shared claim": 0.15,
    "config": 0.3,
    "plugin cards": 0.1,
    "extended": 0.15,
    "erring": 0.05,
    "missing class": 0.02,
}
GATED_FEATURES = {
    "per-device nodes": 0.15,
    "counters": 0.25,
    "consumable": 0.3,
    "distinct": 0.15,
    "taints": 0.2,
    "taint rule": 0.12,
    "binding conditions": 0.06,
}
POLICIES = (
    None,
    {"default": "4Gi"},
    {"default": "4Gi", "validValues": ["2Gi", "4Gi", "8Gi"]},
    {"default": "2Gi", "validRange": {"min": "2Gi", "step": "3Gi"}},
    {"default": "4Gi", "validRange": {"min": "2Gi", "max": "6Gi", "step": "2Gi"}},
    {"default": "8Gi", "validRange": {"min": "4Gi"}},
)
TAINTS = (
    {"key": "example.com/hot", "value": "very", "effect": "NoSchedule"},
    {"key": "example.com/hot", "value": "slightly", "effect": "NoSchedule"},
    {"key": "example.com/lost", "effect": "NoExecute"},
)
TOLERATIONS = (
    {"operator": "Exists"},
    {"operator": "Exists", "effect": "NoSchedule"},
    {"operator": "Exists", "key": "example.com/lost", "effect": "NoExecute", "tolerationSeconds": 600},
    {"operator": "Equal", "key": "example.com/hot", "value": "very"},
)


class World:
    """`pod` is judged. `objects` exist before it, and `given` names their claims that are allocated."""

    def __init__(self, seed, tag, scheduler, *, gates):
        self.seed, self.tag, self.scheduler, self.gates = seed, tag, scheduler, gates
        self.chance = random.Random(seed)
        odds = FEATURES | GATED_FEATURES if gates else FEATURES
        self.features = {name for name, share in odds.items() if self.chance.random() < share}
        self.objects, self.predicates, self.given = [], {}, []
        self.nodes = [f"{tag}-node-{i}" for i in range(self.chance.choice([1, 1, 2, 3]))]
        self.drivers = [f"{kind}.{tag}.example.com" for kind in ("gpu", "nic")[: self.chance.choice([1, 2])]]
        self._settle_features()
        self._add_nodes()
        for driver in self.drivers:
            self._add_class(driver)
            self._add_pools(driver)
        if self._has("held") or self._has("shared claim"):
            self._add_held_claims()
        if self._has("taint rule"):
            self._add_taint_rule()
        self.pod = self._judged_pod()

    @cached_property
    def placements(self):
        return Search(self.objects, self.predicates).placements(self.pod, extended_resources=self.gates)

    def new_claims(self):
        return [each for each in of_kind(self.objects, "ResourceClaim") if not results_of(each)]

    def wants(self):
        """Every request and alternative of the judged pod's new claims."""
        requests = [each for claim in self.new_claims() for each in claim["spec"]["devices"]["requests"]]
        return [wanted for request in requests for wanted in choices(request).values()]

    def advertised(self):
        """The amounts of the extended resource that nodes advertise. A plugin that has gone leaves 0."""
        nodes = of_kind(self.objects, "Node")
        return {node["status"]["allocatable"].get(self._resource()) for node in nodes} - {None}

    def shares_an_evicting_claim(self):
        search = Search(self.objects, self.predicates)
        return any(search.is_evicting(search.claims[name]) for name in claim_names(self.pod))

    def _has(self, feature, odds=1):
        return feature in self.features and self.chance.random() < odds

    def _settle_features(self):
        features = self.features
        if "erring" in features:
            # A scheduler need not run a selector on a device that it cannot have anyway.
            features &= {"erring", "alternatives", "remote pools", "config", "old generation"}
        if features & {"incomplete pool", "repeated device"} and "all" in features:
            # How far one bad pool holds up `All` on other nodes, drivers and alternatives is left open.
            del self.nodes[1:], self.drivers[1:]
            features -= {"alternatives"}
        if "consumable" in features:
            # So is whether a shared device that is full counts as one of all.
            features -= {"all"}
        if "binding conditions" in features:
            features -= {"held", "shared claim", "consumable", "admin"}

    def _add_nodes(self):
        for index, name in enumerate(self.nodes):
            labels = {WORLD_LABEL: self.tag, RACK_LABEL: f"{self.tag}-{index % 2}"}
            node = stock_node(name, 2, labels=labels)
            allocatable = node["status"]["allocatable"]
            if not self._has("plugin cards", 0.7):
                del allocatable["nvidia.com/gpu"]
            if self._has("extended", 0.3):
                allocatable[self._resource()] = self.chance.choice(["0", "1", "2", "2"])
            self.objects.append(node)

    def _resource(self):
        return f"{self.tag}.example.com/accelerator"

    def _add_class(self, driver):
        expressions = [self._expression(f'device.driver == "{driver}"', lambda d: d.driver == driver)]
        if self.chance.random() < 0.15:
            expressions.append(self._selector(driver))
        spec = {}
        if self._has("config", 0.7):
            spec["config"] = [dra.opaque(driver, level="class", step=step) for step in (1, 2)]
        if self.gates and driver == self.drivers[0] and self._has("extended"):
            spec["extendedResourceName"] = self._resource()
        self.objects.append(dra.device_class(driver, *expressions, **spec))

    def _add_pools(self, driver):
        chance = self.chance
        reaches = [{"nodeName": name} for name in self.nodes if chance.random() < 0.85]
        if self._has("remote pools", 0.8):
            reaches = [*reaches[1:], chance.choice([{"allNodes": True}, self._rack()])]
        if self._has("per-device nodes", 0.8):
            reaches = [*reaches[1:], {"perDeviceNodeSelection": True}]
        if self._needs_one_slice() and not all("nodeName" in reach for reach in reaches):
            del reaches[:-1]
        for index, reach in enumerate(reaches):
            self._add_pool(driver, f"{driver}-{index}", reach)

    def _needs_one_slice(self):
        return self.gates and "all" in self.features

    def _rack(self):
        return {"nodeSelector": dra.node_selector(RACK_LABEL, f"{self.tag}-{self.chance.choice([0, 0, 1])}")}

    def _add_pool(self, driver, pool, reach):
        chance = self.chance
        counted = self._has("counters", 0.8)
        smallest = LARGEST_COUNT if self.gates else 1
        sizes = [chance.choice([max(smallest, 2), 3, 3, 4, 5])]
        # kube-scheduler 1.34 judges a pool by just those of its slices that have a device on the node.
        whole = "perDeviceNodeSelection" in reach
        if not (counted or whole or self._needs_one_slice()) and chance.random() < 0.25:
            sizes = [smallest, 3]
        names = (f"d{i}" for i in itertools.count())
        parts = [[self._device(next(names), reach, counted) for _ in range(size)] for size in sizes]
        # A bad pool that other worlds' nodes could see would hold up their requests for all devices.
        private = "nodeName" in reach or "nodeSelector" in reach
        if private and not counted and self._has("repeated device", 0.7):
            parts.append(parts[0][:smallest])
        missing = int(private and self._has("incomplete pool", 0.7))
        options = {"pool": pool, "generation": 2, "slices": len(parts) + missing, **reach}
        if counted:
            options["counters"] = {"card": {"memory": "16Gi", "engines": chance.choice([2, 3, 4])}}
        self.objects += [
            dra.resource_slice(f"{pool}-{i}", driver, part, **options) for i, part in enumerate(parts)
        ]
        if not whole and self._has("old generation", 0.8):
            old = [self._device(name, reach, counted=False) for name in ("d0", "d1", "gone")]
            self.objects.append(dra.resource_slice(f"{pool}-old", driver, old, pool=pool, **reach))

    def _device(self, name, reach, counted):
        chance = self.chance
        attributes = {
            "model": chance.choice(["a100", "a100", "h100"]),
            "index": chance.randrange(4),
            "firmware": {"version": chance.choice(["1.9.0", "1.10.0", "2.0.0"])},
        }
        if chance.random() < 0.85:
            attributes[NUMA] = chance.choice([0, 0, 0, 1, 1, 1, "1", True])
        if chance.random() < 0.5:
            attributes["fast"] = chance.random() < 0.7
        capacity = {"memory": {"value": chance.choice(["8Gi", "16Gi"])}}
        fields = {}
        if self._has("consumable", 0.75):
            fields["allowMultipleAllocations"] = True
            if policy := chance.choice(POLICIES):
                capacity["memory"]["requestPolicy"] = policy
            if chance.random() < 0.4:
                policy = {"default": "30", "validRange": {"min": "0", "max": "100", "step": "10"}}
                capacity["cores"] = {"value": "100", "requestPolicy": policy}
        if counted:
            amounts = {
                "memory": chance.choice(["4Gi", "8Gi", "8Gi", "16Gi"]),
                "engines": chance.choice([1, 1, 2]),
            }
            fields["consumes"] = {"card": amounts}
        if self._has("taints", 0.4):
            fields["taints"] = [chance.choice(TAINTS)]
        if self._has("binding conditions", 0.7):
            fields["bindsToNode"] = chance.random() < 0.5
            fields["bindingConditions"] = ["example.com/attached"]
            fields["bindingFailureConditions"] = ["example.com/failed"]
        if "perDeviceNodeSelection" in reach:
            fields |= chance.choice(
                [{"nodeName": chance.choice(self.nodes)}, {"allNodes": True}, self._rack()]
            )
        return dra.device(name, attributes, capacity, **fields)

    def _add_taint_rule(self):
        driver = self.chance.choice(self.drivers)
        narrower = self.chance.choice([{}, {"pool": f"{driver}-0"}, {"device": "d0"}, {"device": "d1"}])
        self.objects.append(dra.taint_rule(self.tag, self.chance.choice(TAINTS), driver=driver, **narrower))

    def _expression(self, text, predicate):
        self.predicates[text] = predicate
        return text

    def _selector(self, driver):
        own = f'device.attributes["{driver}"]'
        memory = f'device.capacity["{driver}"].memory'
        numa = 'device.attributes["topology.example.com"]'
        table = [
            (f'{own}.model == "a100"', lambda d: d["model"] == "a100"),
            (f'{own}.model.matches("^h[0-9]+$")', lambda d: d["model"] == "h100"),
            (f"{own}.index in [0, 1, 2]", lambda d: d["index"] < 3),
            (f"cel.bind(a, {own}, !has(a.fast) || a.fast)", lambda d: d.typed("fast") != ("bool", False)),
            (f'{own}.firmware.isGreaterThan(semver("1.9.0"))', lambda d: d["firmware"] != "1.9.0"),
            (f'{memory}.compareTo(quantity("10Gi")) > 0', lambda d: d.capacity("memory") > 10 * GIB),
            (f"{numa}.?numa.orValue(0) == 0", lambda d: d.typed(NUMA) in (None, ("int", 0))),
            (f"{own}.absent == 1 || {own}.index >= 0", lambda d: True),
        ]
        if "consumable" in self.features:
            table.append(("device.allowMultipleAllocations", lambda d: d.shared))
        return self._expression(*self.chance.choice(table))

    def _wanted(self, driver, *, simple=False):
        """The arguments of `dra.request` or `dra.alternative`, after the name."""
        chance = self.chance
        expressions = [self._selector(driver)] if chance.random() < 0.35 else []
        fields = {"count": chance.choice([1, 1, 1, 2, 2, LARGEST_COUNT])}
        if simple:
            fields = {}
        elif self._has("all", 0.5):
            fields = {"allocationMode": "All"}
        if self._has("consumable", 0.75):
            fields["capacity"] = {"memory": chance.choice(["1Gi", "3Gi", "4Gi", "5Gi", "7Gi", "9Gi"])}
            if chance.random() < 0.2:
                fields["capacity"]["cores"] = chance.choice([15, 55])
        if self._has("taints", 0.5) or self._has("taint rule", 0.5):
            fields["tolerations"] = [chance.choice(TOLERATIONS)]
        return [driver, *expressions], fields

    def _request(self, name):
        if not self._has("alternatives", 0.7):
            arguments, fields = self._wanted(self.chance.choice(self.drivers))
            return dra.request(name, *arguments, **fields)
        wants = [self._wanted(self.chance.choice(self.drivers)) for _ in range(self.chance.choice([2, 3]))]
        alternatives = [dra.alternative(f"a{i}", *words, **fields) for i, (words, fields) in enumerate(wants)]
        return dra.first_available(name, *alternatives)

    def _claim(self, name):
        chance = self.chance
        requests = [self._request(f"r{i}") for i in range(chance.choice([1, 1, 2]))]
        names = sorted(
            {*(each["name"] for each in requests), *(n for each in requests for n in choices(each))}
        )

        def some_requests():
            return chance.choice(
                [{}, {"requests": chance.sample(names, chance.randint(1, min(2, len(names))))}]
            )

        fields = {}
        for feature, field in (("match", "matchAttribute"), ("distinct", "distinctAttribute")):
            if self._has(feature, 0.8):
                own = chance.choice(["model", "index", "firmware"])
                attribute = chance.choice([NUMA, f"{self.drivers[0]}/{own}"])
                fields.setdefault("constraints", []).append({field: attribute, **some_requests()})
        if self._has("config", 0.7):
            fields["config"] = [dra.opaque(self.drivers[0], step=step) | some_requests() for step in (1, 2)]
        return dra.claim(name, *requests, namespace=NAMESPACE, **fields)

    def _add_held_claims(self):
        """Claims that are allocated already. Some have a pod, and some hold their devices with none."""
        for index in range(self.chance.choice([1, 2, 3])):
            name = f"{self.tag}-held-{index}"
            arguments, fields = self._wanted(self.chance.choice(self.drivers), simple=True)
            if self._has("admin", 0.3) and not self.features & {"consumable", "counters"}:
                fields["adminAccess"] = True
            claim = dra.claim(name, dra.request("r0", *arguments, **fields), namespace=NAMESPACE)
            node = self.chance.choice(of_kind(self.objects, "Node"))
            allocation = Search(self.objects, self.predicates).allocation(claim, node)
            if allocation is None:
                continue
            # With the gates on, kube-scheduler cannot add a pod to an allocation that has no time.
            allocation["allocationTimestamp"] = "2025-01-01T00:00:00Z"
            self.objects.append(claim | {"status": {"allocation": allocation}})
            self.given.append(name)
            # With no holder, a scheduler may free a claim that keeps its pod from another node.
            if self.chance.random() < 0.5 or ("shared claim" in self.features and len(self.nodes) > 1):
                self.objects.append(self._pod(name, [name], on=node["metadata"]["name"]))

    def _erring_claim(self, name):
        """Its first choice fails for every device, which must not be taken as a reason to try the second."""
        driver = self.drivers[0]
        own = f'device.attributes["{driver}"]'
        text = self.chance.choice([f"{own}.absent == 1", f"{own}.model", f"{own}.model > 1"])
        erring = dra.alternative("a0", driver, self._expression(text, lambda d: d["absent"]))
        request = dra.first_available("r0", erring, dra.alternative("a1", driver))
        return dra.claim(name, request, namespace=NAMESPACE)

    def _new_claims(self):
        name = f"{self.tag}-claim"
        if self._has("erring"):
            return [self._erring_claim(name)]
        if self._has("missing class"):
            return [
                dra.claim(name, dra.request("r0", f"missing.{self.tag}.example.com"), namespace=NAMESPACE)
            ]
        optional = self.features & {"extended", "admin"} or ("shared claim" in self.features and self.given)
        count = self.chance.choice([0, 0, 1] if optional else [1, 1, 1, 2])
        claims = [self._claim(f"{name}-{i}") for i in range(count)]
        if self._has("admin"):
            # It comes last, since kube-scheduler lets it take a device from the claims after it.
            arguments, fields = self._wanted(self.drivers[0])
            request = dra.request("r0", *arguments, adminAccess=True, **fields)
            claims.append(dra.claim(f"{name}-admin", request, namespace=NAMESPACE))
        return claims

    def _judged_pod(self):
        chance = self.chance
        claims = self._new_claims()
        self.objects += claims
        names = [each["metadata"]["name"] for each in claims]
        if self._has("shared claim"):
            names += self.given[:1]
        containers = [container(cpu="100m", cards=1 if self._has("plugin cards") else None)]
        options = {"containers": containers}
        if self._has("extended") and "admin" not in self.features:
            resource = chance.choice([self._resource(), self._resource(), IMPLICIT_PREFIX + self.drivers[-1]])
            containers.append(container("second", cpu="100m", extra={resource: chance.choice([1, 1, 2, 3])}))
            if chance.random() < 0.3:
                containers.append(container("third", extra={resource: 1}))
            if chance.random() < 0.3:
                options["initContainers"] = [container("first", extra={resource: 1})]
        return self._pod(f"{self.tag}-judged", names, **options)

    def _pod(self, name, claims, **options):
        options |= {"schedulerName": self.scheduler, "nodeSelector": {WORLD_LABEL: self.tag}}
        return dra.pod_with_claims(name, *claims, namespace=NAMESPACE, **options)
