import json

import msgspec.inspect as shapes
import pytest

from moorage.controller.components import all_components

KINDS = [kind for job in all_components() for kind in job.kinds]


def written_rules(shape, seen):
    if id(shape) in seen:
        return
    seen.add(id(shape))
    if isinstance(shape, shapes.Metadata):
        yield from (shape.extra_json_schema or {}).get("x-kubernetes-validations", ())
    inner = [getattr(shape, name, None) for name in ("type", "item_type", "value_type")]
    inner += [*getattr(shape, "types", ()), *(field.type for field in getattr(shape, "fields", ()))]
    for part in filter(None, inner):
        yield from written_rules(part, seen)


@pytest.mark.parametrize("custom", KINDS, ids=lambda custom: custom.kind.name)
def test_every_rule_written_on_a_type_reaches_its_definition(custom):
    definition = json.dumps(custom.definition())

    lost = [
        r
        for r in written_rules(shapes.type_info(custom.kind.struct), set())
        if json.dumps(r) not in definition
    ]

    assert lost == []


def undescribed(schema, path):
    for name, field in schema.get("properties", {}).items():
        if not field.get("description"):
            yield f"{path}.{name}"
        yield from undescribed(field, f"{path}.{name}")
    for inner in (schema.get("items"), schema.get("additionalProperties")):
        if isinstance(inner, dict):
            yield from undescribed(inner, path)


@pytest.mark.parametrize("custom", KINDS, ids=lambda custom: custom.kind.name)
def test_kubectl_explain_describes_the_kind_and_each_of_its_fields(custom):
    schema = custom.definition()["spec"]["versions"][0]["schema"]["openAPIV3Schema"]

    assert schema.get("description"), "give its struct a docstring"
    # The API server refuses a description of the metadata, and adds its own.
    assert list(undescribed(schema, "")) == [".metadata"], "write a docstring under the field"
