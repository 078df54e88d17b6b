"""CEL's operators and functions, with Kubernetes' additions, by name and by the types of their arguments."""

import math
import operator
import re
import string
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import lru_cache, partial, reduce
from itertools import pairwise
from typing import Any

from moorage.api import quantity
from moorage.api.cel import patterns
from moorage.api.cel.values import (
    NUMBERS,
    EvaluationError,
    Optional,
    Quantity,
    TypeName,
    Uint,
    Version,
    equal,
    has_key,
    signed,
    type_name,
    unsigned,
)
from moorage.errors import quoted

Function = Callable[..., Any]

# A method's name begins with a dot, and its receiver is its first argument. `object` stands for any type.
OVERLOADS: dict[str, list[tuple[tuple[type, ...], Function]]] = {}
# The work of these grows with the product of their arguments' sizes, and that of the others with the sum.
QUADRATIC = {".replace", ".join", "sets.contains", "sets.equivalent", "sets.intersects"}
SEARCHES = {"matches", ".matches", ".find", ".findAll"}


def call(name: str, arguments: Sequence[Any]) -> Any:
    function = _overload(name, tuple(map(type, arguments)))
    if function is None:
        types = " and ".join(map(type_name, arguments))
        raise EvaluationError(f"{quoted(name.lstrip('.'))} does not apply to {types or 'no arguments'}")
    try:
        return function(*arguments)
    except ZeroDivisionError:
        raise EvaluationError("it divides by zero") from None
    except (ValueError, OverflowError):
        raise EvaluationError(f"{name.lstrip('.')}() cannot take {quoted(str(arguments[0]))}") from None


@lru_cache(maxsize=1024)
def _overload(name: str, types: tuple[type, ...]) -> Function | None:
    types = tuple(dict if issubclass(each, dict) else each for each in types)
    for signature, function in OVERLOADS[name]:
        if len(signature) != len(types):
            continue
        if all(wanted in (object, given) for wanted, given in zip(signature, types, strict=True)):
            return function
    return None


def _define(name: str, function: Function, *signatures: tuple[type, ...]) -> None:
    OVERLOADS.setdefault(name, []).extend((signature, function) for signature in signatures)


def _then(first: Function, second: Function) -> Function:
    return lambda *arguments: second(first(*arguments))


# Comparisons.


def _equals(left: Any, right: Any) -> bool:
    # Kubernetes fails this only for `==`, and only with the quantity or version on the left.
    if isinstance(left, Quantity | Version) and type(right) not in (type(left), type(None)):
        kind = type_name(left)
        raise EvaluationError(f"a {kind} cannot be compared with a {type_name(right)}. Write {kind}(...)")
    return equal(left, right)


def _is_in(item: Any, items: tuple[Any, ...]) -> bool:
    if type(item) is str:
        return item in items
    # Kubernetes cannot look for a version among strings either.
    compare = _equals if type(item) is Version else equal
    return any(compare(item, other) for other in items)


_ORDERED: list[tuple[type, ...]] = [(left, right) for left in NUMBERS for right in NUMBERS]
_ORDERED += [(str, str), (bytes, bytes), (bool, bool)]
_define("==", _equals, (object, object))
_define("!=", _then(equal, operator.not_), (object, object))
_define("<", operator.lt, *_ORDERED)
_define("<=", operator.le, *_ORDERED)
_define(">", operator.gt, *_ORDERED)
_define(">=", operator.ge, *_ORDERED)
_define("!", operator.not_, (bool,))
_define("in", _is_in, (object, tuple))
_define("in", lambda key, mapping: has_key(mapping, key), (object, dict))

# Arithmetic.


def _quotient(left: int, right: int) -> int:
    return math.trunc(Fraction(left, right))


def _remainder(left: int, right: int) -> int:
    return left - right * _quotient(left, right)


def _divide_doubles(left: float, right: float) -> float:
    return left / right if right else left * math.copysign(math.inf, right)


for _name, _function in (
    ("+", operator.add),
    ("-", operator.sub),
    ("*", operator.mul),
    ("/", _quotient),
    ("%", _remainder),
):
    _define(_name, _then(_function, signed), (int, int))
    _define(_name, _then(_function, unsigned), (Uint, Uint))
_define("+", operator.add, (float, float), (str, str), (bytes, bytes), (tuple, tuple))
_define("-", operator.sub, (float, float))
_define("*", operator.mul, (float, float))
_define("/", _divide_doubles, (float, float))
_define("-", _then(operator.neg, signed), (int,))
_define("-", operator.neg, (float,))

