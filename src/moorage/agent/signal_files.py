"""The node's signals, in one file for each card. A restart forgets nothing, and removing a file clears it."""

import secrets
from collections.abc import Callable, Collection
from pathlib import Path

import msgspec
import structlog

from moorage.agent.host import write_file
from moorage.api.v1alpha1.faults import LONGEST_MESSAGE, Action, Signal

log = structlog.get_logger()

_MOST_OF_A_CARD = 16


class _File(msgspec.Struct, rename="camel", omit_defaults=True):
    boot_id: str
    signals: list[Signal] = []
    xid: int | None = None
    """All that the first release wrote."""


class SignalFiles:
    """`of_xid` makes the signal for a device and an Xid, if it calls for one."""

    def __init__(self, folder: Path, boot_id: str, of_xid: Callable[[str, int], Signal | None]) -> None:
        self._folder = folder
        self._boot_id = boot_id
        self._of_xid = of_xid
        self._unwritten: dict[str, list[Signal]] = {}
        """A sick node's disk may be full or read-only."""
        folder.mkdir(parents=True, exist_ok=True)

    def all(self) -> list[Signal]:
        return [signal for name in self._names() for signal in self._read(name)]

    def add(self, signal: Signal) -> None:
        """Unless its card has one with that cause already."""
        name = signal.devices[0] if len(signal.devices) == 1 else signal.card
        known = self._read(name)
        if all(other.cause != signal.cause for other in known):
            log.error("a card has a fault", card=signal.card, cause=signal.cause, action=signal.action)
            gravest = sorted([*known, signal], key=lambda one: -one.action.rank)
            self._write(name, gravest[:_MOST_OF_A_CARD])

    def remove(self, ids: Collection[str]) -> None:
        for name in self._names() if ids else []:
            known = self._read(name)
            if any(signal.id in ids for signal in known):
                self._write(name, [signal for signal in known if signal.id not in ids])

    def _names(self) -> list[str]:
        return sorted({file.name for file in self._folder.glob("[!.]*")} | self._unwritten.keys())

    def _read(self, name: str) -> list[Signal]:
        if name in self._unwritten:
            return self._unwritten[name]
        try:
            stored = msgspec.json.decode((self._folder / name).read_bytes(), type=_File)
        except FileNotFoundError:
            return []
        except (msgspec.DecodeError, RecursionError, OSError):
            problem = f"the agent cannot read its file {name} in {self._folder.name}"
            signals = [new_signal("UnreadableRecord", Action.PERSON, problem, name, (name,))]
        else:
            if stored.boot_id == self._boot_id and stored.xid is None:
                return stored.signals
            is_current = stored.boot_id == self._boot_id and stored.xid is not None
            converted = self._of_xid(name, stored.xid or 0) if is_current else None
            signals = [converted] if converted else []
        self._write(name, signals)
        return signals

    def _write(self, name: str, signals: list[Signal]) -> None:
        try:
            if signals:
                write_file(self._folder / name, msgspec.json.encode(_File(self._boot_id, signals)))
            else:
                (self._folder / name).unlink(missing_ok=True)
        except OSError as error:
            log.warning("a fault cannot be written down", card=name, error=str(error))
            self._unwritten[name] = signals
        else:
            self._unwritten.pop(name, None)


def new_signal(cause: str, action: Action, message: str, card: str, devices: tuple[str, ...]) -> Signal:
    return Signal(secrets.token_hex(8), str(cause), action, message[:LONGEST_MESSAGE], card, devices)
