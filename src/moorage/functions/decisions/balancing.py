"""Which of a model's engines gets a call. Pure.

An engine skips the work for a beginning that it has seen, so a call goes where the longest part of its prompt
went before. Bounds keep a popular prefix from piling onto one engine: on the calls that it runs now, and on
the calls and the prompt blocks that it has had lately.
"""

import bisect
import random
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from moorage.api.v1alpha1.language_models import Balancing

BLOCK_BYTES = 2048
MOST_BLOCKS = 512
_REMEMBERED_BLOCKS = 8192

_BUSY_BOUND = 1.25
_BUSY_SLACK = 6
"""Calls. With few in flight, chance alone puts an engine over any ratio, and so few are cheap."""
_RECENT_BOUND = 1.2
_ALWAYS_ALLOWED = 16
"""Recent calls like the one in hand. Without it, a lone conversation would be sent round all the engines."""
_FADE_CALLS = 20
_FADE_FACTOR = 0.9
"""Recent counts shrink by this each time that the engines have had `_FADE_CALLS` apiece."""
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
    recent_calls: float = 0
    recent_blocks: float = 0
    is_new: bool = True
    """Until its recent counts have been given a start."""
    saturation: float = 0
    """By its own metrics. At 1 it is full."""


E = TypeVar("E", bound=Engine)


class _Means(NamedTuple):
    busy: float
    calls: float
    blocks: float


class Balancer:
    def __init__(self) -> None:
        self.method = Balancing.PREFIX
        self._turn = 0

    def choose(self, free: Sequence[E], ready: Sequence[E], blocks: Sequence[int]) -> E:
        """`free` are those of `ready` that have a place, and there is at least one."""
        self._turn += 1
        match self.method:
            case Balancing.PREFIX:
                return self._by_prefix(free, ready, blocks)
            case Balancing.ROUND_ROBIN:
                return free[self._turn % len(free)]
            case Balancing.RANDOM:
                return random.choice(free)
            case Balancing.POWER_OF_TWO:
                free = random.sample(free, min(len(free), 2))
        return min(free, key=lambda engine: engine.busy)

    def _by_prefix(self, free: Sequence[E], ready: Sequence[E], blocks: Sequence[int]) -> E:
        if self._turn >= _FADE_CALLS * len(ready):
            self._turn = 0
            _fade(ready)
        means = _means(ready)
        allowed = _within_bounds(free, means, len(blocks))
        chosen = _least_loaded(_best_matches(allowed, blocks), means, len(blocks))
        chosen.recent_calls += 1
        chosen.recent_blocks += len(blocks)
        chosen.seen.add(blocks)
        return chosen


def _fade(ready: Sequence[Engine]) -> None:
    for engine in ready:
        engine.recent_calls *= _FADE_FACTOR
        engine.recent_blocks *= _FADE_FACTOR


def _means(ready: Sequence[Engine]) -> _Means:
    """A new engine is given the mean of the others, or they would all at once be over their bounds."""
    known = [engine for engine in ready if not engine.is_new] or ready
    busy = 0
    calls = blocks = 0.0
    for engine in known:
        busy += engine.busy
        calls += engine.recent_calls
        blocks += engine.recent_blocks
    means = _Means(busy / len(ready), calls / len(known), blocks / len(known))
    for engine in ready:
        if engine.is_new:
            engine.is_new = False
            engine.recent_calls = means.calls
            engine.recent_blocks = means.blocks
    return means


def _within_bounds(free: Sequence[E], means: _Means, size: int) -> Sequence[E]:
    most_busy = max(_BUSY_BOUND * means.busy, means.busy + _BUSY_SLACK)
    most_calls = max(_RECENT_BOUND * means.calls, _ALWAYS_ALLOWED)
    most_blocks = max(_RECENT_BOUND * means.blocks, _ALWAYS_ALLOWED * size)
    # Each test gives way if nothing would pass it.
    allowed = [engine for engine in free if engine.busy < most_busy] or free
    allowed = [engine for engine in allowed if engine.saturation < 1] or allowed
    rested = [one for one in allowed if one.recent_calls <= most_calls and one.recent_blocks <= most_blocks]
    return rested or allowed


def _best_matches(allowed: Sequence[E], blocks: Sequence[int]) -> Sequence[E]:
    last_first = blocks[::-1]
    missing = [engine.seen.missing(last_first) for engine in allowed]
    most_missing = min(missing) + _LEAST_GAIN * len(blocks)
    return [engine for engine, count in zip(allowed, missing, strict=True) if count <= most_missing]


def _least_loaded(engines: Sequence[E], means: _Means, size: int) -> E:
    """Each kind of load counts as a part of its mean, and blocks count for more the longer this prompt is.

    So long prompts even out the blocks, and short ones the calls. By calls in flight alone, an engine that is
    given long prompts with short answers would look idle, and get ever more of them.
    """
    mean_size = (means.blocks + 1) / (means.calls + 1)
    per_busy = 1 / (means.busy + _BUSY_SLACK)
    per_call = 1 / (means.calls + 1)
    per_block = size / mean_size / (means.blocks + 1)
    return min(
        engines,
        key=lambda one: one.busy * per_busy + one.recent_calls * per_call + one.recent_blocks * per_block,
    )
