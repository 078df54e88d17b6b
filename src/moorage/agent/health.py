"""Watches the node's cards, and keeps a signal for each thing that is wrong with one.

Xid errors come from `xid_events` and the `kernel_log`, and last until the controller clears them or the node
reboots. The states in `card_checks` last while NVML shows them. `causes` says what each calls for.
"""

import contextlib
import time
from functools import partial
from pathlib import Path

import pynvml
import structlog

from moorage import clock
from moorage.agent.card_checks import CardHealth, check_card
from moorage.agent.causes import Check, XidError, action_for
from moorage.agent.host import on_host
from moorage.agent.inventory import Device, Inventory, handles, read_inventory
from moorage.agent.kernel_log import BusAddress, KernelLog, bus_address
from moorage.agent.nvml_calls import NvmlCalls
from moorage.agent.registration import offered_devices, with_missing
from moorage.agent.settings import AgentSettings
from moorage.agent.signal_files import SignalFiles, new_signal
from moorage.agent.xid_events import WAIT_SECONDS, WHOLE_CARD, XidEvents
from moorage.api.v1alpha1.faults import MOST_SIGNALS, Action, AgentReport, RepairNote, Signal

log = structlog.get_logger()

_LOOK_SECONDS = 30
_LOOK_AGAIN_SECONDS = 1
"""While a card is silent, and at the soonest after an Xid."""
_BOOT_ID = "/proc/sys/kernel/random/boot_id"
_KERNEL_LOG = "/dev/kmsg"