# Conversions.


def _parse_integer(text: str) -> int:
    if not re.fullmatch("[+-]?[0-9]+", text):
        raise ValueError
    return int(text)


def _parse_double(text: str) -> float:
    if text != text.strip() or not text.isascii():
        raise ValueError
    return float(text)


def _parse_bool(text: str) -> bool:
    if text in ("1", "t", "T", "true", "True", "TRUE"):
        return True
    if text in ("0", "f", "F", "false", "False", "FALSE"):
        return False
    raise ValueError


_define("int", _then(int, signed), (int,), (Uint,), (float,))
_define("int", _then(_parse_integer, signed), (str,))
_define("uint", _then(int, unsigned), (int,), (Uint,), (float,))
_define("uint", _then(_parse_integer, unsigned), (str,))
_define("double", float, (int,), (Uint,), (float,))
_define("double", _parse_double, (str,))
_define("bool", bool, (bool,))
_define("bool", _parse_bool, (str,))
_define("string", str, (str,), (int,), (Uint,))
_define("string", lambda value: str(value).lower().removesuffix(".0"), (bool,), (float,))
_define("string", bytes.decode, (bytes,))
_define("bytes", bytes, (bytes,))
_define("bytes", str.encode, (str,))
_define("dyn", lambda value: value, (object,))
_define("type", _then(type_name, TypeName), (object,))

# Strings.


def _offset(text: str, index: int) -> int:
    if not 0 <= index <= len(text):
        raise EvaluationError(f"index {index} is outside {quoted(text)}")
    return index


def _substring(text: str, start: int, end: int | None = None) -> str:
    end = len(text) if end is None else _offset(text, end)
    return text[_offset(text[:end], start) : end]


def _split(text: str, separator: str, limit: int = -1) -> tuple[str, ...]:
    if limit == 0:
        return ()
    if separator:
        return tuple(text.split(separator, max(limit - 1, -1)))
    if 0 < limit < len(text):
        return (*text[: limit - 1], text[limit - 1 :])
    return tuple(text)


def _join(items: tuple[Any, ...], separator: str = "") -> str:
    if not all(isinstance(item, str) for item in items):
        raise EvaluationError("join() takes a list of strings")
    return separator.join(items)


def _index_of(text: str, part: str, start: int = 0) -> int:
    return text.find(part, _offset(text, start))


def _last_index_of(text: str, part: str, last: int | None = None) -> int:
    last = len(text) if last is None else _offset(text, last)
    # Python's search from the right can take quadratic time, and that from the left cannot.
    searched = text[: last + len(part)]
    found = searched[::-1].find(part[::-1])
    return -1 if found < 0 else len(searched) - found - len(part)


_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)
_UPPER = str.maketrans(string.ascii_lowercase, string.ascii_uppercase)
for _name in ("size", ".size"):
    _define(_name, len, (str,), (bytes,), (tuple,), (dict,))
_define(".contains", operator.contains, (str, str))
_define(".startsWith", str.startswith, (str, str))
_define(".endsWith", str.endswith, (str, str))
_define(".lowerAscii", lambda text: text.translate(_LOWER), (str,))
_define(".upperAscii", lambda text: text.translate(_UPPER), (str,))
_define(".trim", str.strip, (str,))
_define(".replace", str.replace, (str, str, str), (str, str, str, int))
_define(".charAt", lambda text, index: text[_offset(text, index) : index + 1], (str, int))
_define(".substring", _substring, (str, int), (str, int, int))
_define(".split", _split, (str, str), (str, str, int))
_define(".join", _join, (tuple,), (tuple, str))
_define(".indexOf", _index_of, (str, str), (str, str, int))
_define(".lastIndexOf", _last_index_of, (str, str), (str, str, int))
_define("matches", patterns.matches, (str, str))
_define(".matches", patterns.matches, (str, str))
_define(".find", patterns.find, (str, str))
_define(".findAll", patterns.find_all, (str, str), (str, str, int))

# Lists and sets.


def _places(items: tuple[Any, ...], wanted: Any) -> list[int]:
    return [index for index, item in enumerate(items) if equal(item, wanted)] or [-1]


def _extreme(beats: str, items: tuple[Any, ...]) -> Any:
    if not items:
        raise EvaluationError("an empty list has no min() or max()")
    return reduce(lambda best, item: item if call(beats, (item, best)) else best, items)


