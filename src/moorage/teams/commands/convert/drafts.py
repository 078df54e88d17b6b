"""Reading another system's spec, and writing the Team."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar

import msgspec

from moorage.api import quantity
from moorage.api.conversion import group_and_kind, rewritten, unread_fields
from moorage.api.crd import Manifest
from moorage.api.v1alpha1.teams import TEAMS, TeamSpec
from moorage.errors import InputError, quoted

S = TypeVar("S")

Amount = int | float | str
"""A Kubernetes quantity, as YAML gives it."""

_NAMESPACE = re.compile("[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")


def name_of(manifest: Manifest) -> str:
    name: str = manifest["metadata"]["name"]
    return name


def all_of(manifests: Sequence[Manifest], group: str, kind: str) -> list[Manifest]:
    return [manifest for manifest in manifests if group_and_kind(manifest) == (group, kind)]


def read_spec(manifest: Manifest, shape: type[S]) -> S:
    try:
        return msgspec.convert(manifest.get("spec") or {}, shape)
    except msgspec.ValidationError as error:
        where = f"of {manifest['kind']} {quoted(name_of(manifest))}"
        raise InputError(f"{str(error).replace('`$', '`spec')} {where}") from error


def left_out(manifest: Manifest, spec: object, reasons: Mapping[str, str]) -> Iterator[str]:
    """A note for each field that is set, and that `spec` has no place for. `reasons` are by field name."""
    for path, value in unread_fields(manifest.get("spec") or {}, spec, "spec"):
        if value not in (None, "", {}, []):
            why = reasons.get(path.rpartition(".")[2], "it has no counterpart")
            yield f"{path} is left out: {why}"


def is_gpu(resource: str) -> bool:
    return resource.endswith("/gpu")


def number(amount: Amount, field: str) -> float:
    try:
        value = float(quantity.parse(str(amount)))
    except InputError as error:
        raise InputError(f"{field}: {error}") from error
    if value < 0:
        raise InputError(f"{field}: it is below 0")
    return value


def plain(value: float) -> int | float:
    return int(value) if value == int(value) else value


def own_namespace(manifest: Manifest, how_it_was_named: str) -> tuple[list[str], str]:
    """For a queue that work names for itself: the namespaces to give its Team, and a note of that."""
    name = name_of(manifest)
    rule = f"a pod's namespace decides its team, and not {how_it_was_named}"
    if _NAMESPACE.fullmatch(name):
        return [name], f"{rule}. The Team has the namespace {name}: check spec.namespaces"
    return [], f"{rule}. Fill in spec.namespaces"


def team(source: Manifest, spec: Manifest) -> Manifest:
    """Fields that are None or empty are left out. Raises InputError for what no Team could have."""
    spec = {field: value for field, value in spec.items() if value not in (None, "", {}, [])}
    try:
        msgspec.convert(spec, TeamSpec)
    except msgspec.ValidationError as error:
        raise InputError(f"its Team would not be valid: {str(error).replace('`$', '`spec')}") from error
    return rewritten(source, TEAMS, spec)
