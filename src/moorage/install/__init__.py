"""What an install applies. This is the one source of `moorage manifests`, the chart and the sandbox."""

import json

import msgspec

from moorage.api.crd import Manifest
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.controller.components import all_components, sections
from moorage.history.settings import URL_SECRET, URL_VARIABLE
from moorage.install.monitoring import monitoring_manifests
from moorage.install.user_roles import user_roles
from moorage.runtime.manifest_builders import (
    CONTROLLER,
    SETTINGS_MAP,
    account,
    from_field,
    lease_flow_schema,
    listening_on,
    manifest,
    selector,
    service,
    workload,
)
from moorage.runtime.runtime import LEASE_NAME, RULES
from moorage.runtime.settings import Settings
from moorage.runtime.template import Either, Setting, Template, Text, When, fill, if_set
from moorage.scheduling.routes.extender_api import TOKEN_VARIABLE
from moorage.scheduling.webhook_manifests import WEBHOOK_PORT

CONTROLLER_ACCOUNT = CONTROLLER
PRIORITY_QUOTA = "moorage-priority-classes"
_SERVICE_PORTS = {"http": 9395, "webhook": WEBHOOK_PORT}
_POD_PORTS = {"http": Setting("install.port"), "webhook": Setting("install.webhookPort")}
_ACTING = "!install.shadow"


def definitions() -> list[Manifest]:
    return [kind.definition() for component in all_components() for kind in component.kinds]


def templates() -> dict[str, list[Template]]:
    """Everything but the definitions and the namespace, by the part that it belongs to."""
    parts = {"controller": _controller(), "monitoring": monitoring_manifests(), "roles": user_roles()}
    for component in all_components():
        if own := component.manifests():
            parts[component.name] = [
                When(f"{component.name}.enabled {_ACTING}", template) for template in own
            ]
    return parts


def values(settings: Settings) -> Manifest:
    """Every setting, with the defaults filled in."""
    text = msgspec.json.encode(sections(settings))
    # Helm writes a whole number with no fraction.
    found: Manifest = json.loads(text, parse_float=lambda n: int(f) if (f := float(n)).is_integer() else f)
    return found


def manifests(settings: Settings) -> list[Manifest]:
    # The agent mounts folders of its node.
    labels = {"pod-security.kubernetes.io/enforce": "privileged"}
    namespace = manifest("v1", "Namespace", SYSTEM_NAMESPACE, local=False, metadata={"labels": labels})
    parts = [template for part in templates().values() for template in part]
    return [*definitions(), namespace, *fill(parts, values(settings))]


def _controller() -> list[Template]:
    reads = [rule for rule in RULES if "watch" in rule.verbs]
    reads += [rule for component in all_components() for rule in component.reads]
    writes = {_ACTING: RULES} | {
        f"{component.name}.enabled {_ACTING}": component.writes for component in all_components()
    }
    budget = {"maxUnavailable": 1, "selector": selector(CONTROLLER)}
    return [
        *account(CONTROLLER, reads, writes),
        manifest("v1", "ConfigMap", SETTINGS_MAP, data={"settings.yaml": Text("%s", "")}),
        # The controller would make it, but then an uninstall would leave it behind.
        When(_ACTING, manifest("coordination.k8s.io/v1", "Lease", LEASE_NAME)),
        When(_ACTING, lease_flow_schema(CONTROLLER)),
        When("install.priorityQuota", _priority_quota()),
        manifest("apps/v1", "Deployment", CONTROLLER, spec=_deployment()),
        manifest("policy/v1", "PodDisruptionBudget", CONTROLLER, spec=budget),
        *service(CONTROLLER, _SERVICE_PORTS),
    ]


def _priority_quota() -> Manifest:
    """GKE admits a pod of a system class only into a namespace with a quota for it. This limits nothing."""
    scope = {"scopeName": "PriorityClass", "operator": "Exists"}
    spec = {"hard": {"pods": "1M"}, "scopeSelector": {"matchExpressions": [scope]}}
    return manifest("v1", "ResourceQuota", PRIORITY_QUOTA, spec=spec)


def _deployment() -> Manifest:
    arguments = [
        "controller",
        "--advertise=$(POD_IP)",
        listening_on("--set=scheduling.webhook.listen", _POD_PORTS["webhook"]),
        When("install.shadow", "--shadow"),
    ]
    token = {"secretKeyRef": {"name": "moorage-extender", "key": "token", "optional": True}}
    database = {"secretKeyRef": {"name": URL_SECRET, "key": "url", "optional": True}}
    container = {
        "env": [
            from_field("POD_IP", "status.podIP"),
            {"name": TOKEN_VARIABLE, "valueFrom": token},
            When("history.enabled", {"name": URL_VARIABLE, "valueFrom": database}),
        ],
        "envFrom": if_set("install.envFrom"),
        "resources": Setting("install.resources"),
        # The Service needs a moment to stop sending admission requests here.
        "lifecycle": {"preStop": {"sleep": {"seconds": 3}}},
    }
    apart = {"topologyKey": "kubernetes.io/hostname", "labelSelector": selector(CONTROLLER)}
    preferred = {
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "podAffinityTerm": apart}]
    }
    pod = {
        "priorityClassName": if_set("install.priorityClassName"),
        "hostNetwork": if_set("install.hostNetwork"),
        "dnsPolicy": When("install.hostNetwork", "ClusterFirstWithHostNet"),
        "affinity": {"podAntiAffinity": preferred},
        "nodeSelector": if_set("install.nodeSelector"),
        "tolerations": if_set("install.tolerations"),
    }
    # On the host's network a new pod may have no node to go to until an old one has freed its ports.
    rolling = {"maxUnavailable": Either("install.hostNetwork", 1, 0), "maxSurge": 1}
    return {
        "replicas": Setting("install.replicas"),
        "strategy": {"rollingUpdate": rolling},
        **workload(CONTROLLER, arguments, _POD_PORTS, container=container, pod=pod),
    }
