"""The root of the exception tree. The command line prints these as one line, never as a traceback."""

from collections.abc import Sequence


class MoorageError(Exception):
    """A failure whose message names the cause. The command exits 1."""

    exit_code = 1


class InputError(MoorageError):
    """Something that a user wrote cannot be used. The command exits 2."""

    exit_code = 2


def quoted(text: str, limit: int = 60) -> str:
    """Users' text as it goes into a message: in quotes, on one line, and cut short."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:limit])
    return f'"{shown}..."' if len(text) > limit else f'"{shown}"'


def some(names: Sequence[str], most: int = 3) -> str:
    """The first few of a list that may be long, and how many more it has."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
