"""The webhook's configuration: five hooks that call the same route.

- `pods` does the work, and fails open. So an install whose controllers never start blocks no pod.
- `enforce` fails closed, for the pods that `pods` has left as they were. It is installed with no rules, and
  so matches nothing until a controller has seen `probe` answered and has written them. They are in no
  manifest, so an upgrade leaves them alone. It leaves out pods that have only ResourceClaims: kube-scheduler
  can place those, and the claim may be for a network card.
- `probe` matches only a dry run that is made to find out whether the API server reaches the webhook.
- `evictions` puts off others' evictions of a function's instance until it is replaced. It fails open.
- `users` writes on what makes pods who made it, while history is on. It fails open.
"""

import json

from moorage.api import hami
from moorage.api.crd import Manifest
from moorage.api.hami.vendors import VENDORS
from moorage.api.k8s.admission import CONFIGURATIONS
from moorage.api.meta import GROUP, SYSTEM_NAMESPACE
from moorage.api.operators.gangs import NAME_KEYS
from moorage.api.operators.owners import MEMBER_KEYS
from moorage.api.v1alpha1 import handover
from moorage.api.v1alpha1.routing import OPT_IN_LABELS
from moorage.runtime.manifest_builders import CONTROLLER, manifest, user_of
from moorage.runtime.template import Template, Text, When, if_set
from moorage.scheduling.creator_manifests import owner_needs_the_webhook, owner_rules

WEBHOOK = "moorage-webhook"
WEBHOOK_PORT = 9443
WEBHOOK_PATH = "/webhook"
ENFORCING_HOOK = f"enforce.{GROUP}"
PROBE_HOOK = f"probe.{GROUP}"
PROBE_LABEL = f"{GROUP}/webhook-probe"
SWITCH_LABEL = f"{GROUP}/webhook"
IGNORE_LABELS = (hami.WEBHOOK_LABEL, SWITCH_LABEL)
UNSEEN_NAMESPACES = ("kube-system", SYSTEM_NAMESPACE)
POD_RULE = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}

_NAMESPACE_NAME = "kubernetes.io/metadata.name"


def _has_a_limit(condition: str) -> str:
    """The condition is on `r`, the resource's name."""
    return (
        "(object.spec.?containers.orValue([]) + object.spec.?initContainers.orValue([])).exists(c, "
        f"c.?resources.?limits.orValue({{}}).exists(r, {condition}))"
    )


def _limits_any(resources: frozenset[str]) -> str:
    return _has_a_limit(f"r in {json.dumps(sorted(resources))}")


WANTS_CARDS = _limits_any(hami.RESOURCES)
# A DeviceClass can serve any extended resource, and only the webhook knows which it does.
_MAY_WANT_DEVICES = "has(object.spec.resourceClaims) || " + _has_a_limit("r.contains('/')")


def webhook_configuration() -> Manifest:
    wants_share = _limits_any(hami.RESOURCES - {vendor.count for vendor in VENDORS})
    injected = f"'{handover.INJECTED}' in object.metadata.?annotations.orValue({{}})"
    not_yet_admitted = Text(
        "!(object.spec.schedulerName in %s + [%s]) || has(object.spec.nodeName)"
        f" || ({wants_share} && !({injected}))",
        *("scheduling.schedulerNames", "scheduling.webhook.schedulerName"),
    )
    hooks = [
        # Where a firewall drops the call, each GPU pod waits this long.
        _pod_hook(f"pods.{GROUP}", with_claims=True)
        | {"failurePolicy": "Ignore", "timeoutSeconds": 3, "rules": [POD_RULE]},
        _pod_hook(ENFORCING_HOOK, {"name": "not-yet-admitted", "expression": not_yet_admitted}),
        _probe_hook(),
        When("functions.enabled", _eviction_hook()),
        When("history.enabled", _user_hook()),
    ]
    return manifest(CONFIGURATIONS.api_version, CONFIGURATIONS.name, WEBHOOK, local=False, webhooks=hooks)


