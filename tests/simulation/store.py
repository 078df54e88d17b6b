"""The API server's storage, in memory: versions, finalizers, graceful deletion, binding and eviction.

It is written from Kubernetes' API conventions, and test_conformance.py holds it to the real server. It has no
validation, no authorization, and of admission only priorities and Moorage's fence.
"""

import re
from datetime import UTC, datetime
from typing import NamedTuple

from moorage import clock
from tests.simulation.patches import merged, selects, with_defaults


class Resource(NamedTuple):
    api_version: str
    kind: str
    plural: str
    namespaced: bool = False
    has_status: bool = False
    schema: dict | None = None


PODS = Resource("v1", "Pod", "pods", True, True)
BUDGETS = Resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets", True, True)
PRIORITIES = Resource("scheduling.k8s.io/v1", "PriorityClass", "priorityclasses")
POLICIES = Resource(
    "admissionregistration.k8s.io/v1", "ValidatingAdmissionPolicy", "validatingadmissionpolicies"
)
JOBS = Resource("batch/v1", "Job", "jobs", True, True)
CLAIMS = Resource("resource.k8s.io/v1", "ResourceClaim", "resourceclaims", True, True)
TEMPLATES = Resource(CLAIMS.api_version, "ResourceClaimTemplate", "resourceclaimtemplates", True)
SLICES = Resource(CLAIMS.api_version, "ResourceSlice", "resourceslices")
CLASSES = Resource(CLAIMS.api_version, "DeviceClass", "deviceclasses")
BUILT_IN = (
    *(PODS, BUDGETS, PRIORITIES, POLICIES, JOBS, CLAIMS, TEMPLATES, SLICES, CLASSES),
    Resource("resource.k8s.io/v1alpha3", "DeviceTaintRule", "devicetaintrules"),
    Resource("v1", "Node", "nodes", has_status=True),
    Resource("v1", "Namespace", "namespaces"),
    Resource("v1", "PersistentVolume", "persistentvolumes"),
    Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims", True),
    Resource("v1", "ResourceQuota", "resourcequotas", True),
    Resource("v1", "ConfigMap", "configmaps", True),
    Resource("v1", "Secret", "secrets", True),
    Resource("v1", "Event", "events", True),
    Resource("coordination.k8s.io/v1", "Lease", "leases", True),
    Resource(POLICIES.api_version, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"),
    Resource("storage.k8s.io/v1", "StorageClass", "storageclasses"),
    Resource("storage.k8s.io/v1", "CSINode", "csinodes"),
    Resource("storage.k8s.io/v1", "CSIDriver", "csidrivers"),
    Resource("storage.k8s.io/v1", "CSIStorageCapacity", "csistoragecapacities", True),
)
_FENCED = ("commitmentchanges", "reservations", "jobs")
_SET_BY_THE_SERVER = (
    "uid",
    "creationTimestamp",
    "generation",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
)


class Refusal(Exception):
    def __init__(self, code, reason, message):
        super().__init__(message)
        self.status = {"kind": "Status", "code": code, "reason": reason, "message": message}


class Write(NamedTuple):
    revision: int
    resource: Resource
    key: str
    old: dict | None
    new: dict | None


def timestamp(seconds_ahead=0):
    return f"{datetime.fromtimestamp(clock.now() + seconds_ahead, UTC):%Y-%m-%dT%H:%M:%SZ}"


def key_of(item):
    meta = item["metadata"]
    return f"{meta['namespace']}/{meta['name']}" if meta.get("namespace") else meta["name"]


def _changed(item, **parts):
    return merged(item, parts, strategic=True)


class Store:
    """Stored objects are never changed in place."""

    def __init__(self):
        self.revision = 1
        self.listeners = []
        self._items = {}

    def items(self, resource):
        return self._items.setdefault((resource.api_version, resource.plural), {})

    def get(self, resource, key):
        if key not in self.items(resource):
            raise Refusal(404, "NotFound", f'{resource.plural} "{key}" not found')
        return self.items(resource)[key]

    def list(self, resource, namespace, params):
        items = (item for _, item in sorted(self.items(resource).items()))
        return [i for i in items if namespace in ("", i["metadata"].get("namespace")) and selects(params, i)]

    def create(self, resource, item, *, fenced=False):
        meta = {name: value for name, value in item["metadata"].items() if name not in _SET_BY_THE_SERVER}
        meta |= {"uid": f"00000000-0000-4000-8000-{self.revision:012}", "creationTimestamp": timestamp()}
        item = merged({}, item | {"apiVersion": resource.api_version, "kind": resource.kind})
        item["metadata"] = merged({}, meta | {"generation": 1})
        if fenced and resource.plural in _FENCED:
            self._check_fence(item)
        if key_of(item) in self.items(resource):
            raise Refusal(409, "AlreadyExists", f'{resource.plural} "{key_of(item)}" already exists')
        if resource.has_status and resource.kind != "Node":
            item.pop("status", None)
        if not resource.schema and resource.has_status:
            item = {"spec": {}, "status": {}} | item
        return self._write(resource, None, self._admitted_pod(item) if resource is PODS else item)

    def update(self, resource, key, item, subresource=""):
        old = self.get(resource, key)
        self._check_preconditions(old, item["metadata"])
        if subresource == "status":
            # Only for built-in kinds does a write of the status carry the metadata along.
            new = (item if not resource.schema else old) | {
                "spec": old.get("spec"),
                "status": item.get("status"),
            }
        else:
            new = item | {"status": old.get("status")} if resource.has_status else item
        kept = {name: old["metadata"].get(name) for name in (*_SET_BY_THE_SERVER, "resourceVersion")}
        new = merged({}, new | {"apiVersion": old["apiVersion"], "kind": old["kind"]})
        new["metadata"] = {
            name: value for name, value in (new["metadata"] | kept).items() if value or value == 0
        }
        if resource.schema:
            new = with_defaults(new, resource.schema)
        if new.get("spec") != old.get("spec"):
            new["metadata"]["generation"] += 1
        if new == old:
            return old
        meta = new["metadata"]
        if meta.get("deletionGracePeriodSeconds") == 0 and not meta.get("finalizers"):
            self._write(resource, old, None)
            return new
        return self._write(resource, old, new)

    def patch(self, resource, key, patch, subresource="", *, strategic=False):
        old = self.get(resource, key)
        if resource.schema and subresource == "status":
            patch = patch | {
                "metadata": {"resourceVersion": patch.get("metadata", {}).get("resourceVersion")}
            }
        if patch.get("metadata", {}).get("uid", old["metadata"]["uid"]) != old["metadata"]["uid"]:
            raise Refusal(422, "Invalid", "metadata.uid: field is immutable")
        return self.update(resource, key, merged(old, patch, strategic=strategic), subresource)

    def delete(self, resource, key, options):
        old = self.get(resource, key)
        self._check_preconditions(old, options.get("preconditions") or {})
        meta = old["metadata"]
        grace = self._grace_seconds(old, options.get("gracePeriodSeconds")) if resource is PODS else 0
        finalizers = meta.get("finalizers", [])
        if options.get("propagationPolicy") == "Foreground" and "foregroundDeletion" not in finalizers:
            finalizers = [*finalizers, "foregroundDeletion"]
        if not grace and not finalizers:
            self._write(resource, old, None)
            return old
        already = meta.get("deletionGracePeriodSeconds")
        if already is not None and already <= grace:
            return old
        marks = {"deletionTimestamp": timestamp(grace), "deletionGracePeriodSeconds": grace}
        marks |= {"finalizers": finalizers or None, "generation": meta["generation"] + 1}
        return self._write(resource, old, _changed(old, metadata=marks))

    def bind(self, key, binding, *, dry_run=False):
        self._check_fence(binding)
        pod = self.get(PODS, key)
        self._check_preconditions(pod, binding["metadata"])
        if pod["spec"].get("nodeName") or "deletionTimestamp" in pod["metadata"]:
            raise Refusal(409, "Conflict", f"pod {key} is already assigned, or is being deleted")
        scheduled = {"type": "PodScheduled", "status": "True", "lastTransitionTime": timestamp()}
        bound = _changed(
            pod,
            metadata={"annotations": binding["metadata"].get("annotations", {})},
            spec={"nodeName": binding["target"]["name"]},
            status={"conditions": [scheduled | {"reason": None, "message": None}]},
        )
        if not dry_run:
            self._write(PODS, pod, bound)

    def evict(self, key, options):
        pod = self.get(PODS, key)
        self._check_preconditions(pod, options.get("preconditions") or {})
        dry_run = bool(options.get("dryRun"))
        if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]:
            self._charge_budget(pod, dry_run=dry_run)
        if dry_run:
            return
        mark = {"type": "DisruptionTarget", "status": "True", "reason": "EvictionByEvictionAPI"}
        self.patch(PODS, key, {"status": {"conditions": [mark]}}, "status", strategic=True)
        self.delete(PODS, key, options)

    def _charge_budget(self, pod, *, dry_run):
        budgets = [budget for budget in self.items(BUDGETS).values() if covers(budget, pod)]
        if len(budgets) > 1:
            raise Refusal(500, "", "This pod has more than one PodDisruptionBudget")
        for budget in budgets:
            status = budget["status"]
            is_current = status.get("observedGeneration") == budget["metadata"]["generation"]
            if not (is_current and status["disruptionsAllowed"]):
                raise Refusal(429, "TooManyRequests", "Cannot evict pod as it would violate its budget.")
            if not dry_run:
                left = {"disruptionsAllowed": status["disruptionsAllowed"] - 1}
                self.patch(BUDGETS, key_of(budget), {"status": left}, "status")

    def _admitted_pod(self, pod):
        named = pod["spec"].get("priorityClassName")
        defaults = {"terminationGracePeriodSeconds": 30, "restartPolicy": "Always"}
        defaults |= {"schedulerName": "default-scheduler"}
        spec = defaults | pod["spec"] | {"priority": self.get(PRIORITIES, named)["value"] if named else 0}
        return pod | {"spec": spec, "status": {"phase": "Pending"}}

    def _grace_seconds(self, pod, asked):
        if not pod["spec"].get("nodeName") or pod["status"]["phase"] in ("Succeeded", "Failed"):
            return 0
        return pod["spec"]["terminationGracePeriodSeconds"] if asked is None else asked

    def _check_preconditions(self, item, wanted):
        for name in ("uid", "resourceVersion"):
            if wanted.get(name) not in (None, "", item["metadata"][name]):
                raise Refusal(409, "Conflict", f"the object's {name} is no longer {wanted[name]}")

    def _check_fence(self, item):
        self.check_epoch(item["metadata"].get("annotations", {}).get("moorage.dev/epoch"))

    def check_epoch(self, epoch):
        """That of an annotation, or the field manager of a write to a ResourceClaim's status."""
        policy = self.items(POLICIES).get("moorage-fence")
        if epoch and policy:
            expressions = " ".join(condition["expression"] for condition in policy["spec"]["matchConditions"])
            if epoch not in re.findall(r"orValue\(''\) != '([\w-]+)'", expressions):
                raise Refusal(422, "Invalid", "the write is not from Moorage's current leader")

    def _write(self, resource, old, new):
        self.revision += 1
        key = key_of(new or old)
        if new is None:
            del self.items(resource)[key]
        else:
            new = with_defaults(new, resource.schema) if resource.schema and old is None else new
            new = new | {"metadata": new["metadata"] | {"resourceVersion": str(self.revision)}}
            self.items(resource)[key] = new
        for listener in list(self.listeners):
            listener(Write(self.revision, resource, key, old, new))
        return new


def covers(budget, pod):
    wanted = budget["spec"]["selector"].get("matchLabels", {})
    same_namespace = budget["metadata"]["namespace"] == pod["metadata"]["namespace"]
    return same_namespace and wanted.items() <= pod["metadata"].get("labels", {}).items()
