"""Kubernetes quantities, parsed exactly."""

import math
import re
from fractions import Fraction
from functools import lru_cache

from moorage.errors import InputError, quoted

_QUANTITY = re.compile(
    r"([+-]?(?:\d{1,40}(?:\.\d{0,40})?|\.\d{1,40}))(?:[eE]([+-]?\d{1,2})|([KMGTPE]i|[numkMGTPE])?)", re.ASCII
)
_SUFFIXES: dict[str | None, Fraction] = {
    None: Fraction(1),
    **{suffix: Fraction(1, 1000**power) for power, suffix in enumerate("mun", 1)},
    **{suffix: Fraction(1000**power) for power, suffix in enumerate("kMGTPE", 1)},
    **{f"{suffix}i": Fraction(1024**power) for power, suffix in enumerate("KMGTPE", 1)},
}

# Amounts end up in 64-bit arrays. Nothing real is this large, and such a request fits nowhere.
LARGEST = 2**62


@lru_cache(maxsize=4096)
def parse(text: str) -> Fraction:
    match = _QUANTITY.fullmatch(text)
    if match is None:
        raise InputError(f"{quoted(text)} is not a quantity such as 500m, 2 or 16Gi")
    number, exponent, suffix = match.groups()
    return Fraction(number) * (Fraction(10) ** int(exponent) if exponent else _SUFFIXES[suffix])


@lru_cache(maxsize=4096)
def amount(resource: str, text: str) -> int:
    """The integer that the scheduler counts: millicores for CPU, units otherwise, rounded up."""
    return min(math.ceil(parse(text) * (1000 if resource == "cpu" else 1)), LARGEST)


def show(resource: str, value: int) -> str:
    """An `amount` as a person would write it."""
    if resource == "cpu":
        return f"{value}m" if value % 1000 else str(value // 1000)
    for suffix, size in (("Gi", 2**30), ("Mi", 2**20)):
        if value and value % size == 0:
            return f"{value // size}{suffix}"
    return str(value)
