"""Times and sizes, as Kubernetes' users and Slurm's write them."""

import math
import re

from moorage.api import durations, quantity
from moorage.errors import InputError, quoted

_LONGEST_DEADLINE_SECONDS = 2**31 - 1
_MIB = 2**20
_NUMBER = "([0-9]{1,9})"
_SLURM_TIMES = {
    _NUMBER: (60,),
    f"{_NUMBER}:{_NUMBER}": (60, 1),
    f"{_NUMBER}:{_NUMBER}:{_NUMBER}": (3600, 60, 1),
    f"{_NUMBER}-{_NUMBER}": (86400, 3600),
    f"{_NUMBER}-{_NUMBER}:{_NUMBER}": (86400, 3600, 60),
    f"{_NUMBER}-{_NUMBER}:{_NUMBER}:{_NUMBER}": (86400, 3600, 60, 1),
}
"""Each form, and the seconds that its parts stand for."""


def time_limit_seconds(text: str) -> int:
    """0 is no limit."""
    return min(math.ceil(_seconds(text)), _LONGEST_DEADLINE_SECONDS)


def _seconds(text: str) -> float:
    for pattern, units in _SLURM_TIMES.items():
        if match := re.fullmatch(pattern, text):
            return sum(int(part) * unit for part, unit in zip(match.groups(), units, strict=True))
    try:
        return durations.seconds(text)
    except InputError as error:
        raise InputError(f"--time: {error}, nor one of Slurm's such as 90 or 1-12:00:00") from None


def memory_mib(text: str, flag: str) -> int:
    """A bare number is in MiB, as it is for Slurm and in `nvidia.com/gpumem`."""
    size = _amount("memory", f"{text}Mi" if text.isdecimal() else text, flag)
    if size < _MIB:
        raise InputError(f"{flag}: {quoted(text)} is less than 1 MiB. Write it as 512Mi or 16Gi.")
    return math.ceil(size / _MIB)


def millicores(text: str) -> int:
    amount = _amount("cpu", text, "--cpu")
    if amount <= 0:
        raise InputError(f"--cpu: {quoted(text)} is not above 0. Write it as 4 or 500m.")
    return amount


def _amount(resource: str, text: str, flag: str) -> int:
    try:
        return quantity.amount(resource, text)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None
