"""Turns CEL's text into a tree, with its macros expanded."""

import enum
import re
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from moorage.api.cel.values import SelectorError, Uint
from moorage.errors import quoted

if TYPE_CHECKING:
    import lark

DEEPEST = 100

_GRAMMAR = r"""
?expression: either | either "?" either ":" expression -> conditional
?either: both ("||" both)*
?both: relation ("&&" relation)*
?relation: sum | relation (COMPARISON | IN) sum -> binary
?sum: product | sum (PLUS | MINUS) product -> binary
?product: signed | product FACTOR signed -> binary
?signed: member | (NOT | MINUS) signed -> unary
?member: primary
    | member "." [OPTIONAL] NAME -> select
    | member "." [OPTIONAL] NAME "(" arguments ")" -> method
    | member "[" [OPTIONAL] expression "]" -> index
?primary: "(" expression ")"
    | NAME -> name
    | NAME "(" arguments ")" -> function
    | "[" (item ("," item)* ","?)? "]" -> list_of
    | "{" (entry ("," entry)* ","?)? "}" -> map_of
    | INTEGER -> integer
    | DOUBLE -> double
    | STRING -> string
arguments: (expression ("," expression)*)?
item: [OPTIONAL] expression
entry: [OPTIONAL] expression ":" expression

COMPARISON.1: /[<>=!]=|[<>]/
IN: /in\b/
PLUS: "+"
MINUS: "-"
FACTOR: /[*%]|\/(?!\/)/
NOT: "!"
OPTIONAL: "?"
NAME: /[A-Za-z_][A-Za-z0-9_]*/
INTEGER: /(0x[0-9a-fA-F]+|[0-9]+)[uU]?/
DOUBLE.1: /[0-9]*\.[0-9]+([eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+/
STRING.1: /[bB]?[rR]("{3}[\s\S]*?"{3}|'{3}[\s\S]*?'{3}|"[^"\n]*"|'[^'\n]*')/
    | /[bB]?("{3}(\\.|[^\\])*?"{3}|'{3}(\\.|[^\\])*?'{3})/
    | /[bB]?("(?!"")(\\.|[^\\"\n])*"|'(?!'')(\\.|[^\\'\n])*')/
%ignore /[ \t\r\n\f]+/
%ignore /\/\/[^\n]*/
"""


class Kind(enum.Enum):
    """What a node is. The comments give its `value`, then its `children`."""

    LITERAL = enum.auto()  # the value
    NAME = enum.auto()  # the variable's name
    LOOKUP = enum.auto()  # whether it is optional; the map or list, the key
    HAS = enum.auto()  # nothing; the map, the key
    CALL = enum.auto()  # the function, with a dot before a method's name; the arguments, receiver first
    LOGIC = enum.auto()  # the value that decides: True for ||; the terms
    CONDITIONAL = enum.auto()  # nothing; the condition, the two branches
    LIST = enum.auto()  # whether each item is optional; the items
    MAP = enum.auto()  # whether each entry is optional; keys and values in turn
    BIND = enum.auto()  # the variable's name; its value, the body
    MACRO = enum.auto()  # the macro and its variables' names; what it goes through, its expressions


class Node:
    __slots__ = ("children", "depth", "kind", "value")

    def __init__(self, kind: Kind, value: Any, children: Sequence["Node"] = ()) -> None:
        self.kind = kind
        self.value = value
        self.children = tuple(children)
        self.depth: int = 1 + max((child.depth for child in children), default=0)
        if self.depth > DEEPEST:
            raise SelectorError(f"it is nested more than {DEEPEST} levels deep")


def parse(text: str) -> Node:
    from lark import UnexpectedInput

    try:
        tree: Any = _parser().parse(text)
    except UnexpectedInput as error:
        rest = text[error.pos_in_stream :]
        raise SelectorError(f"it is not valid CEL at line {error.line}, near {quoted(rest, 20)}") from None
    assert isinstance(tree, Node)
    return tree


@cache
def _parser() -> "lark.Lark":
    # Imported here, so that a command that meets no selector does not pay for it.
    import lark

    builder: Any = _Builder()
    return lark.Lark(_GRAMMAR, start="expression", parser="lalr", transformer=builder)


_CONSTANTS = {"true": True, "false": False, "null": None}
_NAMESPACES = ("optional", "sets")
# For each macro and number of arguments, how many of them name variables.
_MACROS = {
    **{(name, 2): 1 for name in ("all", "exists", "exists_one", "filter", "map", "optMap", "optFlatMap")},
    **{(name, 3): 2 for name in ("all", "exists", "exists_one", "existsOne")},
    **{(name, count): 2 for name in ("transformList", "transformMap") for count in (3, 4)},
    ("map", 3): 1,
}


