"""CustomResourceDefinitions, generated from the structs that the controllers decode.

Limits and CEL rules are written on the fields, and a description in a docstring under each:

    count: Annotated[int, Meta(ge=1)]
    spec: Annotated[Spec, rule("self.end > self.start", "end must be after start")]

For an optional struct write `Annotated[Spec | None, rule(...)]`: inside a union msgspec drops the rule.
"""

from dataclasses import dataclass
from typing import Any

import msgspec

from moorage.api.descriptions import describe
from moorage.api.meta import Kind

Manifest = dict[str, Any]

KEPT_BY_HELM = {"helm.sh/resource-policy": "keep"}
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}


def rule(expression: str, message: str, *more: tuple[str, str]) -> msgspec.Meta:
    """One or more CEL rules for a field, each with the message that its refusal gives."""
    rules = [{"rule": cel, "message": text} for cel, text in ((expression, message), *more)]
    return msgspec.Meta(extra_json_schema={"x-kubernetes-validations": rules})


@dataclass(frozen=True)
class Column:
    """A column of `kubectl get`."""

    name: str
    path: str
    type: str = "string"


@dataclass(frozen=True)
class CustomKind:
    kind: Kind[Any]
    columns: tuple[Column, ...] = ()
    short_names: tuple[str, ...] = ()
    scalable: bool = False
    """Whether it has `spec.replicas`, `status.replicas` and `status.selector`, for `kubectl scale`."""
    rules: tuple[tuple[str, str], ...] = ()
    """CEL rules on the whole object, each with its message."""

    def definition(self) -> Manifest:
        kind = self.kind
        (root,), components = msgspec.json.schema_components([kind.struct], ref_template="{name}")
        schema = _structural(root, components)
        schema["properties"] |= {
            "apiVersion": {"type": "string"},
            "kind": {"type": "string"},
            "metadata": {"type": "object"},
        }
        describe(schema, kind.struct)
        schema["required"] = [name for name in schema["required"] if name != "metadata"]
        if self.rules:
            schema |= rule(*self.rules[0], *self.rules[1:]).extra_json_schema or {}
        columns = (*self.columns, Column("Age", ".metadata.creationTimestamp", "date"))
        version = {
            "name": kind.api_version.rpartition("/")[2],
            "served": True,
            "storage": True,
            "schema": {"openAPIV3Schema": schema},
            "subresources": {"status": {}} | ({"scale": _SCALE} if self.scalable else {}),
            "additionalPrinterColumns": [
                {"name": c.name, "type": c.type, "jsonPath": c.path} for c in columns
            ],
        }
        return {
            "apiVersion": "apiextensions.k8s.io/v1",
            "kind": "CustomResourceDefinition",
            "metadata": {"name": f"{kind.plural}.{kind.group}"},
            "spec": {
                "group": kind.group,
                "scope": "Namespaced" if kind.namespaced else "Cluster",
                "names": {
                    "kind": kind.name,
                    "plural": kind.plural,
                    "singular": kind.name.lower(),
                    "shortNames": list(self.short_names),
                    "categories": ["moorage"],
                },
                "versions": [version],
            },
        }


def _structural(schema: Manifest, components: dict[str, Manifest]) -> Manifest:
    """JSON Schema as the API server takes it: no references, no unions, and a type on every node."""
    schema = dict(schema)
    if "$ref" in schema:
        target = components[schema.pop("$ref")]
        return _structural(target | schema, components)
    if "anyOf" in schema:
        options = [option for option in schema.pop("anyOf") if option.get("type") != "null"]
        if len(options) == 1:
            return _structural(options[0] | schema, components)
        if {option.get("type") for option in options} != {"integer", "string"}:
            raise TypeError(f"a CRD cannot express a union of {options}")
        schema["x-kubernetes-int-or-string"] = True
    schema.pop("title", None)
    if not schema.get("default"):
        schema.pop("default", None)
    for bound, limit in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if bound in schema:
            schema[limit], schema[bound] = schema[bound], True
    if "enum" in schema:
        schema.setdefault("type", "string")
    if "properties" in schema:
        schema["properties"] = {k: _structural(v, components) for k, v in schema["properties"].items()}
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), dict):
            schema[key] = _structural(schema[key], components)
    open_object = schema.get("type") == "object" and not {"properties", "additionalProperties"} & set(schema)
    if open_object or not {"type", "x-kubernetes-int-or-string"} & set(schema):
        schema["x-kubernetes-preserve-unknown-fields"] = True
    return schema
