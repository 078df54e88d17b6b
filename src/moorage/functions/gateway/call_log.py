"""Metrics for each function and version, and the access log. Neither holds a body or a query.

Both are on the path of every call, so counts are plain lists, and the log is written in batches by a thread.
"""

import asyncio
import bisect
import itertools
import sys
from collections import defaultdict
from collections.abc import Iterator

import msgspec
from prometheus_client.metrics_core import CounterMetricFamily, HistogramMetricFamily, Metric

from moorage import clock
from moorage.api.v1alpha1.functions import Function, FunctionVersion
from moorage.functions.decisions.tokens import Tokens
from moorage.functions.gateway.call import Call
from moorage.functions.state import FunctionsState

HUNG_UP = 499
"""nginx's status for a caller that left before the reply had ended."""
_BOUNDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 180, 600)
_LABELS = ("namespace", "function", "version")
_WRITE_SECONDS = 0.25
_MOST_UNWRITTEN = 50_000
_LONGEST_PATH = 256


class _CallLine(msgspec.Struct, tag_field="event", tag="call", gc=False):
    time: float
    status: int
    method: str
    path: str
    function: str = ""
    version: str = ""
    key: str = ""
    id: str = ""
    ms: int = 0


class _TokensLine(msgspec.Struct, tag_field="event", tag="tokens", rename="camel", gc=False):
    time: float
    id: str
    key: str
    model: str
    input_tokens: int
    cached_tokens: int
    output_tokens: int
    estimated: bool


class _Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(_BOUNDS) + 1)
        self._sum = 0.0

    def add(self, seconds: float) -> None:
        self._counts[bisect.bisect_left(_BOUNDS, seconds)] += 1
        self._sum += seconds

    def report(self, family: HistogramMetricFamily, labels: tuple[str, ...]) -> None:
        if any(self._counts):
            bounds = [*(str(float(bound)) for bound in _BOUNDS), "+Inf"]
            family.add_metric(
                labels, list(zip(bounds, itertools.accumulate(self._counts), strict=True)), self._sum
            )


class _TokenTotals(msgspec.Struct):
    input: int = 0
    cached: int = 0
    output: int = 0


class _Series:
    def __init__(self, function: Function, version_name: str) -> None:
        self.function_key = function.key
        self.labels = (function.metadata.namespace, function.metadata.name, version_name)
        self.statuses: dict[int, int] = defaultdict(int)
        self.latency = _Histogram()
        self.first_token = _Histogram()
        self.tokens: dict[str, _TokenTotals] = defaultdict(_TokenTotals)
        """By model."""


class CallLog:
    def __init__(self, state: FunctionsState, *, writes_lines: bool) -> None:
        self._series: dict[str, _Series] = {}
        """By a version's UID or, for calls that got no version, a function's."""
        self._room = _MOST_UNWRITTEN if writes_lines else 0
        self._lines: list[_CallLine | _TokensLine] = []
        state.functions.subscribe(self._forget)
        state.versions.subscribe(self._forget)

    def _forget(self, old: Function | FunctionVersion | None, new: Function | FunctionVersion | None) -> None:
        if old and not new:
            self._series.pop(old.metadata.uid, None)

    def _of(self, function: Function, version: FunctionVersion | None) -> _Series:
        uid = (version or function).metadata.uid
        series = self._series.get(uid)
        if series is None:
            series = self._series[uid] = _Series(function, version.metadata.name if version else "")
        return series

    def ended(self, call: Call, status: int) -> None:
        """On the replica that accepted it."""
        took = clock.monotonic() - call.began
        series = self._of(call.function, call.version)
        series.statuses[status] += 1
        series.latency.add(took)
        if len(self._lines) < self._room:
            self._lines.append(
                _CallLine(
                    clock.now(),
                    status,
                    call.method,
                    _loggable(call.path),
                    series.function_key,
                    call.version.metadata.name,
                    call.caller.subject,
                    call.id,
                    int(took * 1000),
                )
            )

    def refused(self, method: str, path: str, status: int, function: Function | None) -> None:
        """Before it had a version."""
        if function:
            self._of(function, None).statuses[status] += 1
        if len(self._lines) < self._room:
            named = function.key if function else ""
            self._lines.append(_CallLine(clock.now(), status, method, _loggable(path), named))

    def metered(
        self, call: Call, model: str, tokens: Tokens, first_output_at: float | None, now: float
    ) -> None:
        """On the replica that ran it."""
        series = self._of(call.function, call.version)
        totals = series.tokens[model]
        totals.input += tokens.input
        totals.cached += tokens.cached
        totals.output += tokens.output
        if first_output_at is not None:
            series.first_token.add(first_output_at - call.began)
        if len(self._lines) < self._room:
            self._lines.append(_TokensLine(now, call.id, call.caller.subject, model, *tokens))

    def collect(self) -> Iterator[Metric]:
        prefix = "moorage_gateway"
        calls = CounterMetricFamily(f"{prefix}_calls", "Calls that have ended.", labels=[*_LABELS, "status"])
        latency = HistogramMetricFamily(f"{prefix}_call_seconds", "Until a reply's end.", labels=_LABELS)
        first = HistogramMetricFamily(
            f"{prefix}_first_token_seconds", "Until a model's first output.", labels=_LABELS
        )
        tokens = CounterMetricFamily(
            f"{prefix}_tokens", "Cached ones are input too.", labels=[*_LABELS, "model", "kind"]
        )
        for series in self._series.values():
            for status, count in series.statuses.items():
                calls.add_metric((*series.labels, str(status)), count)
            series.latency.report(latency, series.labels)
            series.first_token.report(first, series.labels)
            for model, totals in series.tokens.items():
                for kind, count in msgspec.structs.asdict(totals).items():
                    tokens.add_metric((*series.labels, model, kind), count)
        yield from (calls, latency, first, tokens)

    async def keep_writing(self) -> None:
        try:
            while True:
                await asyncio.sleep(_WRITE_SECONDS)
                if self._lines:
                    await asyncio.to_thread(_write, self._take())
        finally:
            _write(self._take())

    def _take(self) -> bytes:
        lines, self._lines = self._lines, []
        return msgspec.json.Encoder().encode_lines(lines)


def _loggable(path: str) -> str:
    """It may hold bytes that are not UTF-8."""
    return (path if path.isascii() else ascii(path)[1:-1])[:_LONGEST_PATH]


def _write(text: bytes) -> None:
    """A log that cannot be written stops no call."""
    try:
        sys.stdout.buffer.write(text)
        sys.stdout.buffer.flush()
    except OSError:
        return
