"""The exit code of a run-to-completion pod. RunPod has none, and restarts every container that exits.

So a shell runs the command once, keeps its code in a file and prints it. After each restart it only prints
the code and exits again. The restarts show in the listing, as an uptime that falls behind the clock, and only
then are that pod's logs read. A poll therefore costs no call per pod.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from moorage.burst.identity import digest
from moorage.burst.workload import Workload

# $0 is the mark, $1 the working directory, and the rest the command.
SCRIPT = """\
if [ -s "${TMPDIR:-/tmp}/.$0" ]; then
  read -r _moorage_code < "${TMPDIR:-/tmp}/.$0"
  echo "$0 $_moorage_code"
  exec sleep 2
fi
(if [ -n "$1" ]; then cd "$1" || exit 126; fi; shift; exec "$@")
_moorage_code=$?
echo "$0 $_moorage_code"
echo "$_moorage_code" > "${TMPDIR:-/tmp}/.$0" || exec sleep 2
"""
_IN_DIRECTORY = 'cd "$0" && exec "$@"'
_MARK = re.compile(r"(moorage-exit-[0-9a-f]{16}) ([0-9]{1,3})$")
_FIRST_SLACK_SECONDS = 3
_LARGEST_SLACK_SECONDS = 60
_LOOPING_SECONDS = 120


def mark(name: str) -> str:
    return f"moorage-exit-{digest(name, length=16)}"


def entrypoint(name: str, workload: Workload) -> Sequence[str]:
    if not (workload.finite or workload.working_dir):
        return workload.command
    # A shell drops variables whose names it could not use itself.
    odd = [f"{k}={v}" for k, v in workload.env.items() if not re.fullmatch(r"[A-Za-z_]\w*", k, re.ASCII)]
    command = ["env", "--", *odd, *workload.command] if odd else workload.command
    head = (SCRIPT, mark(name)) if workload.finite else (_IN_DIRECTORY,)
    return ["/bin/sh", "-c", *head, workload.working_dir, *command]


def exit_code(name: str, line: str) -> int | None:
    match = _MARK.search(line)
    return int(match[2]) if match and match[1] == mark(name) else None


def without_mark(line: str) -> str | None:
    """The line as the command wrote it, or None if it is all the wrapper's."""
    match = _MARK.search(line)
    return (line[: match.start()] or None) if match else line


@dataclass
class Uptime:
    """Follows one container's uptime across listings."""

    first_boot: float
    boot: float
    last: int = 0
    slack: float = _FIRST_SLACK_SECONDS
    restarted: bool = False
    """Certain, unlike a suspicion, which figures that RunPod refreshes lazily also raise."""

    def suspicious(self, seconds: int | None, asked_at: float) -> bool:
        if seconds is not None:
            looping = (
                seconds < _LARGEST_SLACK_SECONDS and asked_at - self.first_boot > seconds + _LOOPING_SECONDS
            )
            self.restarted |= seconds < self.last or looping
            self.last = seconds
        return self.restarted or asked_at - (seconds or 0) - self.boot > self.slack

    def cleared(self, now: float) -> None:
        self.boot, self.slack = now - self.last, min(self.slack * 2, _LARGEST_SLACK_SECONDS)
