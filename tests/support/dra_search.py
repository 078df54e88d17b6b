"""Whether a pod's claims can be allocated, by trying every combination. For small worlds only.

It is the third opinion of the differential test, and says who is right where kube-scheduler has a bug.
"""

import uuid
from itertools import combinations

from tests.support import dra
from tests.support.dra_checker import MOST_DEVICES, broken_constraints, expected_config
from tests.support.dra_inventory import (
    Inventory,
    choices,
    claim_names,
    device_id,
    extended_requests,
    of_kind,
    results_of,
    selects,
)


class Search:
    def __init__(self, objects, predicates):
        self.inventory = Inventory(objects, predicates)
        self.claims = {each["metadata"]["name"]: each for each in of_kind(objects, "ResourceClaim")}
        self.held = [result for claim in self.claims.values() for result in results_of(claim)]

    def placements(self, pod, *, extended_resources=True):
        """For each node that the pod fits, the results of its new claims. Earlier alternatives come first."""
        try:
            found = {
                name: self._on_node(pod, node, extended_resources)
                for name, node in self.inventory.nodes.items()
            }
        except KeyError:
            # A selector failed, or a claim or class is missing. That holds up the pod on every node.
            return {}
        return {name: results for name, results in found.items() if results is not None}

    def allocation(self, claim, node):
        """A `status.allocation` for one claim, or None."""
        found = self._solve([claim], node)
        if found is None:
            return None
        (results,) = found
        wanted = _by_name(claim)
        config = [
            {"source": source, "requests": [name], "opaque": opaque}
            for name in dict.fromkeys(result["request"] for result in results)
            for source, opaque in expected_config(self.inventory, claim, name, wanted[name])
        ]
        allocation = {"devices": {"results": results, "config": config}}
        devices = [self.inventory.devices[device_id(result)] for result in results]
        terms = [
            each.reach["nodeSelector"]["nodeSelectorTerms"][0]
            for each in devices
            if "nodeSelector" in each.reach
        ]
        if any(each.local for each in devices):
            allocation["nodeSelector"] = dra.only_node(node["metadata"]["name"])
        elif terms:
            rules = [rule for term in terms for rule in term["matchExpressions"]]
            allocation["nodeSelector"] = {"nodeSelectorTerms": [{"matchExpressions": rules}]}
        return allocation

    def is_evicting(self, claim):
        """Whether an allocated claim has a device with a NoExecute taint that it does not tolerate."""
        return any(
            self.inventory.devices[device_id(result)].untolerated(result, ["NoExecute"])
            for result in results_of(claim)
        )

    def _on_node(self, pod, node, extended_resources):
        pending = []
        for name in claim_names(pod):
            claim = self.claims[name]
            if not results_of(claim):
                pending.append(claim)
            elif self.is_evicting(claim) or not selects(
                claim["status"]["allocation"].get("nodeSelector"), node
            ):
                return None
        requests = []
        from_plugin = {}
        for name, container, resource, count in extended_requests(pod):
            class_name = self.inventory.class_for(resource, node) if extended_resources else None
            if class_name:
                requests.append(dra.request(name, class_name, count=count))
            else:
                from_plugin.setdefault(resource, {})[container] = count
        inits = [each["name"] for each in pod["spec"].get("initContainers", [])]
        for resource, counts in from_plugin.items():
            running = sum(count for container, count in counts.items() if container not in inits)
            if max(running, *counts.values()) > int(node["status"]["allocatable"].get(resource, 0)):
                return None
        if requests:
            pending.append(dra.claim("extended", *requests))
        return self._solve(pending, node)

    def _solve(self, claims, node):
        steps = [
            (index, list(self._options(claim, request, node)))
            for index, claim in enumerate(claims)
            for request in claim["spec"]["devices"]["requests"]
        ]
        return self._extend(claims, steps, [[] for _ in claims])

    def _extend(self, claims, steps, chosen):
        if not steps:
            return chosen
        (index, options), *later = steps
        for option in options:
            trial = [*chosen[:index], chosen[index] + option, *chosen[index + 1 :]]
            everything = self.held + [result for results in trial for result in results]
            if len(trial[index]) > MOST_DEVICES or any(self.inventory.overbooked(everything)):
                continue
            if any(broken_constraints(self.inventory, claims[index], trial[index])):
                continue
            found = self._extend(claims, later, trial)
            if found is not None:
                return found
        return None

    def _options(self, claim, request, node):
        unusable = self.inventory.unusable
        for name, wanted in choices(request).items():
            if wanted["deviceClassName"] not in self.inventory.classes:
                raise KeyError(wanted["deviceClassName"])
            matches = self.inventory.matches(wanted, node)
            usable = [each for each in matches if each.id not in unusable and not each.untolerated(wanted)]
            count = wanted.get("count", 1)
            if wanted.get("allocationMode") == "All":
                if not matches or any(self.inventory.devices[each].is_on(node) for each in unusable):
                    continue
                count = len(matches)
            for devices in combinations(usable, count):
                yield [_result(claim, name, wanted, each) for each in devices]


def _by_name(claim):
    return {
        name: wanted
        for each in claim["spec"]["devices"]["requests"]
        for name, wanted in choices(each).items()
    }


def _result(claim, name, wanted, device):
    result = {"request": name, "driver": device.driver, "pool": device.pool, "device": device.spec["name"]}
    result |= {field: wanted[field] for field in ("adminAccess", "tolerations") if field in wanted}
    conditions = ("bindingConditions", "bindingFailureConditions")
    result |= {field: device.spec[field] for field in conditions if field in device.spec}
    if device.shared:
        result["shareID"] = str(
            uuid.uuid5(uuid.NAMESPACE_OID, f"{claim['metadata']['name']} {name} {device.id}")
        )
        result["consumedCapacity"] = {
            key: f"{amount:f}" for key, amount in device.consumption(wanted).items()
        }
    return result
