"""The packing kernel: for one shape of pod, every host's verdict, score and best cards.

It works on plain arrays, and looks again only at hosts whose stamp differs from the one cached.

    hosts    [row]        free CPU, free memory, free pod count, number of cards
    cards    [row, card]  sort, free MiB, free cores, free seats, fault
    sorts    [sort]       MiB, cores and seats of an empty card of that sort
    shape                 CPU, memory, pod count, then a demand
    demand                card count, cores, then MiB on each sort of card (negative: a refusal's code)
    mix      [shape]      index of its demand, CPU, memory, weight; sorted by demand

GPU is measured in cards. A card's free GPU is the smaller of its free parts of memory and of cores.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Floats = NDArray[np.float64]
F = TypeVar("F", bound=Callable[..., Any])

CPU, MEMORY, PODS, CARDS = range(4)
SORT, MIB, CORES, SEATS, FAULT = range(5)
COUNT, ASKED_CORES, NEED = range(3)
DEMAND = 3
DEFAULT, FGD, BESTFIT, BINPACK, SPREAD = range(5)
(
    FITS,
    NO_CPU,
    NO_MEMORY,
    NO_PODS,
    UNAVAILABLE,
    FEW_CARDS,
    UNHEALTHY,
    CORDONED,
    WRONG_MODEL,
    WHOLE_ONLY,
    NO_SEAT,
    NO_MIB,
    NO_CORES,
    IN_USE,
    CORES_EXHAUSTED,
    CODES,
) = range(16)

# BestFit's published scales: the largest node of the trace that it was measured on.
_BESTFIT_CPU = 128_000
_BESTFIT_CARDS = 8


def _compiled(function: F) -> F:
    try:
        return cast(F, numba.njit(cache=True, error_model="numpy")(function))
    except RuntimeError:
        # Numba found no folder to cache in, as on a read-only root file system.
        return cast(F, numba.njit(error_model="numpy")(function))


def _inlined(function: F) -> F:
    return cast(F, numba.njit(inline="always", error_model="numpy")(function))


@_inlined
def _verdict(cards: Ints, c: int, sorts: Ints, need: int, cores: int) -> int:
    sort = cards[c, SORT]
    if cards[c, FAULT]:
        return int(cards[c, FAULT])
    if need < 0:
        return -need
    if cards[c, SEATS] <= 0:
        return NO_SEAT
    if cards[c, MIB] < need:
        return NO_MIB
    if cards[c, CORES] < cores:
        return NO_CORES
    if cores == 100 and sorts[sort, 1] == 100 and cards[c, SEATS] < sorts[sort, 2]:
        return IN_USE
    if cores == 0 and cards[c, CORES] == 0 and sorts[sort, 1] != 0:
        return CORES_EXHAUSTED
    return FITS


@_inlined
def _free(cards: Ints, c: int, sorts: Ints) -> float:
    sort = cards[c, SORT]
    if cards[c, FAULT] or cards[c, MIB] <= 0:
        return 0.0
    free: float = cards[c, MIB] / sorts[sort, 0]
    if sorts[sort, 1]:
        free = min(free, max(cards[c, CORES], 0) / sorts[sort, 1])
    return free


@_compiled
def _stranded(
    cpu: int, memory: int, cards: Ints, count: int, sorts: Ints, demands: Ints, mix: Floats, blend: float
) -> float:
    """The free GPU on one host that the mix, on average, could not use."""
    free = 0.0
    for c in range(count):
        free += _free(cards, c, sorts)
    if free == 0.0:
        return 0.0
    used = 0.0
    current = -1
    reachable, fillable, copies = 0.0, 0.0, 0
    for s in range(len(mix)):
        if mix[s, 1] > cpu or mix[s, 2] > memory:
            continue
        d = int(mix[s, 0])
        if d != current:
            current = d
            cores, wanted = demands[d, ASKED_CORES], demands[d, COUNT]
            reachable, fillable, fitting, seats = 0.0, 0.0, 0, 0
            for c in range(count):
                sort = cards[c, SORT]
                need = demands[d, NEED + sort]
                if _verdict(cards, c, sorts, need, cores) == FITS:
                    here = min(cards[c, SEATS], int(cards[c, MIB] / need))
                    size = need / sorts[sort, 0]
                    if cores:
                        here = min(here, int(cards[c, CORES] / cores))
                        size = max(size, cores / sorts[sort, 1])
                    room = _free(cards, c, sorts)
                    reachable += room
                    fillable += min(here * size, room)
                    fitting += 1
                    seats += here
            copies = seats // wanted if fitting >= wanted else 0
            if copies:
                fillable = fillable * wanted / seats
        if copies:
            fit = copies
            if mix[s, 1] * fit > cpu:
                fit = int(cpu / mix[s, 1])
            if mix[s, 2] * fit > memory:
                fit = int(memory / mix[s, 2])
            used += mix[s, 3] * ((1.0 - blend) * reachable + blend * fit * fillable)
    return free - used


@_inlined
def _take(cards: Ints, c: int, shape: Ints, sign: int) -> None:
    cards[c, MIB] -= sign * shape[DEMAND + NEED + cards[c, SORT]]
    cards[c, CORES] -= sign * shape[DEMAND + ASKED_CORES]
    cards[c, SEATS] -= sign


@_inlined
def _fullness(cards: Ints, count: int, sorts: Ints) -> float:
    """HAMi's node score, as a fraction of its largest value."""
    score = 0.0
    for part in range(3):
        free, total = 0, 0
        for c in range(count):
            free += cards[c, MIB + part]
            total += sorts[cards[c, SORT], part]
        if total == 0:
            return 0.0
        score += (total - free) / total
    return score / 3


