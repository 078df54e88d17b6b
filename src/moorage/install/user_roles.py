"""The ClusterRoles that add Moorage's kinds to Kubernetes' own roles view, edit and admin."""

from collections.abc import Iterable
from typing import Any

from moorage.api.crd import Manifest
from moorage.api.meta import Kind
from moorage.controller.components import all_components
from moorage.runtime.manifest_builders import RBAC, manifest
from moorage.runtime.template import Template, When

_READ = ["get", "list", "watch"]
_WRITE = [*_READ, "create", "update", "patch", "delete", "deletecollection"]


def user_roles() -> list[Template]:
    """Kubernetes adds view to edit, and edit to admin, by itself."""
    viewed = [kind for component in all_components() for kind in component.for_viewers]
    edited = [kind for component in all_components() for kind in component.for_editors]
    roles = (_role("view", viewed, _READ), _role("edit", edited, _WRITE))
    return [When("install.userRoles !install.shadow", role) for role in roles]


def _role(built_in: str, kinds: Iterable[Kind[Any]], verbs: list[str]) -> Manifest:
    plurals: dict[str, list[str]] = {}
    for kind in kinds:
        plurals.setdefault(kind.group, []).append(kind.plural)
    rules = [{"apiGroups": [group], "resources": names, "verbs": verbs} for group, names in plurals.items()]
    labels = {f"{RBAC}/aggregate-to-{built_in}": "true"}
    name = f"moorage-{built_in}"
    return manifest(f"{RBAC}/v1", "ClusterRole", name, local=False, metadata={"labels": labels}, rules=rules)
