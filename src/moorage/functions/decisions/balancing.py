"""Which of a model's engines gets a call. Pure.

An engine skips the work for a beginning that it has seen, so a call goes where the longest part of its prompt
went before. Bounds keep a popular prefix from piling onto one engine: on the calls that it runs now, and on
the calls and the prompt blocks that it has had lately.
"""

import bisect
import math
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
        if len(blocks) == MOST_BLOCKS:
            break
        if len(part) <= BLOCK_BYTES:
            chain = zlib.crc32(part, chain)
            blocks.append(chain)
            continue
        end = min(len(part), (MOST_BLOCKS - len(blocks)) * BLOCK_BYTES)
        for start in range(0, end, BLOCK_BYTES):
            chain = zlib.crc32(part[start : start + BLOCK_BYTES], chain)
            blocks.append(chain)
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
    saturation: float = 0
    """By its own metrics. At 1 it is full."""


E = TypeVar("E", bound=Engine)
_BUSY = operator.attrgetter("busy")


class Balancer:
    def __init__(self) -> None:
        self.method = Balancing.PREFIX
        self._turn = 0
        self._by_prefix = _PrefixBalancer()

    def choose(self, free: Sequence[E], ready: Sequence[E], blocks: Sequence[int]) -> E:
        """`free` are those of `ready` that have a place, and there is at least one."""
        match self.method:
            case Balancing.PREFIX:
                return self._by_prefix.choose(free, ready, blocks)
            case Balancing.ROUND_ROBIN:
                self._turn += 1
                return free[self._turn % len(free)]
            case Balancing.RANDOM:
                return random.choice(free)
            case Balancing.POWER_OF_TWO:
                free = random.sample(free, min(len(free), 2))
        return min(free, key=_BUSY)


class _PrefixBalancer:
    def __init__(self) -> None:
        self._ready: Sequence[Engine] = ()
        self._until_fade = 0
        # The means over the ready engines.
        self._busy = 0.0
        self._calls = 0.0
        self._blocks = 0.0

    def choose(self, free: Sequence[E], ready: Sequence[E], blocks: Sequence[int]) -> E:
        if ready != self._ready:
            self._take_on(ready)
        self._busy = sum(map(_BUSY, ready)) / len(ready)
        size = len(blocks)
        chosen = self._best(free, blocks)
        # The best of all is nearly always within the bounds, and then no other need be tested.
        if self._is_too_busy(chosen) or chosen.saturation >= 1 or self._has_had_too_much(chosen, size):
            chosen = self._best(self._within_bounds(free, size), blocks)
        chosen.seen.add(blocks)
        self._count(chosen, size)
        return chosen

    def _best(self, engines: Sequence[E], blocks: Sequence[int]) -> E:
        """The least loaded of those that match about as well as any.

        Each kind of load counts as a part of its mean, and blocks count for more the longer this prompt is.
        So long prompts even out the blocks, and short ones the calls. By calls in flight alone, an engine
        that is given long prompts with short answers would look idle, and get ever more of them.
        """
        last_first = blocks[::-1]
        missing = [engine.seen.missing(last_first) for engine in engines]
        most_missing = min(missing) + _LEAST_GAIN * len(blocks)
        mean_size = (self._blocks + 1) / (self._calls + 1)
        per_busy = 1 / (self._busy + _BUSY_SLACK)
        per_call = 1 / (self._calls + 1)
        per_block = len(blocks) / mean_size / (self._blocks + 1)
        best, least = engines[0], math.inf
        for engine, count in zip(engines, missing, strict=True):
            if count <= most_missing:
                load = (
                    engine.busy * per_busy + engine.recent_calls * per_call + engine.recent_blocks * per_block
                )
                if load < least:
                    best, least = engine, load
        return best

    def _within_bounds(self, engines: Sequence[E], size: int) -> Sequence[E]:
        """Each test gives way if nothing would pass it."""
        allowed = [engine for engine in engines if not self._is_too_busy(engine)] or engines
        allowed = [engine for engine in allowed if engine.saturation < 1] or allowed
        return [engine for engine in allowed if not self._has_had_too_much(engine, size)] or allowed

    def _is_too_busy(self, engine: Engine) -> bool:
        return engine.busy >= self._busy + _BUSY_SLACK and engine.busy >= _BUSY_BOUND * self._busy

    def _has_had_too_much(self, engine: Engine, size: int) -> bool:
        if engine.recent_calls > max(_RECENT_BOUND * self._calls, _ALWAYS_ALLOWED):
            return True
        return engine.recent_blocks > max(_RECENT_BOUND * self._blocks, _ALWAYS_ALLOWED * size)

    def _take_on(self, ready: Sequence[Engine]) -> None:
        """A new engine starts at the mean, or all the others would at once be over their bounds."""
        before = set(self._ready)
        known = [engine for engine in ready if engine in before]
        self._calls = sum(engine.recent_calls for engine in known) / max(len(known), 1)
        self._blocks = sum(engine.recent_blocks for engine in known) / max(len(known), 1)
        for engine in ready:
            if engine not in before:
                engine.recent_calls = self._calls
                engine.recent_blocks = self._blocks
        self._ready = list(ready)

    def _count(self, chosen: Engine, size: int) -> None:
        count = len(self._ready)
        chosen.recent_calls += 1
        chosen.recent_blocks += size
        self._calls += 1 / count
        self._blocks += size / count
        self._until_fade -= 1
        if self._until_fade > 0:
            return
        self._until_fade = _FADE_CALLS * count
        self._calls *= _FADE_FACTOR
        self._blocks *= _FADE_FACTOR
        for engine in self._ready:
            engine.recent_calls *= _FADE_FACTOR
            engine.recent_blocks *= _FADE_FACTOR
