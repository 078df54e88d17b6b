"""What each process's part of the install is made of: an account, a pod, a Service and a monitor."""

from collections.abc import Iterable, Mapping, Sequence
from importlib.metadata import version
from typing import Annotated, Any, Literal

import msgspec

from moorage.api.crd import Manifest
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.runtime.component import Rule
from moorage.runtime.settings import Port, Section
from moorage.runtime.template import Digest, Setting, Template, Text, When, if_set

CONTROLLER = "moorage-controller"
SETTINGS_MAP = "moorage-settings"
ADMISSION = "admissionregistration.k8s.io"
UNPRIVILEGED = {"runAsNonRoot": True, "runAsUser": 65532, "runAsGroup": 65532}
CONFINED = {
    "allowPrivilegeEscalation": False,
    "capabilities": {"drop": ["ALL"]},
    "seccompProfile": {"type": "RuntimeDefault"},
}
RESTRICTED = CONFINED | UNPRIVILEGED
"""A container's security context that meets the strictest Pod Security level."""
NAME_LABEL = "app.kubernetes.io/name"

RBAC = "rbac.authorization.k8s.io"
_SAFE_TO_LOSE = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"


class InstallSettings(Section):
    image: str = f"moorage:{version('moorage')}"
    image_pull_policy: Literal["Always", "IfNotPresent", "Never"] = "IfNotPresent"
    image_pull_secrets: list[dict[str, str]] = []
    replicas: Annotated[int, msgspec.Meta(ge=0, le=9)] = 2
    resources: dict[str, Any] = msgspec.field(
        default_factory=lambda: {"requests": {"cpu": "500m", "memory": "512Mi"}}
    )
    port: Port = 9395
    webhook_port: Port = 9443
    host_network: bool = False
    priority_class_name: str = "system-cluster-critical"
    priority_quota: bool = True
    flow_schema: bool = True
    user_roles: bool = True
    node_selector: dict[str, str] = {}
    tolerations: list[dict[str, Any]] = []
    env_from: list[dict[str, Any]] = []
    service_monitor: bool = False
    service_monitor_labels: dict[str, str] = {}
    alerts: bool = False
    grafana: bool = False
    shadow: bool = False


def user_of(account_name: str) -> str:
    return f"system:serviceaccount:{SYSTEM_NAMESPACE}:{account_name}"


def manifest(api_version: str, kind: str, name: str, *, local: bool = True, **fields: Any) -> Manifest:
    meta = {"name": name, **({"namespace": SYSTEM_NAMESPACE} if local else {})}
    return {"apiVersion": api_version, "kind": kind, "metadata": meta | fields.pop("metadata", {}), **fields}


def account(name: str, rules: Iterable[Rule], switched: Mapping[str, Iterable[Rule]] = {}) -> list[Manifest]:
    """A service account with exactly `rules`, and each entry of `switched` while its condition holds."""

    def granted(own: bool) -> list[Template]:
        found: list[Template] = [_rule(rule) for rule in always if rule.own_namespace == own]
        for condition, more in switched.items():
            found += [When(condition, _rule(r)) for r in more if r.own_namespace == own and r not in always]
        return found

    always, found = dict.fromkeys(rules), [manifest("v1", "ServiceAccount", name)]
    subjects = [{"kind": "ServiceAccount", "name": name, "namespace": SYSTEM_NAMESPACE}]
    for role, own in (("ClusterRole", False), ("Role", True)):
        if listed := granted(own):
            reference = {"apiGroup": RBAC, "kind": role, "name": name}
            found.append(manifest(f"{RBAC}/v1", role, name, local=own, rules=listed))
            found.append(
                manifest(
                    f"{RBAC}/v1", f"{role}Binding", name, local=own, roleRef=reference, subjects=subjects
                )
            )
    return found


def _rule(rule: Rule) -> Manifest:
    names = {"resourceNames": list(rule.names)} if rule.names else {}
    return {"apiGroups": [rule.group], "resources": list(rule.resources), "verbs": list(rule.verbs), **names}


def from_field(name: str, path: str) -> Manifest:
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}


def selector(name: str) -> Manifest:
    return {"matchLabels": {NAME_LABEL: name}}


def listening_on(flag: str, port: int | Setting) -> str | Text:
    """With no host, a process listens on both IPv4 and IPv6."""
    return Text(f"{flag}=:%s", port.path) if isinstance(port, Setting) else f"{flag}=:{port}"