def _sum(items: tuple[Any, ...]) -> Any:
    if not all(type(item) in NUMBERS for item in items):
        raise EvaluationError("sum() takes a list of numbers")
    return reduce(lambda total, item: call("+", (total, item)), items) if items else 0


def _includes(items: tuple[Any, ...], others: tuple[Any, ...]) -> bool:
    return all(_is_in(other, items) for other in others)


_define(".indexOf", _then(_places, min), (tuple, object))
_define(".lastIndexOf", _then(_places, max), (tuple, object))
_define(".min", partial(_extreme, "<"), (tuple,))
_define(".max", partial(_extreme, ">"), (tuple,))
_define(".sum", _sum, (tuple,))
_define(".isSorted", lambda items: all(call("<=", pair) for pair in pairwise(items)), (tuple,))
_define("sets.contains", _includes, (tuple, tuple))
_define("sets.equivalent", lambda one, other: _includes(one, other) and _includes(other, one), (tuple, tuple))
_define("sets.intersects", lambda one, other: any(_is_in(item, other) for item in one), (tuple, tuple))

# Optional values. The evaluator skips the argument of `or` and `orValue` when there is a value.


def _value(optional: Optional) -> Any:
    if not optional.present:
        raise EvaluationError("value() was called on an optional that has none")
    return optional.value


_define("optional.of", partial(Optional, True), (object,))
_define("optional.ofNonZeroValue", lambda value: Optional(True, value) if value else Optional(), (object,))
_define("optional.none", Optional, ())
_define(".hasValue", lambda optional: optional.present, (Optional,))
_define(".value", _value, (Optional,))
_define(".or", lambda first, second: first if first.present else second, (Optional, Optional))
_define(".orValue", lambda first, second: first.value if first.present else second, (Optional, object))

# Quantities and versions.


def _checked(value: Quantity | Version) -> Quantity | Version:
    """Both parse their text when they are first used, and CEL wants the error at once."""
    _ = value.value
    return value


def _is_valid(make: Function, *arguments: Any) -> bool:
    try:
        _checked(make(*arguments))
    except EvaluationError:
        return False
    return True


def _version(text: str, normalize: bool = False) -> Version:
    """To normalize is to drop a `v` and leading zeros, and to fill in a missing minor or patch."""
    if not normalize:
        return Version(text)
    parts = [re.sub("^0+(?=[0-9])", "", part) for part in text.removeprefix("v").split(".", 2)]
    return Version(".".join([*parts, "0", "0"][:3]))


def _add(sign: int, left: Quantity, right: Quantity | int) -> Quantity:
    total = left.value + sign * (right.value if isinstance(right, Quantity) else right)
    return Quantity(f"{math.ceil(total * 10**9)}n")


def _is_integer(amount: Quantity) -> bool:
    return amount.value.denominator == 1 and abs(amount.value) < quantity.LARGEST


def _as_integer(amount: Quantity) -> int:
    if not _is_integer(amount):
        raise EvaluationError(f"the quantity {quoted(amount.text)} is not an integer")
    return int(amount.value)


def _compare(left: Any, right: Any) -> int:
    return int(left > right) - int(left < right)


_ALIKE = ((Quantity, Quantity), (Version, Version))
_define(".compareTo", lambda left, right: _compare(left.value, right.value), *_ALIKE)
_define(".isGreaterThan", lambda left, right: left.value > right.value, *_ALIKE)
_define(".isLessThan", lambda left, right: left.value < right.value, *_ALIKE)
_define("quantity", _then(Quantity, _checked), (str,))
_define("isQuantity", partial(_is_valid, Quantity), (str,))
_define(".add", partial(_add, 1), (Quantity, Quantity), (Quantity, int))
_define(".sub", partial(_add, -1), (Quantity, Quantity), (Quantity, int))
for _name in ("sign", ".sign"):
    _define(_name, lambda amount: _compare(amount.value, 0), (Quantity,))
_define(".isInteger", _is_integer, (Quantity,))
_define(".asInteger", _as_integer, (Quantity,))
_define(".asApproximateFloat", lambda amount: float(amount.value), (Quantity,))
_define("semver", _then(_version, _checked), (str,), (str, bool))
_define("isSemver", partial(_is_valid, _version), (str,), (str, bool))
_define(".major", lambda version: version.value[0], (Version,))
_define(".minor", lambda version: version.value[1], (Version,))
_define(".patch", lambda version: version.value[2], (Version,))
