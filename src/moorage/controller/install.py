"""What an install applies."""

from collections.abc import Iterable

from moorage.api.crd import Manifest
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.controller.jobs import all_jobs, enabled_jobs
from moorage.runtime.job import Rule
from moorage.runtime.runtime import RULES
from moorage.runtime.settings import Settings

CONTROLLER_ACCOUNT = "moorage-controller"
_RBAC = "rbac.authorization.k8s.io"


def definitions() -> list[Manifest]:
    return [kind.definition() for job in all_jobs() for kind in job.kinds]


def manifests(settings: Settings) -> list[Manifest]:
    rules = [*RULES, *(rule for job in all_jobs() for rule in job.reads)]
    rules += [rule for job in enabled_jobs(settings) for rule in job.writes]
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": SYSTEM_NAMESPACE}}
    return [*definitions(), namespace, *account(CONTROLLER_ACCOUNT, rules)]


def account(name: str, rules: Iterable[Rule]) -> list[Manifest]:
    """A service account, and the roles that give it exactly `rules`."""
    local = {"name": name, "namespace": SYSTEM_NAMESPACE}
    found: list[Manifest] = [{"apiVersion": "v1", "kind": "ServiceAccount", "metadata": local}]
    distinct = list(dict.fromkeys(rules))
    for role, meta, own in (("ClusterRole", {"name": name}, False), ("Role", local, True)):
        head = {"apiVersion": f"{_RBAC}/v1", "kind": role, "metadata": meta}
        found.append(head | {"rules": [_rule(rule) for rule in distinct if rule.own_namespace == own]})
        reference = {"apiGroup": _RBAC, "kind": role, "name": name}
        subjects = [{"kind": "ServiceAccount", **local}]
        found.append(head | {"kind": f"{role}Binding", "roleRef": reference, "subjects": subjects})
    return found


def _rule(rule: Rule) -> Manifest:
    names = {"resourceNames": list(rule.names)} if rule.names else {}
    return {"apiGroups": [rule.group], "resources": list(rule.resources), "verbs": list(rule.verbs), **names}
