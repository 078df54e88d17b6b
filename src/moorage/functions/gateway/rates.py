"""Rate limits, in fixed windows that open at a first call. Only a queue's owner counts calls and tokens."""

import math
from dataclasses import dataclass
from functools import lru_cache

from moorage.api.v1alpha1.functions import RateLimit
from moorage.api.v1alpha1.language_models import Llm
from moorage.errors import InputError
from moorage.functions.decisions.prompts import Prompt
from moorage.functions.gateway.problems import ProblemError

_SECONDS = {"S": 1, "M": 60, "H": 3600, "D": 86400, "W": 604800}
_USUAL_OUTPUT_TOKENS = 256


@lru_cache(maxsize=1024)
def windows(rate: str) -> tuple[tuple[int, int], ...]:
    """Each window's seconds, and what it allows."""
    return tuple((_SECONDS[part[-1]], int(part[:-2])) for part in rate.split(","))


def check(limit: RateLimit) -> None:
    for rate in filter(None, (limit.rate_limit, limit.per_user_rate, *limit.per_nca_id_rate.values())):
        if len(dict(windows(rate))) < len(windows(rate)):
            raise InputError(f"the rate {rate} names a unit twice")
    if limit.exempted_nca_ids and not limit.rate_limit:
        raise InputError("exemptedNcaIds needs rateLimit")
    if set(limit.exempted_nca_ids) & set(limit.per_nca_id_rate):
        raise InputError("an account cannot be in both exemptedNcaIds and perNcaIdRate")


@dataclass(slots=True)
class Window:
    ends_at: float
    limit: int
    used: int = 0


class _Windows:
    def __init__(self) -> None:
        self._windows: dict[tuple[bool, str, int], Window] = {}

    def _open(
        self, shared: tuple[str, str | None], personal: tuple[str, str | None], now: float
    ) -> list[Window]:
        """Each argument is who is counted, and their rate."""
        found = {}
        for is_personal, (who, rate) in ((False, shared), (True, personal)):
            for seconds, limit in windows(rate) if rate else ():
                key = (is_personal, who, seconds)
                window = self._windows.get(key)
                if window is None or window.ends_at <= now:
                    window = self._windows[key] = Window(now + seconds, limit)
                window.limit = min(limit, window.limit) if key in found else limit
                found[key] = window
        return list(found.values())

    def forget_before(self, now: float) -> None:
        self._windows = {key: window for key, window in self._windows.items() if window.ends_at > now}


class RateMeter(_Windows):
    def admit(self, limit: RateLimit, account: str, subject: str, now: float) -> float:
        """0 once the call is counted, or else the seconds to wait. A refused call counts in no window."""
        shared = (
            None
            if account in limit.exempted_nca_ids
            else limit.per_nca_id_rate.get(account, limit.rate_limit)
        )
        open_windows = self._open((account, shared), (subject, limit.per_user_rate), now)
        if full := [window.ends_at for window in open_windows if window.used >= window.limit]:
            return max(full) - now
        for window in open_windows:
            window.used += 1
        return 0


class Reservation:
    """An estimate that is charged on entry, so that calls count while they still run."""

    def __init__(self, charged: list[Window], estimate: int, now: float) -> None:
        self._charged = charged
        self._estimate = estimate
        for window in charged:
            window.used += estimate
        self.headers = _token_headers(min(charged, key=lambda window: window.limit - window.used), now)

    def settle(self, tokens: int) -> None:
        """Only the first time counts."""
        for window in self._charged:
            window.used += tokens - self._estimate
        self._charged = []


class TokenMeter(_Windows):
    def reserve(self, llm: Llm, prompt: Prompt, subject: str, now: float) -> Reservation | None:
        """None if there is no limit. Only one team can call a function, so its windows need no name."""
        if not (llm.token_rate_limit or llm.per_key_token_rate):
            return None
        open_windows = self._open(("", llm.token_rate_limit), (subject, llm.per_key_token_rate), now)
        tightest = min(open_windows, key=lambda window: window.limit)
        most_output = prompt.most_output_tokens
        least = prompt.input_tokens + (most_output or 0)
        if least > tightest.limit:
            raise ProblemError(
                429,
                f"the call may take {least} tokens, and the rate limit allows {tightest.limit} in all. "
                "Shorten it, or lower max_tokens.",
                headers=_token_headers(tightest, now) | {"x-should-retry": "false"},
            )
        estimate = least if most_output is not None else min(least + _USUAL_OUTPUT_TOKENS, tightest.limit)
        if full := [window for window in open_windows if window.used + estimate > window.limit]:
            last = max(full, key=lambda window: window.ends_at)
            detail = f"the rate limit of {last.limit} tokens has no room for {estimate} more"
            raise ProblemError(429, detail, last.ends_at - now, headers=_token_headers(last, now))
        return Reservation(open_windows, estimate, now)


def _token_headers(window: Window, now: float) -> dict[str, str]:
    return {
        "x-ratelimit-limit-tokens": str(window.limit),
        "x-ratelimit-remaining-tokens": str(max(window.limit - window.used, 0)),
        "x-ratelimit-reset-tokens": f"{math.ceil(window.ends_at - now)}s",
    }
