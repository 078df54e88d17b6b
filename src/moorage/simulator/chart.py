"""Allocation curves, and bars of waits, as SVG that needs nothing else to be shown."""

import math
from collections.abc import Mapping
from xml.sax.saxutils import escape

from moorage.simulator.summary import Curve

_WIDTH, _HEIGHT = 760, 440
_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 620, 44, 384
_MOST_POINTS = 1200
_BARS_LEFT = 200
_BAR = 16
_LONGEST_LABEL = 26
_UNITS = (("hours", 3600), ("minutes", 60), ("seconds", 1))
# Okabe and Ito's palette, which stays distinct to colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00")


def draw(title: str, across: str, curves: Mapping[str, Curve]) -> str:
    xs = [x for curve in curves.values() for x, _ in curve] or [0]
    low, span = min(xs), max(xs) - min(xs) or 1
    highest = max([y for curve in curves.values() for _, y in curve] + [0.01])
    step_y = _round_step(highest)
    top = min(100, step_y * math.ceil(highest / step_y))

    def x_of(value: float) -> float:
        return round(_LEFT + (value - low) / span * (_RIGHT - _LEFT), 1)

    def y_of(value: float) -> float:
        return round(_BOTTOM - value / top * (_BOTTOM - _TOP), 1)

    parts = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 26, title, 'font-size="15" font-weight="bold"'),
        _text((_LEFT + _RIGHT) / 2, _HEIGHT - 14, across, 'text-anchor="middle"'),
        _text(-(_TOP + _BOTTOM) / 2, 20, "GPU allocated, %", 'text-anchor="middle" transform="rotate(-90)"'),
    ]
    for tick in (step_y * n for n in range(round(top / step_y) + 1)):
        parts.append(f'<path d="M{_LEFT} {y_of(tick)}H{_RIGHT}" stroke="#ddd"/>')
        parts.append(_text(_LEFT - 8, y_of(tick) + 4, f"{tick:g}", 'text-anchor="end"'))
    step_x = _round_step(span)
    for tick in (step_x * n for n in range(math.ceil(low / step_x), math.floor((low + span) / step_x) + 1)):
        parts.append(_text(x_of(tick), _BOTTOM + 18, f"{tick:g}", 'text-anchor="middle"'))
    for index, (name, curve) in enumerate(curves.items()):
        colour, row = _COLOURS[index % len(_COLOURS)], _TOP + 10 + 20 * index
        kept = curve[:: len(curve) // _MOST_POINTS + 1] + curve[-1:]
        points = " ".join(f"{x_of(x)},{y_of(y)}" for x, y in kept)
        parts.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        parts.append(f'<path d="M{_RIGHT + 16} {row - 4}h22" stroke="{colour}" stroke-width="3"/>')
        parts.append(_text(_RIGHT + 44, row, name))
    return _svg(parts, _HEIGHT)


def draw_waits(title: str, seconds: Mapping[str, Mapping[str, float | None]]) -> str:
    """A group of bars for each team. `seconds` is by team and then by series, and None if nothing started."""
    series = list(next(iter(seconds.values())))
    longest = max([value or 0 for own in seconds.values() for value in own.values()] + [1.0])
    unit, size = next((unit, size) for unit, size in _UNITS if longest >= 3 * size or size == 1)
    step = _round_step(longest / size)
    ticks = math.ceil(longest / size / step)
    pixels_a_unit = (_RIGHT - _BARS_LEFT) / (ticks * step)
    group_height = _BAR * len(series) + 14
    bottom = _TOP + 20 + group_height * len(seconds)

    parts = [
        f'<rect width="{_WIDTH}" height="{bottom + 56}" fill="white"/>',
        _text(16, 26, title, 'font-size="15" font-weight="bold"'),
        _text((_BARS_LEFT + _RIGHT) / 2, bottom + 42, f"Mean wait, {unit}", 'text-anchor="middle"'),
    ]
    for tick in (step * n for n in range(ticks + 1)):
        x = round(_BARS_LEFT + tick * pixels_a_unit, 1)
        parts.append(f'<path d="M{x} {_TOP + 14}V{bottom}" stroke="#ddd"/>')
        parts.append(_text(x, bottom + 18, f"{tick:g}", 'text-anchor="middle"'))
    for index, name in enumerate(series):
        x = _BARS_LEFT + 110 * index
        parts.append(f'<rect x="{x}" y="{_TOP - 6}" width="12" height="12" fill="{_COLOURS[index]}"/>')
        parts.append(_text(x + 18, _TOP + 4, name))
    for row, (team, own) in enumerate(seconds.items()):
        top = _TOP + 24 + group_height * row
        label = team if len(team) <= _LONGEST_LABEL else f"{team[:11]}...{team[-12:]}"
        parts.append(_text(_BARS_LEFT - 8, top + _BAR * len(series) / 2 + 3, label, 'text-anchor="end"'))
        for index, value in enumerate(own.values()):
            y = top + _BAR * index
            width = round((value or 0) / size * pixels_a_unit, 1)
            shown = "none started" if value is None else f"{value / size:.1f}"
            box = f'x="{_BARS_LEFT}" y="{y}" width="{width}" height="{_BAR - 2}"'
            parts.append(f'<rect {box} fill="{_COLOURS[index]}"/>')
            parts.append(_text(_BARS_LEFT + width + 6, y + _BAR - 4, shown))
    return _svg(parts, bottom + 56)


def _svg(parts: list[str], height: int) -> str:
    frame = f'viewBox="0 0 {_WIDTH} {height}" font-family="sans-serif" font-size="12" role="img"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *parts, "</svg>\n"])


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" {style}>{escape("".join(filter(str.isprintable, text)))}</text>'


def _round_step(span: float) -> float:
    """1, 2 or 5 times a power of ten, giving at most eight ticks."""
    power = 10.0 ** math.floor(math.log10(span / 8))
    return next(power * factor for factor in (1, 2, 5, 10) if span / (power * factor) <= 8)
