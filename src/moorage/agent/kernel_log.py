"""The Xid errors in the kernel's log. It has those that came while no agent ran, and says more than NVML."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
import structlog

from moorage.agent.causes import FALLEN_OFF_THE_BUS, XidError
from moorage.agent.host import write_file

log = structlog.get_logger()

_LONGEST_RECORD = 8192
_MOST_READS = 20_000
"""In one go, so that a flood of lines keeps the agent from nothing else."""

_ADDRESS = r"([0-9a-f]{4,8}):([0-9a-f]{2}):([0-9a-f]{2})"
_RECORD = re.compile(r"[0-9]{1,4},([0-9]{1,19}),[^;]*;(.*)")
_XID = re.compile(
    rf"NVRM: Xid \((?:PCI:)?(?P<address>{_ADDRESS})[^)]{{0,40}}\): (?P<xid>[0-9]{{1,9}}),", re.I
)
_FALLEN = re.compile(rf"NVRM: [^:]{{0,40}}?(?P<address>{_ADDRESS})\.[0-7].*fallen off the bus", re.I)

BusAddress = tuple[int, ...]


class LoggedXid(NamedTuple):
    address: BusAddress
    error: XidError


class _Position(msgspec.Struct, rename="camel"):
    boot_id: str
    sequence: int


def bus_address(text: str) -> BusAddress:
    """The log and NVML write the domain with different numbers of digits, and only NVML adds the function."""
    match = re.match(_ADDRESS, text, re.I)
    return tuple(int(part, 16) for part in match.groups()) if match else ()


def logged_xid(message: str) -> LoggedXid | None:
    if match := _XID.match(message):
        return LoggedXid(bus_address(match["address"]), XidError(int(match["xid"]), message))
    if match := _FALLEN.match(message):
        return LoggedXid(bus_address(match["address"]), XidError(FALLEN_OFF_THE_BUS, message))
    return None


class KernelLog:
    """`position` is a file that says how far it has been read, so that a restart replays nothing."""

    def __init__(self, device: Path, position: Path, boot_id: str) -> None:
        self._position = position
        self._boot_id = boot_id
        self._partial_line = b""
        self._file: int | None = None
        self._handled_up_to = -1
        try:
            self._file = os.open(device, os.O_RDONLY | os.O_NONBLOCK)
        except OSError as error:
            log.warning("the kernel log cannot be read: set agent.privileged", error=error.strerror)
            return
        try:
            stored = msgspec.json.decode(position.read_bytes(), type=_Position)
            self._handled_up_to = stored.sequence if stored.boot_id == boot_id else -1
        except (OSError, msgspec.DecodeError):
            # What was logged before the first agent may have been dealt with long ago.
            self._note(max((sequence for sequence, _ in self._records()), default=-1))

    def new_errors(self) -> Iterator[LoggedXid]:
        """Each counts as handled once the next is asked for."""
        for sequence, message in self._records():
            found = logged_xid(message)
            if found and sequence > self._handled_up_to:
                yield found
                self._note(sequence)

    def _note(self, sequence: int) -> None:
        with contextlib.suppress(OSError):
            write_file(self._position, msgspec.json.encode(_Position(self._boot_id, sequence)))

    def _records(self) -> Iterator[tuple[int, str]]:
        for chunk in self._chunks():
            *lines, rest = (self._partial_line + chunk).split(b"\n")
            self._partial_line = rest[:_LONGEST_RECORD]
            for line in lines:
                if record := _RECORD.match(line.decode(errors="replace")):
                    yield int(record[1]), record[2]

    def _chunks(self) -> Iterator[bytes]:
        if self._file is None:
            return
        for _ in range(_MOST_READS):
            try:
                chunk = os.read(self._file, _LONGEST_RECORD)
            except BrokenPipeError:
                # The kernel has overwritten what was next. The following read gives the oldest that is left.
                continue
            except OSError:
                return
            if not chunk:
                return
            yield chunk
