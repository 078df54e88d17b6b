"""Shell that makes a pod's volumes, for every provider, and that starts its command where nothing can be
mounted.

AWS writes the files on the machine and mounts them. RunPod and Modal take only a command and variables, so
there the files travel in variables, and the container's own /bin/sh writes them before the command starts.
"""

import base64
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from shlex import quote

from moorage.api.v1alpha1.routing import WITHOUT
from moorage.burst.decisions.volumes import is_inside
from moorage.burst.workload import File, Mount, Workload

START_ERROR = 128
"""The exit code that a kubelet gives a container whose command could not be started."""

_FILES = "MOORAGE_FILES_"
# Modal takes 32,768 characters in one variable.
_CHUNK = 30_000
_SHARED_MEMORY = "/dev/shm"

# A mount hides what the image has at its path. Moving that aside destroys nothing, wherever the path leads.
_HIDE = """\
hide() { if [ -f "$1" ] || [ -n "$(ls -A "$1" 2>/dev/null)" ]; then mv "$1" "$1.image" 2>/dev/null || :; fi; }
"""
# $1 is the working directory, and the rest the command.
RUN = f"""\
if [ -n "$1" ]; then mkdir -p "$1" && cd "$1" || exit {START_ERROR}; fi
shift
case $1 in */*) [ -x "$1" ];; *) command -v "$1" >/dev/null;; esac ||
  {{ echo "moorage: $1: no such program in the image" >&2; exit {START_ERROR}; }}
exec "$@"
"""


def write_file(file: File, path: str) -> str:
    """Commands, for a shell with `set -e` and umask 022."""
    data = base64.b64encode(file.content).decode()
    return (
        f"mkdir -p {quote(posixpath.dirname(path))}\n"
        f"printf %s {quote(data)} | base64 -d > {quote(path)}\n"
        f"chmod {file.mode:o} {quote(path)}\n"
    )


def _folders(workload: Workload) -> list[Mount]:
    """The mounts that the shell must make. Every container has shared memory already."""
    own = (mount for mount in workload.mounts if not mount.claim)
    return [mount for mount in own if not (mount.is_empty_dir and mount.path == _SHARED_MEMORY)]


def _set_up(workload: Workload, links: Mapping[str, str]) -> Iterator[str]:
    for mount in _folders(workload):
        path = quote(mount.path)
        yield f"hide {path}\n"
        if mount.is_empty_dir:
            yield f"mkdir -p {path}\nchmod 777 {path} 2>/dev/null || :\n"
        elif not mount.files:
            yield f"mkdir -p {path}\n"
        for file in mount.files:
            inner = file.path.removeprefix(mount.sub_path).lstrip("/")
            yield write_file(file, posixpath.join(mount.path, inner).rstrip("/"))
    for link, target in links.items():
        path = quote(link)
        yield f"hide {path}\nmkdir -p {quote(posixpath.dirname(link))} {quote(target)}\n"
        yield f"if [ -d {path} ]; then rmdir {path}; fi\nln -s {quote(target)} {path}\n"


def file_variables(workload: Workload, links: Mapping[str, str] | None = None) -> dict[str, str]:
    """The variables that `runner` reads. `links` are symbolic links to make, by path."""
    script = "".join(_set_up(workload, links or {}))
    starts = range(0, len(script), _CHUNK)
    return {f"{_FILES}{number}": script[start : start + _CHUNK] for number, start in enumerate(starts)}


def runner(variables: Mapping[str, str]) -> str:
    """Shell that makes the volumes, and then becomes the command. Its arguments are `arguments`."""
    return make_volumes(variables, "moorage") + RUN


def make_volumes(variables: Mapping[str, str], name: str) -> str:
    """Shell that makes the volumes once. Pods that share a claim at /tmp each need their own `name`."""
    if not variables:
        return ""
    note = f"/tmp/.{name}-volumes"
    script = "".join(f"${name}" for name in variables)
    # After a restart that keeps the disk, an emptyDir keeps its content.
    return f"""{_HIDE}\
if [ ! -e {note} ]; then
  (set -e; umask 022; eval "{script}")
  [ $? = 0 ] || {{ echo "moorage: the pod's volumes cannot be written" >&2; exit {START_ERROR}; }}
  true 2>/dev/null > {note}
fi
unset {" ".join(variables)}
"""


def odd_variables(workload: Workload) -> list[str]:
    """Those whose names a shell could not use."""
    return [name for name in workload.env if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII)]


def arguments(workload: Workload) -> Sequence[str]:
    # A shell drops the odd variables, so `env` puts them back.
    odd = [f"{name}={workload.env[name]}" for name in odd_variables(workload)]
    command = ["env", "--", *odd, *workload.command] if odd else workload.command
    return [workload.working_dir, *command]


def objection(workload: Workload) -> str:
    """What cannot be done without real mounts."""
    folders = _folders(workload)
    if folders and not workload.command:
        return f"the volume {folders[0].volume} needs spec.containers[0].command, and /bin/sh in the image"
    scratch = [mount.volume for mount in workload.mounts if mount.is_empty_dir]
    for volume in scratch:
        if scratch.count(volume) > 1:
            return f"it cannot mount the emptyDir {volume} twice"
    for claim in workload.claims:
        for other in workload.mounts:
            if other is not claim and is_inside(other.path, claim.path):
                return f"it cannot mount the volume {other.volume} inside the claim {claim.claim}"
            if other is not claim and is_inside(claim.path, other.path):
                return f"it cannot mount the claim {claim.claim} inside the volume {other.volume}"
    return ""


def too_large(workload: Workload, size: int, limit: int) -> str:
    """The objection to a request of `size` bytes, if it is past the limit, naming its largest files."""
    if size <= limit:
        return ""
    files = [
        (len(file.content), mount.volume, file.path) for mount in workload.mounts for file in mount.files
    ]
    problem = f"the command, env and files make {size} bytes, and it takes {limit}"
    if not files:
        return problem
    files.sort(reverse=True)
    largest = ", ".join(f"{path} of the volume {volume} ({count} bytes)" for count, volume, path in files[:3])
    return f"{problem}. The largest: {largest}. Move them to a claim, or name the volume in {WITHOUT}."
