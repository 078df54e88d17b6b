"""What the webhook's own code would do to each pod that runs now, when that pod is next made."""

import copy
from collections.abc import Iterator

from moorage.api.crd import Manifest
from moorage.api.k8s.pods import EPOCH, Pod
from moorage.api.v1alpha1 import handover
from moorage.doctor.findings import Check, Diagnosis, blocker, warning
from moorage.doctor.observed import Observed
from moorage.errors import InputError
from moorage.ledger.ledger import Ledger
from moorage.placement.engine.engine import Engine
from moorage.scheduling.decisions.admission import admit, json_patch
from moorage.scheduling.webhook_manifests import IGNORE_LABELS, SWITCH_LABEL, UNSEEN_NAMESPACES

_EXEMPT = f"label the pod or its namespace {SWITCH_LABEL}=ignore"
_EXPECTED = ("schedulerName", "annotations")


def check(observed: Observed) -> Iterator[Diagnosis]:
    settings = observed.scheduling
    if not (settings.enabled and settings.webhook.enabled):
        return
    engine, ledger = Engine(), Ledger(observed.now)
    for host in observed.hosts.values():
        ledger.put_host(host)
    for pod, stored in observed.workloads:
        if _has_been_admitted(pod) or not is_seen(observed, pod.metadata.namespace, pod.metadata.labels):
            continue
        subject, before = f"pod {pod.key}", _as_created(stored)
        try:
            admission = admit(before, settings, engine, ledger, has_dra=observed.has_dra)
        except InputError as error:
            problem = f"the webhook would refuse it: {error}"
            yield blocker(Check.PODS, subject, problem, f"change its manifest, or {_EXEMPT}")
            continue
        if admission.warning:
            fix = "nothing, unless teams' limits and bookings must hold for it: then change its manifest"
            yield warning(Check.PODS, subject, f"it would be {admission.warning}", fix)
        elif changed := _changed_fields(before, admission.pod):
            problem = f"the webhook would change its {' and '.join(changed)}, besides the scheduler's name"
            if observed.is_acting and pod.unbound:
                fix = (
                    "it was made past the webhook, and may wait for good: delete it, so that it is made again"
                )
            else:
                fix = f"nothing, if it is to share a card. Otherwise {_EXEMPT}"
            yield warning(Check.PODS, subject, problem, fix)


def _has_been_admitted(pod: Pod) -> bool:
    return EPOCH in pod.metadata.annotations or handover.INJECTED in pod.metadata.annotations


def is_seen(observed: Observed, namespace: str, labels: dict[str, str]) -> bool:
    """As the webhook's selectors have it."""
    of_namespace = observed.namespace_labels.get(namespace, {})
    if any("ignore" in (labels.get(key), of_namespace.get(key)) for key in IGNORE_LABELS):
        return False
    is_on = observed.scheduling.webhook.all_namespaces or of_namespace.get(SWITCH_LABEL) == "enabled"
    return is_on and namespace not in UNSEEN_NAMESPACES


def _as_created(stored: Manifest) -> Manifest:
    """A Binding leaves no trace in the managed fields, and an author who names the node does."""
    manifest = copy.deepcopy(stored)
    managers = manifest["metadata"].pop("managedFields", ())
    if not any("f:nodeName" in entry.get("fieldsV1", {}).get("f:spec", {}) for entry in managers):
        manifest["spec"].pop("nodeName", None)
    return manifest


def _changed_fields(before: Manifest, after: Manifest) -> list[str]:
    """By the field of the pod or of a container, such as env."""
    fields = set()
    for operation in json_patch(before, after):
        _, _, field, *inside = operation["path"].split("/")
        fields.add(inside[1] if field in ("containers", "initContainers") else field)
    return sorted(fields.difference(_EXPECTED))
