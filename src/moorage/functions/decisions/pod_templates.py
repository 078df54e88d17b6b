"""Merges an author's `template` into a pod, as kubectl's strategic merge would. Pure."""

from typing import Any

import msgspec

from moorage.api.crd import Manifest
from moorage.api.v1alpha1.functions import PodTemplate
from moorage.api.v1alpha1.instances import FUNCTION_ID, INSTANCE, SERVES_IF, SERVES_ON, VERSION_ID
from moorage.api.v1alpha1.routing import BURST, NEBULA_ENABLED
from moorage.errors import InputError, quoted

MAIN = "main"

_MERGE_KEYS = {
    "containers": "name",
    "initContainers": "name",
    "env": "name",
    "volumes": "name",
    "imagePullSecrets": "name",
    "schedulingGates": "name",
    "resourceClaims": "name",
    "volumeMounts": "mountPath",
    "volumeDevices": "devicePath",
    "ports": "containerPort",
    "hostAliases": "ip",
    "topologySpreadConstraints": "topologyKey",
}
"""The lists of a pod whose entries are matched by a field. Any other list is replaced whole."""
_MAPS_OF_TEXT = (".labels", ".annotations", ".nodeSelector", ".matchLabels", ".volumeAttributes", ".options")
"""Their keys are the author's own, and may be any of those words."""
_DIRECTIVE = "$patch"
_RESERVED = (INSTANCE, FUNCTION_ID, VERSION_ID, SERVES_ON, SERVES_IF, BURST, NEBULA_ENABLED)
_PROBE_HANDLERS = {"exec", "grpc", "httpGet", "tcpSocket"}


def with_template(pod: Manifest, template: PodTemplate | None) -> Manifest:
    """Raises InputError for a template that cannot be merged, or that would hide the pod from Moorage."""
    if template is None:
        return pod
    result: Manifest = strategic_merge(pod, msgspec.to_builtins(template), "template")
    _check_reserved(pod["metadata"], result["metadata"], template)
    spec = result.get("spec", {})
    main = _main(spec)
    if main is None:
        raise InputError(f"template.spec.containers: the container {MAIN} cannot be removed")
    if spec.get("restartPolicy", "Always") != pod["spec"].get("restartPolicy", "Always"):
        raise InputError("template.spec.restartPolicy: a function always restarts, and a task never does")
    # A probe can have only one handler, so the author's takes the place of the built-in one.
    written = (_main(template.spec) or {}).get("readinessProbe")
    if isinstance(written, dict) and _PROBE_HANDLERS & written.keys():
        for handler in _PROBE_HANDLERS - written.keys():
            main.get("readinessProbe", {}).pop(handler, None)
    return result


def _check_reserved(before: Manifest, after: Manifest, template: PodTemplate) -> None:
    """The result is judged too, since a directive removes a name without naming it."""
    for field in ("labels", "annotations"):
        for name in _RESERVED:
            if name in getattr(template.metadata, field):
                raise InputError(f"template.metadata: {name} is set by Moorage")
            if after[field].get(name) != before[field].get(name):
                raise InputError(
                    f"template.metadata.{field}: {name} is set by Moorage, and cannot be removed"
                )


def _main(spec: Manifest) -> Manifest | None:
    return next((one for one in spec.get("containers") or () if one.get("name") == MAIN), None)


def strategic_merge(old: Any, patch: Any, path: str) -> Any:
    """`path` says where `patch` was written, for errors. Neither argument is changed."""
    if not isinstance(patch, dict):
        return patch
    if patch.get(_DIRECTIVE) == "delete":
        return {}
    is_replaced = patch.get(_DIRECTIVE) == "replace" or not isinstance(old, dict)
    result = {} if is_replaced else dict(old)
    for name, value in patch.items():
        if name == _DIRECTIVE and value == "replace":
            continue
        if name.startswith("$"):
            raise InputError(f"{path}: {quoted(name)} is not supported. Use $patch: delete or replace.")
        if value is None:
            result.pop(name, None)
        elif name in _MERGE_KEYS and not path.endswith(_MAPS_OF_TEXT):
            result[name] = _merge_list(result.get(name, []), value, _MERGE_KEYS[name], f"{path}.{name}")
        else:
            result[name] = strategic_merge(result.get(name), value, f"{path}.{name}")
    return result


def _merge_list(old: list[Manifest], patch: Any, key: str, path: str) -> list[Manifest]:
    """New entries go last, so that an author's init container finds the downloads done."""
    if not isinstance(patch, list):
        raise InputError(f"{path} must be a list")
    replacing = {_DIRECTIVE: "replace"}
    result = [] if replacing in patch else list(old)
    built_in = {entry[key] for entry in result}
    for index, entry in enumerate(patch):
        if entry == replacing:
            continue
        where = f"{path}[{index}]"
        if not (isinstance(entry, dict) and isinstance(entry.get(key), str | int)):
            raise InputError(f"{where} needs a {key}")
        if entry.get(_DIRECTIVE) == "delete":
            result = [other for other in result if other[key] != entry[key]]
        elif entry[key] in built_in:
            result = [strategic_merge(one, entry, where) if one[key] == entry[key] else one for one in result]
        else:
            result.append(strategic_merge(None, entry, where))
    return result
