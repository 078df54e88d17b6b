"""The lines that a machine writes to its serial console, which EC2 shows with no agent and no role.

The container's own lines get a prefix, so none of them can pass for a mark.
"""

import re
from typing import NamedTuple

START, EXIT, LOG = "moorage-start", "moorage-exit", "moorage-log"
PULL_FAILED, MOUNT_FAILED = "pull", "mount"

_EXIT = re.compile(rf"^{EXIT} ([0-9]{{1,3}}|{PULL_FAILED}|{MOUNT_FAILED})\s*$", re.MULTILINE)
_START = re.compile(rf"^{START}\s*$", re.MULTILINE)
_LOG = re.compile(rf"^{LOG} ([0-9]{{1,18}}) (.*?)\r*\n", re.MULTILINE)


class Console(NamedTuple):
    started: bool
    outcome: str
    """An exit code, PULL_FAILED, MOUNT_FAILED, or nothing."""
    lines: dict[int, str]
    """The container's output, by line number."""


def read_console(text: str) -> Console:
    lines = {int(number): line for number, line in _LOG.findall(text)}
    outcomes = _EXIT.findall(text)
    return Console(bool(lines or _START.search(text)), outcomes[-1] if outcomes else "", lines)