def _hook(name: str) -> Manifest:
    service = {"namespace": SYSTEM_NAMESPACE, "name": CONTROLLER, "path": WEBHOOK_PATH, "port": WEBHOOK_PORT}
    return {
        "name": name,
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "failurePolicy": "Fail",
        "timeoutSeconds": 10,
        "clientConfig": {
            "service": When("!scheduling.webhook.url", service),
            "url": if_set("scheduling.webhook.url"),
        },
    }


def _pod_hook(name: str, *conditions: Manifest, with_claims: bool = False) -> Manifest:
    def unless_ignored(*more: Template) -> Manifest:
        return {"matchExpressions": [*(_label(key, "NotIn", "ignore") for key in IGNORE_LABELS), *more]}

    opted_in = (
        f"object.metadata.?labels.orValue({{}}).exists(k, k in {json.dumps(OPT_IN_LABELS)}"
        " && object.metadata.labels[k] != 'false')"
    )
    gang_keys = json.dumps(sorted(NAME_KEYS | MEMBER_KEYS))
    in_a_gang = (
        f"[object.metadata.?labels.orValue({{}}), object.metadata.?annotations.orValue({{}})]"
        f".exists(notes, notes.exists(k, k in {gang_keys}))"
    )
    expression = f"{WANTS_CARDS} || {opted_in} || (%s && {in_a_gang})"
    settings = ["scheduling.gangsFromOwners"]
    if with_claims:
        expression += f" || (%s && ({_MAY_WANT_DEVICES}))"
        settings.append("scheduling.webhook.takeOverClaims")
        # History also records the pods that name this scheduler and ask for no card.
        expression += " || (%s && object.spec.schedulerName in %s)"
        settings += ["history.enabled", "scheduling.schedulerNames"]
    wanted = Text(expression, *settings)
    ours = Text(
        "object.spec.schedulerName in %s + %s + [%s]",
        *("scheduling.schedulerNames", "scheduling.webhook.takeOver", "scheduling.webhook.schedulerName"),
    )
    return _hook(name) | {
        "reinvocationPolicy": "IfNeeded",
        "namespaceSelector": unless_ignored(
            _label(_NAMESPACE_NAME, "NotIn", *UNSEEN_NAMESPACES),
            When("!scheduling.webhook.allNamespaces", _label(SWITCH_LABEL, "In", "enabled")),
        ),
        "objectSelector": unless_ignored(),
        "matchConditions": [
            {"name": "wants-cards-or-opts-in", "expression": wanted},
            {"name": "names-no-other-scheduler", "expression": ours},
            *conditions,
        ],
    }


def _probe_hook() -> Manifest:
    """On a Lease, since the controller may create those already, and no other admission cares for them."""
    rule = POD_RULE | {"apiGroups": ["coordination.k8s.io"], "resources": ["leases"]}
    return _hook(PROBE_HOOK) | {
        "timeoutSeconds": 5,
        "rules": [rule],
        "namespaceSelector": {"matchLabels": {_NAMESPACE_NAME: SYSTEM_NAMESPACE}},
        "objectSelector": {"matchLabels": {PROBE_LABEL: "true"}},
    }


def _eviction_hook() -> Manifest:
    by_another = f"request.userInfo.username != '{user_of(CONTROLLER)}'"
    return _hook(f"evictions.{GROUP}") | {
        "sideEffects": "NoneOnDryRun",
        "failurePolicy": "Ignore",
        "timeoutSeconds": 3,
        "rules": [POD_RULE | {"resources": ["pods/eviction"]}],
        "namespaceSelector": _pod_hook("")["namespaceSelector"],
        "matchConditions": [{"name": "not-by-moorage", "expression": by_another}],
    }


def _user_hook() -> Manifest:
    for_pods = _pod_hook("")
    needed = Text(owner_needs_the_webhook(), "scheduling.schedulerNames")
    return _hook(f"users.{GROUP}") | {
        "failurePolicy": "Ignore",
        "timeoutSeconds": 3,
        "rules": owner_rules(),
        **{key: for_pods[key] for key in ("reinvocationPolicy", "namespaceSelector", "objectSelector")},
        "matchConditions": [{"name": "has-a-new-author", "expression": needed}],
    }


def _label(key: str, operator: str, *values: str) -> Manifest:
    return {"key": key, "operator": operator, "values": list(values)}
