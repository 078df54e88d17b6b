"""Runs a tree, and counts what that costs.

Each node costs 1, and each value that is built or passed to a function costs its `weight`. Work is charged
before it is done, so no step can take long or make a huge value.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from moorage.api.cel import functions, patterns
from moorage.api.cel.syntax import Kind, Node
from moorage.api.cel.values import (
    NUMBERS,
    Domains,
    EvaluationError,
    Optional,
    SelectorError,
    has_key,
    type_name,
    weight,
)
from moorage.errors import quoted

# Kubernetes allows 1,000,000 of its own units, which in Python would take over a second for each device.
COSTLIEST = 10_000

Scope = dict[str, Any]


@dataclass(slots=True)
class Budget:
    """The cost that many evaluations may have together, such as all those for one pod."""

    left: int


class Evaluation:
    """One run of one expression."""

    def __init__(self) -> None:
        self.cost = 0

    def run(self, node: Node, scope: Scope) -> Any:
        self._charge(1)
        match node.kind:
            case Kind.LITERAL:
                return node.value
            case Kind.LOOKUP:
                return self._lookup(node, scope, optional=node.value)
            case Kind.NAME:
                return self._variable(node.value, scope)
            case Kind.CALL:
                return self._call(node, scope)
            case Kind.LOGIC:
                return self._decide(node.value, ((term, scope) for term in node.children))
            case Kind.HAS:
                return self._lookup(node, scope, optional=True).present
            case Kind.CONDITIONAL:
                condition, then, otherwise = node.children
                return self.run(then if self._test(condition, scope) else otherwise, scope)
            case Kind.BIND:
                value, body = node.children
                return self.run(body, scope | {node.value: self._attempt(value, scope)})
            case Kind.LIST:
                return self._list(node, scope)
            case Kind.MAP:
                return self._map(node, scope)
            case Kind.MACRO:
                return self._macro(node, scope)

    def _charge(self, cost: int) -> None:
        self.cost += cost
        if self.cost > COSTLIEST:
            raise SelectorError(f"it costs more than {COSTLIEST:,} steps for one device. Use fewer loops")

    def _stored(self, node: Node, scope: Scope) -> Any:
        """A value that goes into a list or a map."""
        value = self.run(node, scope)
        self._charge(weight(value))
        return value

    def _attempt(self, node: Node, scope: Scope) -> Any:
        """The value or the error. A variable whose value failed does no harm unless it is used."""
        try:
            return self.run(node, scope)
        except EvaluationError as error:
            return error

    def _variable(self, name: str, scope: Scope) -> Any:
        value = scope[name]
        if isinstance(value, EvaluationError):
            raise EvaluationError(str(value))
        return value

    def _test(self, node: Node, scope: Scope) -> bool:
        value = self.run(node, scope)
        if not isinstance(value, bool):
            raise EvaluationError(f"a condition is a {type_name(value)}, not a bool")
        return value

    def _decide(self, decisive: bool, terms: Iterable[tuple[Node, Scope]]) -> bool:
        """A term that decides the result outweighs an error in any other, before it or after."""
        failure = None
        for term, scope in terms:
            try:
                if self._test(term, scope) is decisive:
                    return decisive
            except EvaluationError as error:
                failure = failure or error
        if failure:
            raise failure
        return not decisive

    def _lookup(self, node: Node, scope: Scope, *, optional: bool) -> Any:
        target = self.run(node.children[0], scope)
        if isinstance(target, Optional):
            if not target.present:
                return target
            target = target.value
            optional = True
        key = self.run(node.children[1], scope)
        if isinstance(target, dict) and not isinstance(key, str):
            self._charge(len(target))
        found = _find(target, key)
        if optional:
            return found
        if found.present:
            return found.value
        shown = quoted(key) if isinstance(key, str) else key if type(key) in NUMBERS else type_name(key)
        if isinstance(target, dict):
            raise EvaluationError(
                f"no such key: {shown}. Check its name and domain, or test for it with has()"
            )
        raise EvaluationError(f"a {type_name(target)} has no item {shown}")

    def _call(self, node: Node, scope: Scope) -> Any:
        name = node.value
        arguments: list[Any] = []
        for child in node.children:
            argument = self.run(child, scope)
            if name in (".or", ".orValue") and not arguments and _is_present(argument):
                return argument if name == ".or" else argument.value
            arguments.append(argument)
            self._charge(weight(argument))
        if name in functions.QUADRATIC:
            self._charge(math.prod(map(weight, arguments)))
        if name in functions.SEARCHES:
            self._charge_search(name, *arguments)
        result = functions.call(name, arguments)
        self._charge(weight(result))
        return result

    def _charge_search(self, name: str, text: Any = None, pattern: Any = None, *_: Any) -> None:
        if isinstance(text, str) and isinstance(pattern, str):
            self._charge(patterns.cost_to_compile(pattern))
            searches = 1 + len(text) // 4 if name == ".findAll" else 1
            self._charge(searches * patterns.cost_to_search(text, pattern))

    def _list(self, node: Node, scope: Scope) -> tuple[Any, ...]:
        items = []
        for optional, child in zip(node.value, node.children, strict=True):
            items += _values(self._stored(child, scope), optional)
        return tuple(items)

    def _map(self, node: Node, scope: Scope) -> dict[Any, Any]:
        entries = {}
        for optional, key_node, child in zip(
            node.value, node.children[::2], node.children[1::2], strict=True
        ):
            key = self._stored(key_node, scope)
            if not isinstance(key, str | int):
                raise EvaluationError(f"a {type_name(key)} cannot be a map's key")
            for value in _values(self._stored(child, scope), optional):
                entries[key] = value
        return entries

    def _macro(self, node: Node, scope: Scope) -> Any:
        macro, variables = node.value
        source, *conditions, body = node.children
        target = self.run(source, scope)
        if macro in ("optMap", "optFlatMap"):
            for value in _values(target, optional=True):
                result = self._stored(body, scope | {variables[0]: value})
                return Optional(True, result) if macro == "optMap" else result
            return target
        scopes = _iterations(target, variables, scope)
        match macro:
            case "all" | "exists":
                return self._decide(macro == "exists", ((body, inner) for inner in scopes))
            case "exists_one" | "existsOne":
                return sum(self._test(body, inner) for inner in scopes) == 1
            case "filter":
                return tuple(inner[variables[0]] for inner in scopes if self._test(body, inner))
        chosen = (inner for inner in scopes if all(self._test(test, inner) for test in conditions))
        if macro == "transformMap":
            return {inner[variables[0]]: self._stored(body, inner) for inner in chosen}
        return tuple(self._stored(body, inner) for inner in chosen)


def _find(target: Any, key: Any) -> Optional:
    if isinstance(target, dict) and has_key(target, key):
        return Optional(True, target[key])
    if isinstance(target, Domains):
        return Optional(True, {})
    if isinstance(target, tuple) and type(key) in NUMBERS and 0 <= key < len(target) and key == int(key):
        return Optional(True, target[int(key)])
    return Optional()


def _is_present(value: Any) -> bool:
    return isinstance(value, Optional) and value.present


def _values(value: Any, optional: bool) -> list[Any]:
    """The value itself, or what an optional holds."""
    if not optional:
        return [value]
    if not isinstance(value, Optional):
        raise EvaluationError(f"a {type_name(value)} is not an optional")
    return [value.value] if value.present else []


def _iterations(target: Any, variables: tuple[str, ...], scope: Scope) -> Iterator[Scope]:
    """One variable takes a list's items or a map's keys. Two take the index or key, and the value."""
    if not isinstance(target, tuple | dict):
        raise EvaluationError(f"a {type_name(target)} is not a list or a map")
    if len(variables) == 1:
        return (scope | {variables[0]: item} for item in target)
    pairs = target.items() if isinstance(target, dict) else enumerate(target)
    return (scope | dict(zip(variables, pair, strict=True)) for pair in pairs)
