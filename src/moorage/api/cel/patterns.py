"""Regular expressions. RE2 has Go's syntax, and takes time in proportion to the text."""

from functools import lru_cache
from typing import Any

from moorage.api.cel.values import EvaluationError
from moorage.errors import quoted

_MEMORY_BYTES = 256 * 1024
_COST_OF_A_BAD_PATTERN = 2000
_COST_OF_A_UNICODE_CLASS = 200


def matches(text: str, pattern: str) -> bool:
    return _compiled(pattern).search(text) is not None


def find(text: str, pattern: str) -> str:
    match = _compiled(pattern).search(text)
    return match.group() if match else ""


def find_all(text: str, pattern: str, limit: int = -1) -> tuple[str, ...]:
    found = []
    end = -1
    for match in _compiled(pattern).finditer(text):
        # Go leaves out an empty match that touches the one before it.
        if match.end() != end:
            found.append(match.group())
        end = match.end()
    return tuple(found if limit < 0 else found[:limit])


def cost_to_compile(pattern: str) -> int:
    """What can be told without compiling."""
    return len(pattern) // 4 + _COST_OF_A_UNICODE_CLASS * pattern.lower().count("\\p")


def cost_to_search(text: str, pattern: str) -> int:
    program = _compile(pattern)
    if program is None:
        return _COST_OF_A_BAD_PATTERN
    return (20 + int(program.programsize) // 2) * (1 + len(text) // 128)


def _compiled(pattern: str) -> Any:
    program = _compile(pattern)
    if program is None:
        raise EvaluationError(
            f"{quoted(pattern)} is not a regular expression in RE2's syntax, or is too large"
        )
    return program


@lru_cache(maxsize=128)
def _compile(pattern: str) -> Any:
    # Imported here, so that a command that meets no selector does not pay for it.
    import re2

    options = re2.Options()
    options.max_mem = _MEMORY_BYTES
    options.log_errors = False
    options.never_capture = True
    try:
        return re2.compile(pattern, options)
    except re2.error:
        return None