class HealthWatch:
    """Every method blocks, and only one thread calls them. `home` is the agent's folder on the node."""

    def __init__(self, root: Path, home: Path, settings: AgentSettings, calls: NvmlCalls) -> None:
        self.settings = settings
        self.inventory = read_inventory(calls)
        self._calls = calls
        self._boot_id = on_host(root, _BOOT_ID).read_text().strip()
        self._files = SignalFiles(home / "faults", self._boot_id, self._of_old_record)
        self._kernel_log = KernelLog(on_host(root, _KERNEL_LOG), home / "kernel-log.json", self._boot_id)
        self._events = XidEvents(calls)
        self._card_at: dict[BusAddress, str] = {}
        """Kept from before a fault, since a card that is lost answers nothing."""
        self._most_nvlinks: dict[str, int] = {}
        self._silent: set[str] = set()
        self._let_go = ""
        self._look_due = 0.0

    def report(self) -> AgentReport:
        gravest = sorted(self._files.all(), key=lambda signal: -signal.action.rank)
        return AgentReport(self._boot_id, tuple(gravest[:MOST_SIGNALS]), self._let_go)

    def step(self, note: RepairNote) -> None:
        """Do as the controller's note asks, and watch for a moment."""
        if note.let_go:
            self._close_nvml(note.let_go)
            time.sleep(WAIT_SECONDS)
            return
        # Before anything new is read, so that an error that comes again is not taken for the one cleared.
        if any(signal.id in note.cleared for signal in self._files.all()):
            self._files.remove(note.cleared)
            self._look_due = 0
        if not self._open_nvml():
            time.sleep(WAIT_SECONDS)
            return
        if clock.monotonic() >= self._look_due:
            self._look()
        for address, error in self._kernel_log.new_errors():
            if address in self._card_at:
                self._on_xid(error, self._card_at[address])
            else:
                log.warning("an Xid error names no known card", line=error.text)
        if event := self._events.next():
            # If nothing says which card it was, none can be trusted.
            for card in [event.card] if event.card else self._cards():
                self._on_xid(XidError(event.xid), card, event.gpu_instance)

    def _close_nvml(self, token: str) -> None:
        """A card cannot be reset while any process has NVML open. A call that hangs keeps it open."""
        if not self._let_go and not self._calls.pause():
            return
        if not self._let_go:
            with contextlib.suppress(pynvml.NVMLError):
                self._events.close()
            pynvml.nvmlShutdown()
        self._let_go = token

    def _open_nvml(self) -> bool:
        self._calls.resume()
        if self._let_go and self._calls.ask({"start": pynvml.nvmlInit}):
            self._let_go = ""
            self._look_due = 0
        return not self._let_go

    def _cards(self) -> dict[str, int]:
        """The index of each that is offered."""
        return {device.card: device.card_index for device in self._offered()}

    def _offered(self) -> list[Device]:
        return offered_devices(self.inventory.devices, self.settings)

    def _look(self) -> None:
        found = read_inventory(self._calls)
        readable = {device.card for device in found.devices}
        cards = {card: handle for card, handle in handles(self._calls).items() if card in readable}
        self._events.follow(cards)
        checked = self._calls.ask({h.number: partial(check_card, h.pointer) for h in cards.values()})
        healths = {card: checked[h.number] for card, h in cards.items() if h.number in checked}
        last = [device for device in self.inventory.devices if device.card not in found.empty]
        self.inventory = Inventory(with_missing(last, found.devices), found.links or self.inventory.links)

        silent_before = self._silent
        self._silent = self._cards().keys() - healths.keys()
        for card, index in self._cards().items():
            if card in healths:
                self._on_health(card, healths[card])
            elif card in silent_before:
                # Twice in a row, since one failed call is too little to reboot a node for.
                self._on_silence(card, self._calls.late_seconds(index))
        is_undecided = self._silent - {signal.card for signal in self._files.all()}
        self._look_due = clock.monotonic() + (_LOOK_AGAIN_SECONDS if is_undecided else _LOOK_SECONDS)

    def _on_health(self, card: str, health: CardHealth) -> None:
        self._card_at[bus_address(health.address)] = card
        findings = dict(health.findings)
        most = self._most_nvlinks[card] = max(health.nvlinks, self._most_nvlinks.get(card, 0))
        if health.nvlinks < most:
            findings[Check.NVLINK_DOWN] = f"{health.nvlinks} of its {most} NVLinks are active"
        over = set(Check) - findings.keys()
        self._files.remove([s.id for s in self._files.all() if s.card == card and s.cause in over])
        for check, message in findings.items():
            self._raise(check, message, card)

    def _on_silence(self, card: str, late_seconds: float) -> None:
        if not late_seconds:
            self._raise(Check.CARD_LOST, "NVML no longer finds it", card)
        elif late_seconds >= self.settings.hang_seconds:
            self._raise(Check.CARD_HANGS, f"NVML has not answered for {late_seconds:.0f} s", card)

    def _on_xid(self, error: XidError, card: str, gpu_instance: int = WHOLE_CARD) -> None:
        self._raise(error.cause, error.text or f"NVML reported Xid {error.xid}", card, gpu_instance)
        self._look_due = min(self._look_due, clock.monotonic() + _LOOK_AGAIN_SECONDS)

    def _raise(self, cause: str, message: str, card: str, gpu_instance: int = WHOLE_CARD) -> None:
        if signal := self._signal(cause, message, card, gpu_instance):
            self._files.add(signal)

    def _signal(self, cause: str, message: str, card: str, gpu_instance: int) -> Signal | None:
        action = action_for(cause, self.settings.fault_actions, self.settings.ignored_xids)
        devices = [device for device in self._offered() if device.card == card]
        # A reset or a reboot takes every instance on the card.
        if gpu_instance != WHOLE_CARD and action in (Action.RECORD, Action.PERSON):
            devices = [device for device in devices if device.gpu_instance == gpu_instance] or devices
        if action is Action.NONE or not devices:
            return None
        return new_signal(cause, action, message, card, tuple(device.id for device in devices))

    def _of_old_record(self, device_id: str, xid: int) -> Signal | None:
        device = next((device for device in self.inventory.devices if device.id == device_id), None)
        if device is None:
            return None
        gpu_instance = device.gpu_instance if device.profile else WHOLE_CARD
        return self._signal(XidError(xid).cause, f"NVML reported Xid {xid}", device.card, gpu_instance)


def broken_devices(report: AgentReport) -> set[str]:
    return {device for signal in report.signals if signal.action.closes for device in signal.devices}
