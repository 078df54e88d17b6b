"""Keeps inside RunPod's rate limits.

Urgent calls are those that stop a bill: listing and deleting. A quarter of each limit is kept for them, and
while they still have to wait, no other call is made. Calls that watch pods come before creates, but are
paced, so that however many pods run, they leave room for creates all day.
"""

import bisect
import math
import re
from collections.abc import Mapping

DOCUMENTED = {60: 60, 3600: 3000, 86400: 50_000}
"""Calls by window, in seconds, until a reply states the account's own."""
_ORDINARY_SHARE = 0.75
_WATCHING_SHARE = 0.85
_WATCHING_RATE = 0.4
"""Of the rate that the tightest limit allows."""
_WATCHES_PER_CREATE = 2
# Calls arrive a little later than they are counted here.
_MARGIN_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 3600
_DEFAULT_PAUSE_SECONDS = 5
_HEAD_START_SECONDS = 15


class RateLimits:
    def __init__(self) -> None:
        self.quotas = dict(DOCUMENTED)
        self._watch_calls = 0.0
        self._refilled_at = -math.inf
        self._sent: list[float] = []
        self._paused_until = self._only_urgent_until = 0.0

    def wait_seconds(self, now: float, *, urgent: bool) -> float:
        return self._wait_seconds(now, 1 if urgent else _ORDINARY_SHARE)

    def _wait_seconds(self, now: float, share: float) -> float:
        free_at = self._paused_until if share == 1 else max(self._paused_until, self._only_urgent_until)
        for window, quota in self.quotas.items():
            allowed = max(int(quota * share), 1)
            if len(self._sent) >= allowed:
                free_at = max(free_at, self._sent[-allowed] + window + _MARGIN_SECONDS)
        return max(free_at - now, 0)

    def may_watch(self, now: float) -> bool:
        """Whether a call that watches a pod may be made now. If so, make it as an urgent one."""
        rate = _WATCHING_RATE * min(quota / window for window, quota in self.quotas.items())
        refilled = self._watch_calls + rate * (now - self._refilled_at)
        self._watch_calls = max(self._watch_calls, min(refilled, max(rate * 60, 1)))
        self._refilled_at = now
        if self._watch_calls < 1 or self._wait_seconds(now, _WATCHING_SHARE):
            return False
        self._watch_calls -= 1
        return True

    def note_create(self) -> None:
        """A new pod brings the calls that see it start."""
        self._watch_calls = min(self._watch_calls + _WATCHES_PER_CREATE, 2 * min(self.quotas.values()))

    def take(self, now: float, *, urgent: bool) -> float:
        """Counts a call and returns 0, or returns how long the call must wait."""
        if wait := self.wait_seconds(now, urgent=urgent):
            if urgent and now >= self._paused_until:
                self._only_urgent_until = now + wait + _HEAD_START_SECONDS
            return wait
        del self._sent[: bisect.bisect(self._sent, now - max(self.quotas) - _MARGIN_SECONDS)]
        self._sent.append(now)
        return 0

    def learn(self, status: int, headers: Mapping[str, str], now: float) -> None:
        policies = _items(headers.get("RateLimit-Policy", ""))
        if quotas := {item["w"]: item["q"] for item in policies if item.get("w") and item.get("q")}:
            self.quotas = quotas
        pauses = [item.get("t", 1) for item in _items(headers.get("RateLimit", "")) if item.get("r") == 0]
        if status == 429:
            asked = re.fullmatch(r"[0-9]{1,9}", headers.get("Retry-After", ""))
            pauses.append(int(asked[0]) if asked else max(pauses, default=_DEFAULT_PAUSE_SECONDS))
        if pauses:
            self._paused_until = max(self._paused_until, now + min(max(pauses), _LONGEST_PAUSE_SECONDS))


def _items(header: str) -> list[dict[str, int]]:
    parameters = (re.findall(r";\s*(\w+)=([0-9]{1,12})", item) for item in header.split(","))
    return [{key: int(value) for key, value in pairs} for pairs in parameters]
