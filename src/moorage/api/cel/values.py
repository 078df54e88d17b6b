"""CEL's values. Those that Python has are Python's own, and a list is a tuple."""

import re
from dataclasses import dataclass
from fractions import Fraction
from functools import lru_cache
from typing import Any

from moorage.api import quantity
from moorage.errors import InputError, MoorageError, quoted


class SelectorError(MoorageError):
    """A selector cannot be compiled, or gives no answer for a device."""


class EvaluationError(SelectorError):
    """An error in CEL's own sense, which `false && ...` and `true || ...` absorb."""


class BudgetSpentError(SelectorError):
    """The caller's `Budget` ran out. This says nothing about the device at hand."""


class Uint(int):
    """An unsigned integer, which CEL keeps apart from a signed one."""


class Domains(dict[str, Any]):
    """Attributes or capacities by domain. Looking up an unknown domain gives an empty map."""


@dataclass(frozen=True, slots=True)
class Optional:
    present: bool = False
    value: Any = None


@dataclass(frozen=True, slots=True)
class TypeName:
    name: str


@dataclass(frozen=True, slots=True)
class Quantity:
    text: str

    @property
    def value(self) -> Fraction:
        try:
            return quantity.parse(self.text)
        except InputError as error:
            raise EvaluationError(str(error)) from None


@dataclass(frozen=True, slots=True)
class Version:
    """A semantic version. Python's `==` compares the text, and CEL's the `value`."""

    text: str

    @property
    def value(self) -> tuple[Any, ...]:
        """Major, minor and patch, then what orders pre-releases."""
        return _precedence(self.text)


_NUMBER = r"(?:0|[1-9][0-9]{0,19})"
_LABEL = rf"(?:{_NUMBER}|[0-9]*[A-Za-z-][0-9A-Za-z-]*)"
_VERSION = re.compile(
    rf"({_NUMBER})\.({_NUMBER})\.({_NUMBER})"
    rf"(?:-({_LABEL}(?:\.{_LABEL})*))?"
    r"(?:\+[0-9A-Za-z-]+(?:\.[0-9A-Za-z-]+)*)?"
)


@lru_cache(maxsize=256)
def _precedence(text: str) -> tuple[Any, ...]:
    match = _VERSION.fullmatch(text)
    if match is None:
        raise EvaluationError(f"{quoted(text)} is not a semantic version such as 1.2.3")
    major, minor, patch, prerelease = match.groups()
    labels = prerelease.split(".") if prerelease else []
    # A release follows its pre-releases, and among their labels numbers come before words.
    order = tuple((0, int(label)) if label.isdigit() else (1, label) for label in labels)
    return int(major), int(minor), int(patch), not labels, order


NUMBERS = (int, Uint, float)
TYPE_NAMES: dict[type, str] = {
    bool: "bool",
    int: "int",
    Uint: "uint",
    float: "double",
    str: "string",
    bytes: "bytes",
    tuple: "list",
    dict: "map",
    Domains: "map",
    type(None): "null_type",
    TypeName: "type",
    Optional: "optional_type",
    Quantity: "quantity",
    Version: "semver",
}


def type_name(value: Any) -> str:
    return TYPE_NAMES[type(value)]


def signed(number: int) -> int:
    if not -(2**63) <= number < 2**63:
        raise EvaluationError("an integer overflowed")
    return int(number)


def unsigned(number: int) -> Uint:
    if not 0 <= number < 2**64:
        raise EvaluationError("an unsigned integer overflowed")
    return Uint(number)


def equal(left: Any, right: Any) -> bool:
    """Numbers of different types can be equal. Unlike in Python, `true` is not 1."""
    if type(left) in NUMBERS and type(right) in NUMBERS:
        return bool(left == right)
    if type_name(left) != type_name(right):
        return False
    if isinstance(left, Quantity | Version):
        return bool(left.value == right.value)
    if isinstance(left, Optional):
        return left.present == right.present and equal(left.value, right.value)
    if isinstance(left, tuple):
        return len(left) == len(right) and all(map(equal, left, right))
    if isinstance(left, dict):
        return left.keys() == right.keys() and all(equal(left[key], right[key]) for key in left)
    return bool(left == right)


def has_key(mapping: dict[Any, Any], key: Any) -> bool:
    if type(key) is str:
        return key in mapping
    return type(key) in (bool, *NUMBERS) and any(equal(key, other) for other in mapping)


def weight(value: Any) -> int:
    """What it costs to go through a value once."""
    if isinstance(value, str | bytes):
        return 1 + len(value) // 16
    if isinstance(value, tuple):
        return 1 + sum(map(weight, value))
    if isinstance(value, dict):
        return 1 + sum(map(weight, value)) + sum(map(weight, value.values()))
    if isinstance(value, Optional):
        return 1 + weight(value.value)
    if isinstance(value, Quantity | Version):
        return 4 + len(value.text) // 4
    return 1
