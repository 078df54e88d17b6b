"""Which attributes and capacities an expression can depend on."""

from collections.abc import Iterator, Mapping

from moorage.api.cel.syntax import Kind, Node

# The keys that lead from `device` to a value, such as ("attributes", DOMAIN, NAME).
Path = tuple[str, ...]
# The variables that stand for a part of the device. Others are None.
Scope = Mapping[str, Path | None]

_OWN_DOMAIN = "<the driver's>"


def names_read(tree: Node) -> frozenset[str] | None:
    """Each is `DOMAIN/NAME`, or `NAME` in the driver's domain. None if the expression may read any."""
    names = set()
    for path in _paths(tree, {"device": ()}):
        if path in (("driver",), ("allowMultipleAllocations",)):
            continue
        if len(path) < 3:
            return None
        _, domain, name, *_ = path
        names.add(name if domain == _OWN_DOMAIN else f"{domain}/{name}")
    return frozenset(names)


def _paths(node: Node, scope: Scope) -> Iterator[Path]:
    """The parts of the device that are used whole."""
    path = _path(node, scope)
    if path is None and node.kind is Kind.HAS:
        path = _step(node.children[0], node.children[1], scope)
    if path is None and node.kind is Kind.CALL and node.value == "in":
        path = _step(node.children[1], node.children[0], scope)
    if path is not None:
        yield path
    elif node.kind is Kind.BIND:
        value, body = node.children
        alias = _path(value, scope)
        if alias is None:
            yield from _paths(value, scope)
        yield from _paths(body, {**scope, node.value: alias})
    elif node.kind is Kind.MACRO:
        yield from _paths(node.children[0], scope)
        inner = {**scope, **dict.fromkeys(node.value[1])}
        for child in node.children[1:]:
            yield from _paths(child, inner)
    else:
        for child in node.children:
            yield from _paths(child, scope)


def _path(node: Node, scope: Scope) -> Path | None:
    if node.kind is Kind.NAME:
        return scope.get(node.value)
    if node.kind is Kind.LOOKUP:
        return _step(node.children[0], node.children[1], scope)
    return None


def _step(target: Node, key: Node, scope: Scope) -> Path | None:
    start = _path(target, scope)
    if start is None:
        return None
    if key.kind is Kind.LITERAL and isinstance(key.value, str) and key.value != _OWN_DOMAIN:
        return (*start, key.value)
    if len(start) == 1 and _path(key, scope) == ("driver",):
        return (*start, _OWN_DOMAIN)
    return None
