"""Printing. Data goes to stdout, all else to stderr, and users' text is never taken for markup."""

import sys
from collections.abc import Iterable, Sequence

import msgspec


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


def print_json(data: object) -> None:
    print(msgspec.json.format(msgspec.json.encode(data), indent=2).decode())


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Aligned columns, as kubectl prints them: nothing is wrapped or cut, so grep and awk work."""
    lines = [list(headers), *([plain(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        print("   ".join(cell.ljust(width) for cell, width in zip(line, widths, strict=True)).rstrip())


def configure_logs() -> None:
    """Lines for a terminal; JSON for anything else."""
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
        wrapper_class=structlog.make_filtering_bound_logger(logging.INFO),
        logger_factory=structlog.PrintLoggerFactory(sys.stderr),
    )
