"""Keeps inside RunPod's rate limits.

Urgent calls are those that stop a bill: listing, reading an exit code, deleting. A quarter of each limit is
kept for them, and while they still have to wait, no other call is made.
"""

import bisect
import re
from collections.abc import Mapping

DOCUMENTED = {60: 60, 3600: 3000, 86400: 50_000}
"""Calls by window, in seconds, until a reply states the account's own."""
_ORDINARY_SHARE = 0.75
# Calls arrive a little later than they are counted here.
_MARGIN_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 3600
_DEFAULT_PAUSE_SECONDS = 5
_HEAD_START_SECONDS = 15


class RateLimits:
    def __init__(self) -> None:
        self._quotas = dict(DOCUMENTED)
        self._sent: list[float] = []
        self._paused_until = self._only_urgent_until = 0.0

    def wait_seconds(self, now: float, *, urgent: bool) -> float:
        free_at = self._paused_until if urgent else max(self._paused_until, self._only_urgent_until)
        for window, quota in self._quotas.items():
            allowed = quota if urgent else max(int(quota * _ORDINARY_SHARE), 1)
            if len(self._sent) >= allowed:
                free_at = max(free_at, self._sent[-allowed] + window + _MARGIN_SECONDS)
        return max(free_at - now, 0)

    def take(self, now: float, *, urgent: bool) -> float:
        """Counts a call and returns 0, or returns how long the call must wait."""
        if wait := self.wait_seconds(now, urgent=urgent):
            if urgent and now >= self._paused_until:
                self._only_urgent_until = now + wait + _HEAD_START_SECONDS
            return wait
        del self._sent[: bisect.bisect(self._sent, now - max(self._quotas) - _MARGIN_SECONDS)]
        self._sent.append(now)
        return 0

    def learn(self, status: int, headers: Mapping[str, str], now: float) -> None:
        policies = _items(headers.get("RateLimit-Policy", ""))
        if quotas := {item["w"]: item["q"] for item in policies if item.get("w") and item.get("q")}:
            self._quotas = quotas
        pauses = [item.get("t", 1) for item in _items(headers.get("RateLimit", "")) if item.get("r") == 0]
        if status == 429:
            asked = re.fullmatch(r"[0-9]{1,9}", headers.get("Retry-After", ""))
            pauses.append(int(asked[0]) if asked else max(pauses, default=_DEFAULT_PAUSE_SECONDS))
        if pauses:
            self._paused_until = max(self._paused_until, now + min(max(pauses), _LONGEST_PAUSE_SECONDS))


def _items(header: str) -> list[dict[str, int]]:
    parameters = (re.findall(r";\s*(\w+)=([0-9]{1,12})", item) for item in header.split(","))
    return [{key: int(value) for key, value in pairs} for pairs in parameters]