class _Builder:
    """The parser calls the method that is named after each rule, with the rule's parts."""

    def conditional(self, parts: list[Node]) -> Node:
        return Node(Kind.CONDITIONAL, None, parts)

    def either(self, terms: list[Node]) -> Node:
        return terms[0] if len(terms) == 1 else Node(Kind.LOGIC, True, terms)

    def both(self, terms: list[Node]) -> Node:
        return terms[0] if len(terms) == 1 else Node(Kind.LOGIC, False, terms)

    def binary(self, parts: list[Any]) -> Node:
        left, operator, right = parts
        return Node(Kind.CALL, str(operator), [left, right])

    def unary(self, parts: list[Any]) -> Node:
        operator, operand = parts
        return Node(Kind.CALL, str(operator), [operand])

    def select(self, parts: list[Any]) -> Node:
        target, optional, field = parts
        return Node(Kind.LOOKUP, bool(optional), [target, Node(Kind.LITERAL, str(field))])

    def index(self, parts: list[Any]) -> Node:
        target, optional, key = parts
        return Node(Kind.LOOKUP, bool(optional), [target, key])

    def method(self, parts: list[Any]) -> Node:
        target, optional, name, arguments = parts
        if optional:
            raise SelectorError(f'it is not valid CEL: ".?" cannot call {quoted(name)}')
        namespace = target.value if target.kind is Kind.NAME else None
        if namespace == "cel" and name == "bind" and len(arguments) == 3:
            return Node(Kind.BIND, _variable(arguments[0]), arguments[1:])
        if namespace in _NAMESPACES:
            return Node(Kind.CALL, f"{namespace}.{name}", arguments)
        count = _MACROS.get((name, len(arguments)))
        if count is None:
            return Node(Kind.CALL, f".{name}", [target, *arguments])
        variables = tuple(_variable(argument) for argument in arguments[:count])
        return Node(Kind.MACRO, (str(name), variables), [target, *arguments[count:]])

    def function(self, parts: list[Any]) -> Node:
        name, arguments = parts
        if name != "has":
            return Node(Kind.CALL, str(name), arguments)
        if len(arguments) != 1 or arguments[0].kind is not Kind.LOOKUP:
            raise SelectorError("has() takes one field, as in has(a.b)")
        return Node(Kind.HAS, None, arguments[0].children)

    def name(self, parts: list[str]) -> Node:
        name = str(parts[0])
        return Node(Kind.LITERAL, _CONSTANTS[name]) if name in _CONSTANTS else Node(Kind.NAME, name)

    def list_of(self, items: list[Any]) -> Node:
        optional = [bool(mark) for mark, _ in items]
        nodes = [node for _, node in items]
        if not any(optional) and all(node.kind is Kind.LITERAL for node in nodes):
            return Node(Kind.LITERAL, tuple(node.value for node in nodes), nodes)
        return Node(Kind.LIST, optional, nodes)

    def map_of(self, entries: list[Any]) -> Node:
        optional = [bool(mark) for mark, _, _ in entries]
        return Node(Kind.MAP, optional, [node for _, *pair in entries for node in pair])

    def integer(self, parts: list[str]) -> Node:
        digits = parts[0].rstrip("uU")
        is_unsigned = digits != parts[0]
        # 2**63 may follow a minus sign.
        largest = 2**64 - 1 if is_unsigned else 2**63
        number = int(digits, 16 if "x" in digits else 10) if len(digits) < 100 else None
        if number is None or number > largest:
            raise SelectorError(f"the number {quoted(digits)} is too large")
        return Node(Kind.LITERAL, Uint(number) if is_unsigned else number)

    def double(self, parts: list[str]) -> Node:
        return Node(Kind.LITERAL, float(parts[0]))

    def string(self, parts: list[str]) -> Node:
        return Node(Kind.LITERAL, _unquote(parts[0]))

    def arguments(self, parts: list[Any]) -> list[Any]:
        return parts

    item = entry = arguments


def _variable(node: Node) -> str:
    if node.kind is not Kind.NAME:
        raise SelectorError("a macro's variable must be a simple name")
    return str(node.value)


_ESCAPE = re.compile(r"\\([xX][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|[0-3][0-7]{2}|.)", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\?\"'`", "\a\b\f\n\r\t\v\\?\"'`", strict=True))


def _unquote(literal: str) -> str | bytes:
    body = literal.lstrip("bBrR")
    prefix = literal.removesuffix(body).lower()
    quotes = 3 if body.startswith(('"""', "'''")) else 1
    text = body[quotes:-quotes]
    try:
        if "b" in prefix:
            # In bytes an escape stands for one byte, so work on one character for each.
            text = text.encode().decode("latin-1")
        if "r" not in prefix:
            text = _ESCAPE.sub(_unescape, text)
        return text.encode("latin-1") if "b" in prefix else text.encode().decode()
    except (ValueError, KeyError, OverflowError):
        raise SelectorError(f"the string {quoted(body[quotes:-quotes])} has an invalid escape") from None


def _unescape(match: re.Match[str]) -> str:
    code = match[1]
    if len(code) == 1:
        return _ESCAPED[code]
    return chr(int(code, 8) if code[0].isdigit() else int(code[1:], 16))