def workload(
    name: str,
    arguments: Sequence[object],
    ports: Mapping[str, int | Setting],
    *,
    security: Manifest = UNPRIVILEGED,
    volumes: Sequence[tuple[Manifest, Manifest]] = (),
    container: Manifest = {},  # noqa: B006
    pod: Manifest = {},  # noqa: B006
) -> Manifest:
    """The selector and pod template of one process. It runs as the account `name`, and is probed on its
    first port. Each volume is a mount and a named source. `container` and `pod` add fields."""
    first = next(iter(ports))
    mounted = [
        ({"mountPath": "/etc/moorage"}, {"name": "settings", "configMap": {"name": SETTINGS_MAP}}),
        ({"mountPath": "/tmp"}, {"name": "scratch", "emptyDir": {}}),
        *volumes,
    ]
    main = {
        "name": "main",
        "image": Setting("install.image"),
        "imagePullPolicy": Setting("install.imagePullPolicy"),
        "args": [*arguments, "--config=/etc/moorage/settings.yaml", listening_on("--listen", ports[first])],
        "ports": [{"name": port, "containerPort": number} for port, number in ports.items()],
        "startupProbe": _probe("/healthz", first, 2, 90),
        "livenessProbe": _probe("/healthz", first, 10, 6),
        "readinessProbe": _probe("/readyz", first, 2, 3),
        "securityContext": {**CONFINED, "readOnlyRootFilesystem": True, **security},
        "volumeMounts": [{"name": source["name"], **mount} for mount, source in mounted],
        **container,
    }
    # Cluster Autoscaler would otherwise never remove a node that one of these pods runs on.
    annotations = {"checksum/settings": Digest(), _SAFE_TO_LOSE: "scratch"}
    return {
        "selector": selector(name),
        "template": {
            "metadata": {"labels": {NAME_LABEL: name}, "annotations": annotations},
            "spec": {
                "serviceAccountName": name,
                "imagePullSecrets": if_set("install.imagePullSecrets"),
                "containers": [main],
                "volumes": [source for _, source in mounted],
                **pod,
            },
        },
    }


def _probe(path: str, port: str, every: int, failures: int) -> Manifest:
    timing = {"periodSeconds": every, "timeoutSeconds": 5, "failureThreshold": failures}
    return {"httpGet": {"path": path, "port": port}, **timing}


def service(name: str, ports: Mapping[str, int]) -> list[Template]:
    """A Service for the pods of `workload(name)`, and a ServiceMonitor for its first port."""
    labels = {NAME_LABEL: name}
    listed = [{"name": port, "port": number, "targetPort": port} for port, number in ports.items()]
    # HAMi's series have labels of their own called namespace, pod and container.
    scraping = {"selector": selector(name), "endpoints": [{"port": next(iter(ports)), "honorLabels": True}]}
    monitor = {"labels": if_set("install.serviceMonitorLabels")}
    return [
        manifest(
            "v1", "Service", name, metadata={"labels": labels}, spec={"selector": labels, "ports": listed}
        ),
        When(
            "install.serviceMonitor",
            manifest("monitoring.coreos.com/v1", "ServiceMonitor", name, metadata=monitor, spec=scraping),
        ),
    ]


def lease_flow_schema(account_name: str) -> When:
    """Gives an account's Leases the API server's seats for elections, apart from all its other calls."""
    subject = {
        "kind": "ServiceAccount",
        "serviceAccount": {"namespace": SYSTEM_NAMESPACE, "name": account_name},
    }
    leases = {
        "apiGroups": ["coordination.k8s.io"],
        "resources": ["leases"],
        "verbs": ["get", "create", "update"],
        "namespaces": [SYSTEM_NAMESPACE],
    }
    spec = {
        "priorityLevelConfiguration": {"name": "leader-election"},
        # After Kubernetes' own elections, at 100 and 200, and before the schema for any account, at 9000.
        "matchingPrecedence": 250,
        "distinguisherMethod": {"type": "ByUser"},
        "rules": [{"subjects": [subject], "resourceRules": [leases]}],
    }
    schema = manifest("flowcontrol.apiserver.k8s.io/v1", "FlowSchema", account_name, local=False, spec=spec)
    return When("install.flowSchema", schema)


def policy(name: str, rules: Sequence[tuple[str, str]], **spec: Any) -> list[Manifest]:
    """A ValidatingAdmissionPolicy and its binding. Each rule is an operation and a `RESOURCE[.GROUP]`."""
    resources = [
        {"apiGroups": [group], "apiVersions": ["*"], "operations": [operation], "resources": [resource]}
        for operation, (resource, _, group) in ((verb, named.partition(".")) for verb, named in rules)
    ]
    spec = {"failurePolicy": "Fail", "matchConstraints": {"resourceRules": resources}, **spec}
    binding = {"policyName": name, "validationActions": ["Deny"]}
    return [
        manifest(f"{ADMISSION}/v1", "ValidatingAdmissionPolicy", name, local=False, spec=spec),
        manifest(f"{ADMISSION}/v1", "ValidatingAdmissionPolicyBinding", name, local=False, spec=binding),
    ]
