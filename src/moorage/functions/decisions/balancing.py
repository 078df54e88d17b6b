"""Which of a model's engines gets a call. Pure.

An engine skips the work for a beginning that it has seen, so a call goes where the longest part of its prompt
went before. Two bounds keep a popular prefix from piling onto one engine: on the calls that it runs now, and
on the prompt blocks that it has had lately.
"""

import bisect
import operator
import random
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

from moorage.api.v1alpha1.language_models import Balancing

BLOCK_BYTES = 2048
MOST_BLOCKS = 512
_REMEMBERED_BLOCKS = 8192

_BUSY_BOUND = 1.25
_BUSY_SLACK = 6
"""Calls. With few in flight, chance alone puts an engine over any ratio, and so few are cheap."""
_WORK_BOUND = 1.2
_WORK_SLACK = 16
"""Calls like the one in hand. Without it, a lone conversation would be sent round all the engines."""
_WORK_MEMORY = 200
"""Work is forgotten over about this many calls to each engine."""
_LEAST_GAIN = 0.1
"""A match that saves less of the prompt than this is not worth a busier engine."""


def prefix_blocks(seed: object, parts: Iterable[bytes | memoryview]) -> list[int]:
    """A checksum for each block, which stands for all that comes before it too. No block spans two parts.

    A collision only sends a call to a colder engine, so the fastest checksum will do.
    """
    blocks: list[int] = []
    chain = hash(seed) % 2**32
    for part in parts:
        end = min(len(part), (MOST_BLOCKS - len(blocks)) * BLOCK_BYTES)
        for start in range(0, end, BLOCK_BYTES):
            chain = zlib.crc32(part[start : start + BLOCK_BYTES], chain)
            blocks.append(chain)
        if len(blocks) == MOST_BLOCKS:
            break
    return blocks


class SeenBlocks:
    """Those lately sent to one engine. The older half is dropped at once, so a call costs one set update."""

    def __init__(self) -> None:
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def missing(self, last_first: Sequence[int]) -> int:
        """How many of a prompt's last blocks it lacks. Whoever knows a block knows those before it."""
        count = bisect.bisect_left(last_first, True, key=self._newer.__contains__)
        if count and self._older:
            return bisect.bisect_left(last_first, True, hi=count, key=self._older.__contains__)
        return count

    def add(self, blocks: Sequence[int]) -> None:
        if len(self._newer) > _REMEMBERED_BLOCKS:
            self._older = self._newer
            self._newer = set()
        self._newer.update(blocks)


@dataclass(slots=True, kw_only=True, eq=False)
class Engine:
    busy: int = 0
    seen: SeenBlocks = field(default_factory=SeenBlocks)
    recent_work: float | None = None
    """Blocks, fading with each call to any engine. None until it has been considered."""
    saturation: float = 0
    """By its own metrics. At 1 it is full."""


E = TypeVar("E", bound=Engine)
_LOAD = operator.attrgetter("busy", "recent_work")


class Balancer:
    def __init__(self) -> None:
        self.method = Balancing.PREFIX
        self._turn = 0

    def choose(self, free: Sequence[E], ready: Sequence[E], blocks: Sequence[int]) -> E:
        """`free` are those of `ready` that have a place, and there is at least one."""
        match self.method:
            case Balancing.PREFIX:
                return _by_prefix(free, ready, blocks)
            case Balancing.ROUND_ROBIN:
                self._turn += 1
                return free[self._turn % len(free)]
            case Balancing.RANDOM:
                return random.choice(free)
            case Balancing.POWER_OF_TWO:
                free = random.sample(free, min(len(free), 2))
        return min(free, key=lambda engine: engine.busy)


def _by_prefix(free: Sequence[E], ready: Sequence[E], blocks: Sequence[int]) -> E:
    chosen = free[0]
    if len(ready) > 1:
        work = _fade(ready)
        chosen = _best_match(_within_bounds(free, ready, work, len(blocks)), blocks)
        chosen.recent_work = (chosen.recent_work or 0) + len(blocks)
    chosen.seen.add(blocks)
    return chosen


def _fade(ready: Sequence[Engine]) -> float:
    """Returns the mean. A new engine starts there, or all the others would at once be over their bound."""
    known = [engine.recent_work for engine in ready if engine.recent_work is not None]
    mean = sum(known) / len(known) if known else 0
    kept = 1 - 1 / (_WORK_MEMORY * len(ready))
    for engine in ready:
        engine.recent_work = kept * (mean if engine.recent_work is None else engine.recent_work)
    return mean


def _within_bounds(free: Sequence[E], ready: Sequence[E], mean_work: float, size: int) -> Sequence[E]:
    mean_busy = sum([engine.busy for engine in ready]) / len(ready)
    most_busy = max(_BUSY_BOUND * mean_busy, mean_busy + _BUSY_SLACK)
    most_work = max(_WORK_BOUND * mean_work, mean_work + _WORK_SLACK * size)
    # Each test gives way if nothing would pass it.
    allowed = [engine for engine in free if engine.busy < most_busy] or free
    allowed = [engine for engine in allowed if engine.saturation < 1] or allowed
    return [engine for engine in allowed if (engine.recent_work or 0) <= most_work] or allowed


def _best_match(allowed: Sequence[E], blocks: Sequence[int]) -> E:
    last_first = blocks[::-1]
    missing = [engine.seen.missing(last_first) for engine in allowed]
    most_missing = min(missing) + _LEAST_GAIN * len(blocks)
    return min(
        [engine for engine, count in zip(allowed, missing, strict=True) if count <= most_missing], key=_LOAD
    )
