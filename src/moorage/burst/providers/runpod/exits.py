"""How a job's start and exit code get out of RunPod, which reports neither.

RunPod restarts a container that exits, and may wipe its disk when it does. So a shell prints a mark, runs the
command, prints its code, and then stays alive until the pod is deleted. `watch` reads the marks in the logs.
"""

import re
from collections.abc import Mapping, Sequence

from moorage.burst.identity import digest
from moorage.burst.providers import start_script
from moorage.burst.workload import Workload

# $0 is the mark. If the container dies and the disk is kept, the note stops a second run, and gives the code
# of a killed process. If it is wiped, the second start shows by its random id.
# The note is written again once the volumes are made, since one of them may have replaced its folder.
_JOB = """\
_moorage_note="${TMPDIR:-/tmp}/.$0"
if [ -s "$_moorage_note" ]; then
  read -r _moorage_code < "$_moorage_note"
else
  read -r _moorage_boot < /proc/sys/kernel/random/uuid
  echo "$0 start $_moorage_boot"
  echo 137 2>/dev/null > "$_moorage_note"
  (
%(make_volumes)s\
echo 137 2>/dev/null > "$_moorage_note"
%(run)s  )
  _moorage_code=$?
  echo "$_moorage_code" 2>/dev/null > "$_moorage_note"
fi
while :; do echo "$0 $_moorage_code"; sleep 60 || exit; done
"""
_EXIT = re.compile(r"(moorage-exit-[0-9a-f]{16}) ([0-9]{1,3})$")
_START = re.compile(r"(moorage-exit-[0-9a-f]{16}) start ?([-0-9a-f]*)$")


def mark(name: str) -> str:
    return f"moorage-exit-{digest(name, length=16)}"


def entrypoint(name: str, workload: Workload, file_variables: Mapping[str, str]) -> Sequence[str]:
    if not (workload.finite or workload.working_dir or file_variables):
        return workload.command
    make_volumes = start_script.make_volumes(file_variables, f"moorage-{digest(name, length=16)}")
    if workload.finite:
        head = (_JOB % {"make_volumes": make_volumes, "run": start_script.RUN}, mark(name))
    else:
        head = (make_volumes + start_script.RUN, "moorage")
    return ["/bin/sh", "-c", *head, *start_script.arguments(workload)]


def exit_code(name: str, line: str) -> int | None:
    match = _EXIT.search(line)
    return int(match[2]) if match and match[1] == mark(name) else None


def start_id(name: str, line: str) -> str | None:
    match = _START.search(line)
    return match[2] if match and match[1] == mark(name) else None


def is_exit(line: str) -> bool:
    return _EXIT.search(line) is not None


def without_mark(line: str) -> str | None:
    """The line as the command wrote it, or None if it is all the wrapper's."""
    match = _EXIT.search(line) or _START.search(line)
    return (line[: match.start()] or None) if match else line
