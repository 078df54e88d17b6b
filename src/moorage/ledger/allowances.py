"""What one team is owed, and what it is allowed."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from moorage.api.models import is_model

MICRO = 1_000_000
"""GPUs are summed in millionths, since sums of floats drift."""


class GpuQuota(NamedTuple):
    """In millionths of a GPU. A card is inside the quota if both its model's part and the total have room."""

    total: int
    models: tuple[tuple[str, int], ...] = ()
    """By words of a model's name, longest first. A card counts under the first that it has."""
    others: int = 0
    """For the models that are not named."""

    @classmethod
    def written(cls, gpus: float | None, models: Mapping[str, float]) -> "GpuQuota":
        """With no `gpus`, only the named models are owed."""
        parts = _longest_first({words: round(count * MICRO) for words, count in models.items()})
        if gpus is None:
            return cls(sum(micro for _, micro in parts), parts)
        total = round(gpus * MICRO)
        return cls(total, parts, total)

    @classmethod
    def sum(cls, quotas: list["GpuQuota"]) -> "GpuQuota":
        named = {words for quota in quotas for words, _ in quota.models}
        parts = {words: sum(quota.most_of(words) for quota in quotas) for words in named}
        total = sum(quota.total for quota in quotas)
        return cls(total, _longest_first(parts), sum(quota.others for quota in quotas))

    def most_of(self, model: str) -> int:
        parts = (micro for words, micro in self.models if is_model(model, words))
        return min(next(parts, self.others), self.total)

    def covered(self, held: Mapping[str, int]) -> int:
        """How much of `held`, which is by model, is inside the quota. The rest is borrowed."""
        if not self.models:
            return min(sum(held.values()), self.total)
        by_part: dict[str, int] = {}
        for model, micro in held.items():
            part = next((words for words, _ in self.models if is_model(model, words)), "")
            by_part[part] = by_part.get(part, 0) + micro
        sizes = dict(self.models)
        inside = sum(min(micro, sizes.get(part, self.others)) for part, micro in by_part.items())
        return min(inside, self.total)

    def borrowed(self, held: Mapping[str, int]) -> int:
        return sum(held.values()) - self.covered(held)

    def has_room(self, held: Mapping[str, int], more: Mapping[str, int]) -> bool:
        """Whether the team could take `more` beside `held`, and borrow no more than it does."""
        return self.borrowed(summed((held, more))) == self.borrowed(held)

    def __str__(self) -> str:
        parts = [f"{self.total / MICRO:g}"] if self.others or not self.models else []
        parts += (f"{words}={micro / MICRO:g}" for words, micro in sorted(self.models))
        return ",".join(parts)


NO_QUOTA = GpuQuota(0)


def summed(parts: Iterable[Mapping[str, int]], less: Iterable[Mapping[str, int]] = ()) -> dict[str, int]:
    """Amounts by model, added up. What comes to nothing is left out."""
    total: dict[str, int] = {}
    for sign, some in ((1, parts), (-1, less)):
        for part in some:
            for model, micro in part.items():
                total[model] = total.get(model, 0) + sign * micro
    return {model: micro for model, micro in total.items() if micro > 0}


def _longest_first(parts: Mapping[str, int]) -> tuple[tuple[str, int], ...]:
    return tuple(sorted(parts.items(), key=lambda part: (-len(part[0]), part[0])))


class Allowance(NamedTuple):
    """A Team's spec, as the ledger keeps it."""

    weight: float = 1.0
    gpus: float = math.inf
    """Its limit, as `models` is."""
    models: tuple[tuple[str, float], ...] = ()
    spent_until: float = -math.inf
    """The end of the period whose GPU-hours are used up."""
    unreadable: str = ""
    """Why the Team cannot be read, if so. Its limits are then unknown."""
    parent: str = ""
    quota: GpuQuota | None = None
    min_runtime_seconds: float | None = None
    """None takes its parent's."""
    preempts_within: bool | None = None
    """None stands for true with a quota, and else for false."""

    def restricts(self, now: float) -> bool:
        return self.gpus < math.inf or bool(self.models) or now < self.spent_until


UNLIMITED = Allowance()
