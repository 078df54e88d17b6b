"""`moorage usage --by` and `--price`, which read history."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from moorage.api.models import is_model
from moorage.errors import InputError, quoted
from moorage.history.decisions.questions import UNKNOWN_USER, Dimension, Totals
from moorage.history.decisions.usage import ANY_MODEL, hourly_usd

# It begins with a digit, since a shell turns $2.50 into .50.
_AMOUNT = re.compile(r"\d{1,9}(\.\d*)?", re.ASCII)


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
    prices: dict[str, float] = {}
    for text in given or ():
        model, usd = _read_price(text)
        if any(_is_same_model(model, earlier) for earlier in prices):
            raise InputError(f"--price names {quoted(model)} twice. Keep one.")
        prices[model] = usd
    return prices


def _read_price(text: str) -> tuple[str, float]:
    model, _, amount = (part.strip() for part in text.partition("="))
    has_words = any(c.isascii() and c.isalnum() for c in model)
    if not _AMOUNT.fullmatch(amount) or not (has_words or model == ANY_MODEL):
        raise InputError(
            f"--price {quoted(text)} is not a model and a price, such as H100=2.50 or L4=0.40. Write no $."
        )
    return model, float(amount)


def _is_same_model(one: str, other: str) -> bool:
    return is_model(one, other) and is_model(other, one)


def unused_prices(totals: Totals, by: Sequence[Dimension], prices: Mapping[str, float]) -> list[str]:
    """Those that fit no model. With `*`, a mistyped one would leave its cards at the wrong price."""
    if ANY_MODEL not in prices or not totals.items:
        return []
    column = to_ask(tuple(by), prices).index(Dimension.MODEL)
    models = {names[column] for _, names, _ in totals.items}
    named = [words for words in prices if words != ANY_MODEL]
    return [words for words in named if not any(is_model(model, words) for model in models)]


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
    columns = (*labels, "gpu_hours", "cost_usd") if prices else (*labels, "gpu_hours")
    found = Report(columns, cells=[], for_people=[], objects=[])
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
