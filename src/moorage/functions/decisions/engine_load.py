"""How full an engine is by its own metrics, and how many engines that calls for. Pure.

A card's utilisation and memory say nothing here: an engine takes all its memory at the start.
"""

import math
import re
from collections.abc import Iterable, Sequence

from moorage.api.v1alpha1.language_models import EngineMetrics

_WAITING = (
    "vllm:num_requests_waiting",
    "sglang:num_queue_reqs",
    "llamacpp:requests_deferred",
    "trtllm_num_requests_waiting",
)
_CACHE_USE = (
    "vllm:kv_cache_usage_perc",
    "vllm:gpu_cache_usage_perc",
    "sglang:token_usage",
    "trtllm_kv_cache_utilization",
)
_FULL_QUEUE = 5
_FULL_CACHE = 0.8
_TARGET = 0.8


def saturation(text: str, names: EngineMetrics) -> float:
    """0 for an idle engine, and 1 or more for a full one. `text` is in Prometheus' format."""
    waiting = sum(_values(text, (names.waiting,) if names.waiting else _WAITING))
    cache_use = max(_values(text, (names.cache_use,) if names.cache_use else _CACHE_USE), default=0)
    return max(waiting / _FULL_QUEUE, min(cache_use, 1) / _FULL_CACHE)


def engines_wanted(saturations: Iterable[float], calls: int) -> int:
    """It does not depend on how many are starting, so a queue that lasts while they load starts no more."""
    return min(math.ceil(round(sum(saturations) / _TARGET, 6)), calls)


def _values(text: str, names: Sequence[str]) -> list[float]:
    """An engine has thousands of series, so only the lines with these names are parsed."""
    pattern = rf"\n(?:{'|'.join(names)})(?:\{{.*\}})?[ \t]+(\d{{1,15}}(?:\.\d*)?(?:[eE][-+]?\d\d?)?)(?!\S)"
    return [float(number) for number in re.findall(pattern, "\n" + text, re.ASCII)]
