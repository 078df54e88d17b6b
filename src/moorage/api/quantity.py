"""Kubernetes quantities, in the API server's whole grammar. Amounts too large to count saturate."""

import decimal
import math
import re
from fractions import Fraction
from functools import lru_cache

from moorage.errors import InputError, quoted

_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:\d+(?:\.\d*)?|\.\d+))"
    r"(?:[eE](?P<exponent>[+-]?\d+)|(?P<suffix>[KMGTPE]i|[numkMGTPE])?)",
    re.ASCII,
)
_SUFFIXES: dict[str | None, Fraction] = {
    None: Fraction(1),
    **{suffix: Fraction(1, 1000**power) for power, suffix in enumerate("mun", 1)},
    **{suffix: Fraction(1000**power) for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Fraction(1024**power) for power, suffix in enumerate("KMGTPE", 1)},
}

# Amounts end up in 64-bit arrays. Nothing real is this large, and such a request fits nowhere.
LARGEST = 2**62

# Decimal holds 1e999999 without writing it out. With no traps it overflows to infinity, and does not raise.
_BOUNDED = decimal.Context(prec=80, rounding=decimal.ROUND_UP, Emin=-99, Emax=99, traps=[])


@lru_cache(maxsize=4096)
def parse(text: str) -> Fraction:
    """Exact up to LARGEST. What is too small to keep is rounded up, as the API server does."""
    match = _QUANTITY.fullmatch(text)
    if match is None:
        raise InputError(f"{quoted(text)} is not a quantity such as 500m, 2 or 16Gi")
    number = _BOUNDED.create_decimal(f"{match['number']}e{match['exponent'] or 0}")
    if number.is_infinite():
        return Fraction(LARGEST if number > 0 else -LARGEST)
    value = Fraction(number) * _SUFFIXES[match["suffix"]]
    return max(Fraction(-LARGEST), min(value, Fraction(LARGEST)))


@lru_cache(maxsize=4096)
def amount(resource: str, text: str) -> int:
    """The integer that the scheduler counts: millicores for CPU, units otherwise, rounded up."""
    units = math.ceil(parse(text) * (1000 if resource == "cpu" else 1))
    return max(-LARGEST, min(units, LARGEST))


def show(resource: str, value: int) -> str:
    """An `amount` as a person would write it."""
    if resource == "cpu":
        return f"{value}m" if value % 1000 else str(value // 1000)
    for suffix, size in (("Gi", 2**30), ("Mi", 2**20)):
        if value and value % size == 0:
            return f"{value // size}{suffix}"
    return str(value)


@lru_cache(maxsize=4096)
def milli(text: str) -> int:
    """In thousandths, rounded up: the unit in which devices' capacities and counters are counted."""
    return math.ceil(parse(text) * 1000)


def show_milli(value: int) -> str:
    return f"{value}m" if value % 1000 else show("", value // 1000)
