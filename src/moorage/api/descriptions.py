"""The descriptions that `kubectl explain` shows. A field's is the docstring under it.

A field with none has that of its `Meta(description=...)`, or else the docstring of its struct.
"""

import ast
import inspect
import itertools
import sys
from functools import cache
from typing import Any

import msgspec.inspect as shapes

_OF_EVERY_KIND = {
    "apiVersion": "The API group and version of this object.",
    "kind": "The kind of this object.",
    "spec": "What is asked for.",
    "status": "What Moorage has observed. Only Moorage writes it.",
}


def describe(schema: dict[str, Any], struct: type) -> None:
    """Write the descriptions into a kind's structural schema. The API server describes `metadata` itself."""
    _describe(schema, shapes.type_info(struct))
    for name, text in _OF_EVERY_KIND.items():
        if name in schema["properties"]:
            schema["properties"][name].setdefault("description", text)


def _describe(schema: dict[str, Any], shape: shapes.Type) -> None:
    match shape:
        case shapes.Metadata():
            # Inside a union, msgspec drops what is written on a struct.
            if text := (shape.extra_json_schema or {}).get("description"):
                schema["description"] = text
            _describe(schema, shape.type)
        case shapes.UnionType():
            for option in shape.types:
                _describe(schema, option)
        case shapes.CollectionType() if "items" in schema:
            _describe(schema["items"], shape.item_type)
        case shapes.DictType() if isinstance(schema.get("additionalProperties"), dict):
            _describe(schema["additionalProperties"], shape.value_type)
        case shapes.StructType() if "properties" in schema:
            docstrings = _field_docstrings(shape.cls)
            for field in shape.fields:
                part = schema["properties"][field.encode_name]
                _describe(part, field.type)
                if field.name in docstrings:
                    part["description"] = docstrings[field.name]


def _field_docstrings(struct: type) -> dict[str, str]:
    """With the inherited ones. A field that is declared again does not inherit its docstring."""
    found: dict[str, str] = {}
    for base in reversed(struct.__mro__):
        if base.__module__.startswith("moorage."):
            found |= _docstrings_in(base.__module__).get(base.__name__, {})
    return {name: text for name, text in found.items() if text}


@cache
def _docstrings_in(module: str) -> dict[str, dict[str, str]]:
    """By class and field. Python keeps none of them, so they are read from the source."""
    tree = ast.parse(inspect.getsource(sys.modules[module]))
    return {node.name: _docstrings_of(node) for node in tree.body if isinstance(node, ast.ClassDef)}


def _docstrings_of(struct: ast.ClassDef) -> dict[str, str]:
    found = {}
    for statement, following in itertools.pairwise([*struct.body, None]):
        match statement, following:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
            case ast.AnnAssign(target=ast.Name(id=name)), _:
                found[name] = ""
    return found
