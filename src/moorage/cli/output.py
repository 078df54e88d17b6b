"""Printing. Data goes to stdout, all else to stderr, and users' text is never taken for markup."""

import re
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from enum import StrEnum
from typing import TypeVar

T = TypeVar("T")


class Format(StrEnum):
    TABLE = "table"
    WIDE = "wide"
    JSON = "json"
    YAML = "yaml"

    @property
    def is_data(self) -> bool:
        """Whether a program reads it, so that stdout must hold nothing else."""
        return self in (Format.JSON, Format.YAML)

    @property
    def is_wide(self) -> bool:
        return self is Format.WIDE


def plain(text: str) -> str:
    """Text from the cluster, with nothing in it that a terminal would act on."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def say(text: str = "") -> None:
    print(plain(text))


def tell(text: str) -> None:
    """Progress, for people."""
    print(plain(text), file=sys.stderr, flush=True)


def complain(text: str) -> None:
    tell(f"error: {text}")


def print_result(output: Format, result: T, for_people: Callable[[T], None]) -> None:
    """A command's result, in the format that `-o` asks for."""
    if output.is_data:
        print_data(output, result)
    else:
        for_people(result)


def print_data(output: Format, data: object) -> None:
    """JSON and YAML hold the same fields."""
    if output is Format.YAML:
        print_yaml([data])
    else:
        print_json(data)


def print_json(data: object) -> None:
    import msgspec

    print(msgspec.json.format(msgspec.json.encode(data), indent=2).decode())


def print_yaml(documents: Iterable[object]) -> None:
    """kubectl takes more bare words for booleans and numbers than PyYAML does: `y`, `1e3`, `08`."""
    import msgspec
    import yaml

    class Dumper(yaml.SafeDumper):
        pass

    def string(dumper: Dumper, text: str) -> yaml.Node:
        style = None
        if re.fullmatch(r"[yYnN]|[-+]?\.?[0-9][-+.0-9a-fA-FxXoO_]*", text):
            style = "'"
        elif re.search("[\x85\u2028\u2029]", text):
            # YAML 1.1 takes these for line breaks. Only between double quotes are they escaped.
            style = '"'
        return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=style)

    Dumper.add_representer(str, string)
    # Through JSON, so that objects that share a part are not written as YAML aliases.
    copies = msgspec.json.decode(msgspec.json.encode(list(documents)))
    print(yaml.dump_all(copies, Dumper=Dumper, sort_keys=False, allow_unicode=True), end="")


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, as kubectl prints them: nothing is wrapped or cut, so grep and awk work."""
    lines = [list(headers), *([plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("   ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def print_columns(
    output: Format, headers: Sequence[str], rows: Iterable[Sequence[object]], *, wide: Collection[str]
) -> None:
    """A table in which the columns that `wide` names appear only with `-o wide`."""
    shown = [index for index, header in enumerate(headers) if output.is_wide or header not in wide]
    print_table([headers[index] for index in shown], ([row[index] for index in shown] for row in rows))


def configure_logs(*, quiet: bool = False) -> None:
    """Lines for a terminal; JSON for anything else. `quiet` leaves only warnings and errors."""
    import logging

    import structlog

    steps = structlog.processors
    render = (
        [structlog.dev.ConsoleRenderer()]
        if sys.stderr.isatty()
        else [steps.format_exc_info, steps.JSONRenderer()]
    )
    structlog.configure(
        processors=[
            structlog.contextvars.merge_contextvars,
            steps.add_log_level,
            steps.TimeStamper("iso"),
            *render,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING if quiet else logging.INFO),
        logger_factory=lambda *_: structlog.PrintLogger(sys.stderr),
    )
