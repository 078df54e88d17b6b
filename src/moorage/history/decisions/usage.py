"""GPU-hours by period, from sums that the database makes in one pass, and what they cost."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from moorage.api.models import is_model
from moorage.errors import InputError, quoted

ANY_MODEL = "*"


class Sums(NamedTuple):
    """Over the spans that begin in one period and end in one. Seconds count from the first period's start."""

    names: tuple[str, ...]
    first_period: int
    last_period: int
    gpus: float
    gpu_seconds: float
    """Each span's GPUs times its length."""
    gpu_starts: float
    """Each span's GPUs times its start."""


def hours_by_period(sums: Iterable[Sums], edges: Sequence[float]) -> dict[tuple[int, tuple[str, ...]], float]:
    """`edges` has the start of each period, the first of which is 0."""
    seconds: dict[tuple[int, tuple[str, ...]], float] = defaultdict(float)
    for group in sums:
        left = group.gpu_seconds
        since = group.gpu_starts
        for period in range(group.first_period, group.last_period):
            until = group.gpus * edges[period + 1]
            seconds[period, group.names] += until - since
            left -= until - since
            since = until
        seconds[group.last_period, group.names] += left
    return {key: total / 3600 for key, total in seconds.items()}


def hourly_usd(model: str, prices: Mapping[str, float]) -> float:
    """Of two prices that fit, the one whose words take in the other's wins: `A100 SXM4` over `A100`."""
    fitting = [words for words in prices if words != ANY_MODEL and is_model(model, words)]
    exact = [one for one in fitting if not any(is_model(other, one) for other in fitting if other != one)]
    if len({prices[words] for words in exact}) > 1:
        raise InputError(
            f"--price {' and '.join(map(quoted, exact))} give the model {quoted(model)} different prices. "
            "Add one for its whole name."
        )
    if exact:
        return prices[exact[0]]
    if ANY_MODEL not in prices:
        raise InputError(
            f"no --price names the model {quoted(model)}. "
            f"Add one, or give all other models a price with --price '{ANY_MODEL}=USD'."
        )
    return prices[ANY_MODEL]
