"""A sandbox's folder. The supervisor holds a lock on it for as long as the sandbox runs."""

import contextlib
import fcntl
import os
import signal
import struct
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

import msgspec

from moorage import clock
from moorage.errors import InputError, MoorageError
from moorage.sandbox.control_plane import write_private

FORMAT = 1
_FLOCK = "hhqqi"


class SandboxRecord(msgspec.Struct):
    format: int = FORMAT
    ports: dict[str, int] = {}
    """Tried first at the next start, so that addresses stay as they were."""
    populated: bool = False


class Folder:
    def __init__(self, path: Path | None) -> None:
        home = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state")
        self.path = (path or home / "moorage" / "sandbox").expanduser().absolute()
        self.kubeconfig = self.path / "kubeconfig"
        self.endpoints = self.path / "endpoints.json"
        self.env = self.path / "env"
        self.history_url = f"sqlite:///{quote(str(self.path))}/history.db"
        self.logs = self.path / "logs"
        self._state, self._lock = self.path / "sandbox.json", self.path / "sandbox.lock"

    def open(self) -> SandboxRecord:
        """The stored state, after making the folder if it is new."""
        try:
            self.path.mkdir(parents=True, exist_ok=True, mode=0o700)
            if not self._state.exists():
                for name in ("kubeconfig", "endpoints.json", "env", "pki", "etcd"):
                    if (self.path / name).exists():
                        raise InputError(f"{self.path} is not a sandbox, and its {name} would be overwritten")
                self.save(SandboxRecord())
            state = msgspec.json.decode(self._state.read_bytes(), type=SandboxRecord)
        except OSError as error:
            raise InputError(f"{self.path} cannot be used for a sandbox: {error.strerror}") from error
        except msgspec.DecodeError as error:
            raise InputError(f"{self._state} cannot be read: {error}") from error
        if state.format > FORMAT:
            raise InputError(f"{self.path} was made by a later version of Moorage (format {state.format})")
        return state

    def save(self, state: SandboxRecord) -> None:
        write_private(self._state, msgspec.json.encode(state))

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        with self._lock.open("w") as lock:
            try:
                fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                raise MoorageError(
                    f"a sandbox is running in {self.path}. Stop it with: moorage down --dir {self.path}"
                ) from None
            yield

    def supervisor(self) -> int | None:
        """The kernel names the lock's holder, so a stale or reused process id is never signalled."""
        try:
            with self._lock.open("r+") as lock:
                asked = struct.pack(_FLOCK, fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0)
                kind, *_, pid = struct.unpack(_FLOCK, fcntl.fcntl(lock, fcntl.F_GETLK, asked))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise MoorageError(f"{self._lock}: {error.strerror}") from error
        if kind != fcntl.F_UNLCK and pid <= 0:
            raise MoorageError(f"the sandbox in {self.path} runs in another container. Stop it there.")
        return None if kind == fcntl.F_UNLCK else int(pid)

    def stop(self) -> bool:
        """Stop the sandbox and wait until it has. Returns whether it was running."""
        pid = self.supervisor()
        if pid is None:
            return False
        for number, seconds in ((signal.SIGTERM, 60), (signal.SIGKILL, 10)):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
            deadline = clock.monotonic() + seconds
            while clock.monotonic() < deadline:
                if self.supervisor() != pid:
                    return True
                time.sleep(0.05)
        raise MoorageError(f"the sandbox's process {pid} does not stop")
