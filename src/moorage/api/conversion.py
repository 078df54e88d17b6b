"""Rewrites the manifests of the systems that Moorage replaces. Each component brings its own converters."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import msgspec

from moorage.api.crd import Manifest
from moorage.api.meta import Kind, T
from moorage.errors import InputError, quoted

_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"


class Converter(NamedTuple):
    """`convert` yields what replaces a manifest, and any strings as notes for the user.

    It raises InputError, naming the field, for what it can neither carry over nor safely leave out.
    """

    group: str
    kind: str
    convert: Callable[[Manifest], Iterable[Manifest | str]]


class JointConverter(NamedTuple):
    """A Converter for a kind whose meaning depends on other objects. It is also given all that were read.

    Other kinds of its group pass through, since Moorage or the other system may still use them.
    """

    group: str
    kind: str
    convert: Callable[[Manifest, Sequence[Manifest]], Iterable[Manifest | str]]


def group_and_kind(manifest: Manifest) -> tuple[str, str]:
    return manifest["apiVersion"].rpartition("/")[0], manifest["kind"]


def rewritten(source: Manifest, kind: Kind[T], spec: Manifest) -> Manifest:
    """An object of `kind` with the name, labels and annotations of `source`, and nothing a server set."""
    old = source["metadata"]
    kept = ("name", "namespace", "labels") if kind.namespaced else ("name", "labels")
    meta = {key: old[key] for key in kept if old.get(key)}
    if notes := {key: text for key, text in (old.get("annotations") or {}).items() if key != _LAST_APPLIED}:
        meta["annotations"] = notes
    return {"apiVersion": kind.api_version, "kind": kind.name, "metadata": meta, "spec": spec}


def unread_fields(written: object, read: object, path: str) -> Iterator[tuple[str, object]]:
    """The path and value of each field that was written, and that decoding it into `read` dropped."""
    if isinstance(read, msgspec.Struct):
        read = {field.encode_name: getattr(read, field.name) for field in msgspec.structs.fields(read)}
    if isinstance(written, dict) and isinstance(read, dict):
        for key, value in written.items():
            inner = f"{path}.{key}"
            yield from unread_fields(value, read[key], inner) if key in read else [(inner, value)]
    elif isinstance(written, list) and isinstance(read, list | tuple):
        for index, (value, its) in enumerate(zip(written, read, strict=True)):
            yield from unread_fields(value, its, f"{path}[{index}]")


def convert_all(
    documents: Iterable[object], converters: Sequence[Converter | JointConverter]
) -> Iterator[Manifest | str]:
    """Objects of a group that no converter knows pass through unchanged."""
    by_kind = {(converter.group, converter.kind): converter for converter in converters}
    numbered = enumerate(documents, 1)
    manifests = [one for number, document in numbered for one in _objects(document, f"document {number}")]
    for manifest in manifests:
        group, kind = group_and_kind(manifest)
        subject = f"{kind} {quoted(manifest['metadata']['name'])}"
        if converter := by_kind.get((group, kind)):
            try:
                parts = list(_converted(converter, manifest, manifests))
            except InputError as error:
                raise InputError(f"{subject}: {error}") from error
            yield from (f"{subject}: {part}" if isinstance(part, str) else part for part in parts)
        elif known := sorted(
            one.kind for one in converters if one.group == group and isinstance(one, Converter)
        ):
            raise InputError(f"{subject} has no counterpart. Of {group}, convert: {', '.join(known)}.")
        else:
            yield manifest


def _converted(
    converter: Converter | JointConverter, manifest: Manifest, manifests: Sequence[Manifest]
) -> Iterable[Manifest | str]:
    if isinstance(converter, JointConverter):
        return converter.convert(manifest, manifests)
    return converter.convert(manifest)


def _objects(document: object, where: str) -> Iterator[Manifest]:
    if document is None:
        return
    if not isinstance(document, dict):
        raise InputError(f"{where} is not a Kubernetes object")
    for field in ("apiVersion", "kind"):
        if not isinstance(document.get(field), str):
            raise InputError(f"{where} has no {field}")
    if document["kind"].endswith("List") and isinstance(document.get("items"), list):
        for index, item in enumerate(document["items"]):
            yield from _objects(item, f"{where}, items[{index}]")
        return
    meta = document.get("metadata")
    if not isinstance(meta, dict) or not isinstance(meta.get("name"), str):
        raise InputError(f"{where} has no metadata.name")
    for field, value in (("spec", document.get("spec")), ("metadata.annotations", meta.get("annotations"))):
        if not isinstance(value, dict | None):
            raise InputError(f"{where}: {field} is not a mapping")
    yield document
