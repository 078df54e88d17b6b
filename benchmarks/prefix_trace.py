"""A trace of chat calls in Mooncake's format, and engines that keep a bounded cache of its blocks."""

import heapq
import json
from collections import OrderedDict
from typing import NamedTuple

from moorage.api.v1alpha1.language_models import Balancing
from moorage.functions.decisions.balancing import Balancer, Engine
from moorage.functions.decisions.prompts import BYTES_IN_A_TOKEN, Prompt

BLOCK_TOKENS = 512
_BLOCK_BYTES = BLOCK_TOKENS * BYTES_IN_A_TOKEN
_PREFILL_TOKENS_A_SECOND = 10_000
_OUTPUT_TOKENS_A_SECOND = 40


class TraceCall(NamedTuple):
    at: float
    blocks: list[int]
    output_tokens: int

    def body(self):
        """Text of the call's length, in which equal blocks are equal text."""
        text = "".join(f"{block} ".ljust(_BLOCK_BYTES, ".") for block in self.blocks)
        return json.dumps({"model": "m", "max_tokens": max(self.output_tokens, 1), "prompt": text}).encode()


def blocks_in(text):
    return [int(text[at : at + 16].split()[0]) for at in range(0, len(text), _BLOCK_BYTES)]


def read_trace(path):
    rows = (json.loads(line) for line in path.read_text().splitlines() if line.strip())
    return [TraceCall(row["timestamp"] / 1000, row["hash_ids"], row["output_length"]) for row in rows]


class SimulatedEngine:
    """As vLLM does, it reuses only a leading run, and drops the least recently used, a prompt's end first."""

    def __init__(self, capacity):
        self._capacity, self._cache = capacity, OrderedDict()
        self.calls = self.blocks = self.hits = 0

    def serve(self, blocks, output_tokens):
        """Returns the seconds that it takes."""
        hits = next((index for index, block in enumerate(blocks) if block not in self._cache), len(blocks))
        for block in reversed(blocks):
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) > self._capacity:
            self._cache.popitem(last=False)
        self.calls += 1
        self.blocks += len(blocks)
        self.hits += hits
        prefill = (len(blocks) - hits) * BLOCK_TOKENS / _PREFILL_TOKENS_A_SECOND
        return prefill + output_tokens / _OUTPUT_TOKENS_A_SECOND


class Outcome(NamedTuple):
    hit_rate: float
    of_one_cache: float
    busiest_by_calls: float
    busiest_by_tokens: float

    def __str__(self):
        return (
            f"{self.hit_rate:.1%} of blocks hit, {self.of_one_cache:.1%} of one cache's; the busiest has "
            f"{self.busiest_by_calls:.2f} of the mean calls, {self.busiest_by_tokens:.2f} of the tokens"
        )


def outcome(trace, engines, capacity):
    whole = SimulatedEngine(capacity * len(engines))
    for call in trace:
        whole.serve(call.blocks, 0)
    hits = sum(engine.hits for engine in engines)
    return Outcome(
        hits / whole.blocks,
        hits / whole.hits,
        max(engine.calls for engine in engines) * len(engines) / whole.calls,
        max(engine.blocks for engine in engines) * len(engines) / whole.blocks,
    )


def replay(trace, method=Balancing.PREFIX, count=8, capacity=2000, prompts=None):
    """On a virtual clock, through the gateway's own reading of a body and its balancer."""
    balancer = Balancer()
    balancer.method = method
    engines = {Engine(): SimulatedEngine(capacity) for _ in range(count)}
    ready, running = list(engines), []
    for number, (call, blocks) in enumerate(zip(trace, prompts or hashed(trace), strict=True)):
        while running and running[0][0] <= call.at:
            heapq.heappop(running)[2].busy -= 1
        chosen = balancer.choose(ready, ready, blocks)
        chosen.busy += 1
        heapq.heappush(
            running, (call.at + engines[chosen].serve(call.blocks, call.output_tokens), number, chosen)
        )
    return outcome(trace, list(engines.values()), capacity)


def hashed(trace):
    return [Prompt("/v1/completions", call.body()).blocks() for call in trace]