@_inlined
def _score(policy: int, before: float, after: float, cpu: int, cards: Ints, count: int, sorts: Ints) -> float:
    """From 0 to 1, for a host as it would be with the pod."""
    if policy == FGD:
        return math.floor(100 / (1 + math.exp(after - before))) / 100
    free = 0.0
    for c in range(count):
        free += _free(cards, c, sorts)
    if policy == BESTFIT:
        return math.floor(100 * (1 - 0.5 * cpu / _BESTFIT_CPU - 0.5 * free / _BESTFIT_CARDS) + 1e-9) / 100
    gain = before - after - 1e-6 * (free + cpu / 16_000)
    return 0.5 + 0.5 * gain / (1 + abs(gain))


@_compiled
def rank(
    policy: int,
    blend: float,
    shape: Ints,
    stamps: Ints,
    hosts: Ints,
    all_cards: Ints,
    sorts: Ints,
    demands: Ints,
    mix: Floats,
    base_stamps: Ints,
    base: Floats,
    seen: Ints,
    scores: Floats,
    verdicts: NDArray[np.int8],
    choices: NDArray[np.uint64],
) -> None:
    """Bring `scores`, `verdicts` and `choices` (a bit per card) up to date with `stamps`.

    `base` caches what each host strands as it is, for every shape to share.
    """
    wanted, cores = shape[DEMAND + COUNT], shape[DEMAND + ASKED_CORES]
    tally = np.zeros(CODES, np.int64)
    fitting = np.zeros(all_cards.shape[1], np.int64)
    for row in range(len(stamps)):
        if seen[row] == stamps[row]:
            continue
        seen[row] = stamps[row]
        scores[row], choices[row] = -np.inf, 0
        cpu, memory, count = hosts[row, CPU], hosts[row, MEMORY], hosts[row, CARDS]
        cards = all_cards[row]

        verdict, found = FITS, 0
        if wanted > count:
            verdict = FEW_CARDS
        elif wanted:
            tally[:] = 0
            for c in range(count):
                code = _verdict(cards, c, sorts, shape[DEMAND + NEED + cards[c, SORT]], cores)
                if code != FITS:
                    tally[code] += 1
                    continue
                # Kept sorted, tightest card first.
                place = found
                while place and cards[fitting[place - 1], MIB] > cards[c, MIB]:
                    fitting[place] = fitting[place - 1]
                    place -= 1
                fitting[place] = c
                found += 1
            if found < wanted:
                verdict = int(np.argmax(tally))
        if verdict == FITS:
            for part in (PODS, MEMORY, CPU):
                if shape[part] > max(hosts[row, part], 0):
                    verdict = NO_CPU + part
        verdicts[row] = verdict
        if verdict != FITS:
            continue

        if policy in (BINPACK, SPREAD):
            fullness = _fullness(cards, count, sorts)
            scores[row] = fullness if policy == BINPACK else 1 - fullness
            continue
        if policy != BESTFIT and base_stamps[row] != stamps[row]:
            base_stamps[row] = stamps[row]
            base[row] = _stranded(cpu, memory, cards, count, sorts, demands, mix, blend)
        cpu, memory = cpu - shape[CPU], memory - shape[MEMORY]
        # A share of one card tries each card that differs from the last; all else takes the tightest.
        for first in range(found if wanted == 1 and policy != BESTFIT else 1):
            if first and _alike(cards, fitting[first], fitting[first - 1]):
                continue
            choice = np.uint64(0)
            for i in range(first, first + wanted):
                _take(cards, fitting[i], shape, 1)
                choice |= np.uint64(1) << np.uint64(fitting[i])
            after = 0.0
            if policy != BESTFIT:
                after = _stranded(cpu, memory, cards, count, sorts, demands, mix, blend)
            score = _score(policy, base[row], after, cpu, cards, count, sorts)
            for i in range(first, first + wanted):
                _take(cards, fitting[i], shape, -1)
            if score > scores[row]:
                scores[row], choices[row] = score, choice


@_inlined
def _alike(cards: Ints, a: int, b: int) -> bool:
    same: bool = cards[a, MIB] == cards[b, MIB] and cards[a, SORT] == cards[b, SORT]
    return same and cards[a, CORES] == cards[b, CORES] and cards[a, SEATS] == cards[b, SEATS]
