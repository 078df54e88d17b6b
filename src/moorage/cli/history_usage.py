"""`moorage usage --by` and `--price`, which read history."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moorage.cli.options import pairs
from moorage.errors import InputError, quoted
from moorage.history.decisions.questions import UNKNOWN_USER, Dimension, Totals
from moorage.history.decisions.usage import ANY_MODEL, hourly_usd


class Report(NamedTuple):
    """The same rows for people, for a spreadsheet and for a program."""

    columns: tuple[str, ...]
    cells: list[tuple[object, ...]]
    for_people: list[tuple[str, ...]]
    objects: list[dict[str, object]]


def read_dimensions(text: str) -> tuple[Dimension, ...]:
    words = [word.strip().lower() for word in text.split(",")]
    for word in words:
        if word not in tuple(Dimension):
            raise InputError(f"--by {quoted(word)} is not known. Use any of: {', '.join(Dimension)}.")
    return tuple(map(Dimension, dict.fromkeys(words)))


def read_prices(given: list[str] | None) -> dict[str, float]:
    prices = {}
    for model, text in pairs(given, "--price").items():
        try:
            usd = float(text)
        except ValueError:
            usd = math.nan
        if not 0 <= usd < 1e9 or not (model == ANY_MODEL or any(c.isascii() and c.isalnum() for c in model)):
            raise InputError(
                f"--price {quoted(f'{model}={text}')} is not a model and a price, such as H100=2.50"
            )
        prices[model] = usd
    return prices


def to_ask(by: tuple[Dimension, ...], prices: Mapping[str, float]) -> tuple[Dimension, ...]:
    """A cost needs the model, even where no row shows it."""
    return (*by, Dimension.MODEL) if prices and Dimension.MODEL not in by else by


def report(totals: Totals, by: Sequence[Dimension], prices: Mapping[str, float]) -> Report:
    hours: dict[tuple[str, ...], float] = defaultdict(float)
    usd: dict[tuple[str, ...], float] = defaultdict(float)
    for period, names, gpu_hours in totals.items:
        key = (period, *names[: len(by)])
        hours[key] += gpu_hours
        if prices:
            model = names[to_ask(tuple(by), prices).index(Dimension.MODEL)]
            usd[key] += gpu_hours * hourly_usd(model, prices)

    labels = ("period", *by)
    found = Report((*labels, "gpu_hours", *["cost_usd"] * bool(prices)), [], [], [])
    for key, gpu_hours in hours.items():
        figures = {"gpuHours": round(gpu_hours, 6)}
        shown = [f"{gpu_hours:.3f}"]
        if prices:
            figures["costUSD"] = round(usd[key], 6)
            shown.append(f"{usd[key]:.2f}")
        found.cells.append((*key, *figures.values()))
        found.for_people.append((*(name or UNKNOWN_USER for name in key), *shown))
        named = {label: name or None for label, name in zip(labels, key, strict=True)}
        found.objects.append({**named, **figures})
    return found
