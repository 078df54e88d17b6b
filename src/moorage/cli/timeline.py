"""Windows and amounts drawn on one line of time, in plain text."""

from collections.abc import Sequence
from datetime import tzinfo
from typing import NamedTuple

from moorage.api.meta import moment
from moorage.cli.times import show_time

WIDTH = 56
_DAY = 86400


class Axis(NamedTuple):
    start: float
    end: float

    @classmethod
    def around(cls, now: float, windows: Sequence[tuple[float, float]]) -> "Axis":
        """From now to the last start or end, with room to show that a window stays open."""
        last = max(
            (instant for window in windows for instant in window if now < instant < 2**40), default=now + _DAY
        )
        still_open = any(end > last for _, end in windows)
        return cls(now, last + (last - now) / 8 if still_open else last)

    def cells(self) -> list[tuple[float, float]]:
        step = (self.end - self.start) / WIDTH
        return [(self.start + index * step, self.start + (index + 1) * step) for index in range(WIDTH)]

    def bar(self, start: float, end: float) -> str:
        cells = "".join("#" if start < until and since < end else "." for since, until in self.cells())
        return f"|{cells}{'>' if end > self.end else '|'}"

    def scale(self, zone: tzinfo | None) -> str:
        left, right = (show_time(moment(instant // 60 * 60), zone) for instant in self)
        return f"{left} {right:>{WIDTH + 1 - len(left)}}"


def level(amount: int, most: int) -> str:
    filled = -(-amount * 32 // most) if most else 0
    return f"|{'#' * filled}{'.' * (32 - filled)}|"
