"""Running a program on the host, and writing files there that must survive a reboot."""

import contextlib
import os
import re
import selectors
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

from moorage import clock
from moorage.disruption.runner_variables import OWN_VARIABLE
from moorage.errors import MoorageError

_LOGS_KEPT = 5
_LOOK_SECONDS = 0.2
_HOST_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def switched(name: str, *, default: bool) -> bool:
    return os.environ.get(name, str(default)).strip().lower() == "true"


def adopt_host_environment() -> None:
    """Replace what the runner's image has set with what root has on the host, whose root this now is."""
    own = os.environ.pop(OWN_VARIABLE, "").split(",")
    os.environ.pop("NUMBA_CACHE_DIR", None)
    if "HOME" not in own:
        os.environ["HOME"] = _found_in(Path("/etc/passwd"), r"^root:(?:[^:\n]*:){4}([^:\n]+)") or "/root"
    if "PATH" in own:
        first = os.environ.get("PATH", "")
    else:
        first = _found_in(Path("/etc/environment"), r"""^PATH=["']?([^"'\n]+)""")
    folders = [*filter(None, first.split(":")), *_HOST_PATH.split(":")]
    os.environ["PATH"] = ":".join(dict.fromkeys(folders))


def _found_in(file: Path, pattern: str) -> str:
    """The files are read as text, since `pwd` would load the host's libraries into this process."""
    text = os.fsdecode(file.read_bytes()) if file.is_file() else ""
    match = re.search(pattern, text, re.MULTILINE)
    return match[1] if match else ""


def draft_in(folder: Path) -> Path:
    """Packages run side by side on one host and share folders, each in a PID namespace of its own."""
    return folder / f".moorage-draft-{os.urandom(8).hex()}"


def write_durably(path: Path, text: str = "") -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = draft_in(path.parent)
    with draft.open("w") as stream:
        stream.write(text)
        stream.flush()
        os.fsync(stream.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


class HostRoot:
    """The process has already entered the host's root, so every path here is the host's."""

    def __init__(self) -> None:
        self.root_dir = Path(os.environ.get("SKYHOOK_ROOT_DIR") or "/etc/skyhook")
        self.log_dir = Path(os.environ.get("SKYHOOK_LOG_DIR") or "/var/log/skyhook")
        self.stopping = False
        limit = os.environ.get("SKYHOOK_AGENT_BUFFER_LIMIT", "")
        self._longest_line = int(limit) if limit.isdecimal() and int(limit) else 8192
        signal.signal(signal.SIGTERM, lambda *_: setattr(self, "stopping", True))

    def refuse_if_stopping(self) -> None:
        if self.stopping:
            raise MoorageError("the agent was told to stop, and runs nothing more")

    def run(self, command: Sequence[str], log: Path, cwd: Path, env: Mapping[str, str]) -> int:
        """The exit code; negative for a signal. There is no shell, so arguments stay as they are."""
        env = {**os.environ, **env}
        with contextlib.ExitStack() as stack:
            files = [stack.enter_context(path.open("ab")) for path in self._logs(log)]
            try:
                pipe = subprocess.PIPE
                child = subprocess.Popen(
                    command, cwd=cwd, env=env, stdin=stack.enter_context(_empty()), stdout=pipe, stderr=pipe
                )
            except (OSError, ValueError) as error:
                raise MoorageError(
                    f"{command[0]} cannot be run: {getattr(error, 'strerror', error)}"
                ) from error
            self._relay(child, files)
            return child.wait()

    def _logs(self, log: Path) -> list[Path]:
        if not switched("SKYHOOK_AGENT_WRITE_LOGS", default=True):
            return []
        base = self.log_dir / log
        base.parent.mkdir(parents=True, exist_ok=True)
        new = base.with_name(f"{base.name}-{clock.utc_now():%Y-%m-%d-%H%M%S}.log")
        dated = re.compile(re.escape(base.name) + r"-\d{4}-\d\d-\d\d-\d{6}\.log")
        older = sorted(path for path in base.parent.iterdir() if dated.fullmatch(path.name) and path != new)
        for path in older[: -(_LOGS_KEPT - 1)]:
            path.unlink()
            Path(f"{path}.err").unlink(missing_ok=True)
        return [new, Path(f"{new}.err")]

    def _relay(self, child: "subprocess.Popen[bytes]", files: Sequence[BinaryIO]) -> None:
        """Until the step ends. A daemon that it started may keep the pipes open for good."""
        rests = [b"", b""]

        def emit(index: int, line: bytes) -> None:
            text = f"[{('out', 'err')[index]}]{clock.utc_now().isoformat()} ".encode() + line + b"\n"
            for stream in ((sys.stdout, sys.stderr)[index].buffer, *files[index : index + 1]):
                stream.write(text)
                stream.flush()

        with selectors.DefaultSelector() as selector:
            for index, pipe in enumerate((child.stdout, child.stderr)):
                assert pipe is not None
                selector.register(pipe, selectors.EVENT_READ, index)
            ended = False
            while selector.get_map() and not ended:
                ended = child.poll() is not None
                for key, _ in selector.select(0 if ended else _LOOK_SECONDS):
                    if not (chunk := os.read(key.fd, 2**20)):
                        selector.unregister(key.fileobj)
                    *lines, rests[key.data] = (rests[key.data] + chunk).split(b"\n")
                    if len(rests[key.data]) >= self._longest_line:
                        lines, rests[key.data] = [*lines, rests[key.data]], b""
                    for line in lines:
                        emit(key.data, line)
        for index, rest in enumerate(rests):
            if rest:
                emit(index, rest)


def _empty() -> BinaryIO:
    """An input that is at its end. The host need not have a /dev/null within reach."""
    reading, writing = os.pipe()
    os.close(writing)
    return os.fdopen(reading, "rb")
