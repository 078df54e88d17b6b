"""What the agent makes of Xids, of NVML's states and of cards that fall silent, on the stub of NVML."""

import os
import random
import time

import msgspec
import pytest

from moorage.agent import health
from moorage.agent.health import HealthWatch, broken_devices
from moorage.agent.monitor import Monitor
from moorage.agent.nvml_calls import NvmlCalls
from moorage.agent.settings import AgentSettings
from moorage.api.v1alpha1.faults import RepairNote


class Machine:
    """A node's root, in which the kernel's log is a plain file."""

    def __init__(self, root, nvml):
        self.root = root
        self.nvml = nvml
        self.home = root / "home"
        self.home.mkdir()
        self.kmsg = root / "dev/kmsg"
        self.kmsg.parent.mkdir()
        (root / "proc/sys/kernel/random").mkdir(parents=True)
        self.boot("first")

    def boot(self, boot_id):
        (self.root / "proc/sys/kernel/random/boot_id").write_text(f"{boot_id}\n")
        self.kmsg.write_bytes(b"")
        self.sequence = 0

    def start(self, wait_seconds=10, **settings):
        self.calls = NvmlCalls(wait_seconds)
        self.watch = HealthWatch(self.root, self.home, msgspec.convert(settings, AgentSettings), self.calls)
        return self.step()

    def log(self, message):
        self.sequence += 1
        with self.kmsg.open("ab") as stream:
            stream.write(f"4,{self.sequence},5000,-;{message}\n".encode())

    def step(self, **note):
        """The action and the devices of each cause."""
        self.watch.step(RepairNote(**note))
        return {s.cause: (s.action, *s.devices) for s in self.watch.report().signals}

    def until(self, cause):
        deadline = time.monotonic() + 30
        while cause not in (seen := self.step()):
            assert time.monotonic() < deadline
        return seen


@pytest.fixture
def machine(stub, tmp_path, monkeypatch):
    monkeypatch.setattr(health, "_LOOK_SECONDS", 0)
    monkeypatch.setattr(health, "_LOOK_AGAIN_SECONDS", 0)
    monkeypatch.setattr("moorage.agent.xid_events.WAIT_SECONDS", 0.01)
    monkeypatch.setattr(health, "WAIT_SECONDS", 0.01)
    yield Machine(tmp_path, stub)
    for pattern in ("hang-*", "lost-*", "health-*"):
        for file in stub.folder.glob(pattern):
            file.unlink()


@pytest.mark.parametrize(
    ("event", "settings", "expected"),
    [
        ((1, 79), {}, ("reboot", "GPU-b")),
        ((1, 95), {}, ("reset", "GPU-b")),
        ((1, 109), {}, ("reset", "GPU-b")),
        ((1, 9999), {}, ("person", "GPU-b")),
        *(((1, xid), {}, None) for xid in (13, 31, 45, 63, 94)),
        ((4, 48, 6), {}, ("reset", "MIG-1", "MIG-2")),
        ((4, 9999, 6), {}, ("person", "MIG-2")),
        ((1, 109), {"ignoredXids": [109]}, None),
        ((1, 13), {"ignoredXids": [109]}, ("person", "GPU-b")),
        ((1, 13), {"faultActions": {"Xid13": "record"}}, ("record", "GPU-b")),
        ((1, 79), {"excludeCards": [1]}, None),
    ],
)
def test_an_xid_calls_for_what_the_table_says(machine, event, settings, expected):
    machine.start(**settings)
    machine.nvml.raise_xid(*event)

    assert machine.step() == ({f"Xid{event[1]}": expected} if expected else {})


def test_a_cause_that_does_not_exist_is_refused_by_name():
    with pytest.raises(msgspec.ValidationError, match=r'faultActions has "95"\. Write an Xid as Xid74'):
        msgspec.convert({"faultActions": {"95": "none"}}, AgentSettings)


@pytest.mark.parametrize(
    ("state", "cause", "action"),
    [
        ("1 0 0 0 16", "DriverAsksForReset", "reset"),
        ("2 0 0 0 16", "DriverAsksForReboot", "reboot"),
        ("99 0 0 0 16", "DriverAsksForRecovery", "record"),
        ("0 2 0 0 16", "UncorrectedEcc", "record"),
        ("0 0 1 0 16", "RemapPending", "resetWhenIdle"),
        ("0 0 1 1 16", "RemapFailed", "person"),
        ("0 0 0 0 8", "NarrowLink", "record"),
    ],
)
def test_a_state_is_a_signal_for_as_long_as_nvml_shows_it(machine, state, cause, action):
    file = machine.nvml.folder / "health-GPU-c"
    file.write_text(state)
    assert machine.start() == {cause: (action, "GPU-c")}
    report = machine.watch.report()
    assert broken_devices(report) == ({"GPU-c"} if action in ("reset", "reboot", "person") else set())

    machine.start()
    assert machine.watch.report() == report
    file.unlink()
    assert machine.step() == {}


def test_an_nvlink_that_goes_down_is_recorded(machine):
    cards = (machine.nvml.folder / "cards").read_text()
    machine.start()
    machine.nvml.plug_in(cards.replace("GPU-a -1 24576 0 1", "GPU-a -1 24576 0 -1").splitlines())
    seen = machine.step()
    machine.nvml.plug_in(cards.splitlines())

    assert seen == {"NvLinkDown": ("record", "GPU-a")}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("NVRM: Xid (PCI:0000:02:00): 48, pid=7, name=python, DBE", {"Xid48": ("reset", "GPU-c")}),
        ("NVRM: Xid (0000:02:00): 62, halt", {"Xid62": ("reset", "GPU-c")}),
        ("NVRM: GPU 0000:02:00.0: GPU has fallen off the bus.", {"Xid79": ("reboot", "GPU-c")}),
        ("NVRM: Xid (PCI:0000:02:00): 149, NETIR Fatal XC0 i0", {"FatalNvLinkError": ("reset", "GPU-c")}),
        ("NVRM: Xid (PCI:0000:02:00): 149, NETIR Nonfatal XC0 i0", {"Xid149": ("record", "GPU-c")}),
        (
            "NVRM: Xid (PCI:0000:02:00): 154, GPU recovery action changed from 0x0 (None) to 0x2 (Reboot)",
            {"DriverAsksForRebootInLog": ("reboot", "GPU-c")},
        ),
        ("NVRM: Xid (PCI:0000:02:00): 154, GPU recovery action changed from 0x1 (Reset) to 0x0 (None)", {}),
        ("NVRM: Xid (PCI:0000:77:00): 79, of no card here", {}),
        ("job[7]: NVRM: Xid (PCI:0000:02:00): 79, quoted by somebody", {}),
    ],
)
def test_a_line_of_the_kernels_log_names_its_card_by_address(machine, line, expected):
    machine.start()
    machine.log(line)

    assert machine.step() == expected


def test_garbled_lines_stop_nothing(machine):
    machine.start()
    dice = random.Random(0)
    line = b"4,1,5000,-;NVRM: Xid (PCI:0000:02:00): 95, pid=7"
    garbage = [dice.randbytes(size) for size in (1, 300, 100_000)]
    garbage += [line[:cut] for cut in range(line.index(b"95,") + 3)]
    garbage += [line.replace(b"95", other) for other in (b"9" * 5000, b"-1", b"\xff", "\u0669".encode())]
    garbage.append(b"4," + b"9" * 19 + b",0,-;a sequence number from the future")
    machine.kmsg.write_bytes(b"\n".join(garbage) + b"\n")
    machine.log("NVRM: Xid (PCI:0000:00:00): 119, \x00 and still read")

    assert machine.step() == {"Xid119": ("reset", "GPU-a")}


def test_the_log_is_read_once_and_from_when_the_first_agent_came(machine):
    machine.log("NVRM: Xid (PCI:0000:00:00): 79, long before any agent")
    assert machine.start() == {}
    machine.log("NVRM: Xid (PCI:0000:00:00): 95, while the agent was down")
    assert list(machine.start()) == ["Xid95"]

    assert machine.step(cleared=(machine.watch.report().signals[0].id,)) == {}
    assert machine.start() == {}

    machine.boot("second")
    machine.log("NVRM: Xid (PCI:0000:00:00): 62, before the agent of this boot")
    assert list(machine.start()) == ["Xid62"]


def test_a_fault_outlives_the_agent_but_not_the_boot_or_its_file(machine):
    machine.start()
    for line in (0, 1):
        machine.nvml.raise_xid(line, 79 + 16 * line)
        machine.step()
    assert list(machine.start()) == ["Xid79", "Xid95"]
    (machine.home / "faults/GPU-a").unlink()
    assert list(machine.step()) == ["Xid95"]
    machine.boot("second")
    assert machine.start() == {}


def test_the_first_releases_files_are_read_by_todays_table_and_a_torn_one_closes_its_card(machine):
    (machine.home / "faults").mkdir()
    files = {"GPU-a": ("first", 79), "GPU-b": ("earlier", 95), "GPU-c": ("first", 94)}
    for card, (boot_id, xid) in files.items():
        (machine.home / "faults" / card).write_text(f'{{"bootId":"{boot_id}","xid":{xid}}}')
    (machine.home / "faults/GPU-d").write_text("{")

    assert machine.start() == {"UnreadableRecord": ("person", "GPU-d"), "Xid79": ("reboot", "GPU-a")}


def test_a_fault_that_cannot_be_written_down_is_still_reported(machine):
    machine.start()
    (machine.home / "faults").rmdir()
    machine.nvml.raise_xid(0, 95)

    assert machine.step() == {"Xid95": ("reset", "GPU-a")}


def test_a_card_that_vanishes_is_lost_at_the_second_look_and_stays_listed(machine):
    machine.start()
    lost = machine.nvml.folder / "lost-GPU-a"
    lost.touch()

    assert [machine.step(), machine.step()] == [{}, {"CardLost": ("reboot", "GPU-a")}]
    assert machine.watch.inventory.devices[0].id == "GPU-a"
    lost.unlink()
    assert machine.step() == {}


@pytest.mark.slow
def test_a_call_that_hangs_costs_one_thread_and_the_other_cards_are_still_watched(machine, tmp_path):
    machine.start(wait_seconds=0.8, hangSeconds=1)
    hang = machine.nvml.folder / "hang-GPU-a"
    hang.touch()
    assert machine.until("CardHangs") == {"CardHangs": ("reboot", "GPU-a")}
    threads = len(os.listdir("/proc/self/task"))  # noqa: PTH208

    machine.nvml.raise_xid(1, 95)
    assert machine.step()["Xid95"] == ("reset", "GPU-b")
    monitor = Monitor("a", tmp_path, machine.calls)
    monitor.look(machine.watch.inventory.devices, set(), {}, [])
    used = {sample.labels["device_uuid"] for sample in next(monitor.collect()).samples}
    assert used == {"GPU-b", "GPU-c", "GPU-d", "MIG-1", "MIG-2"}
    machine.step(let_go="reset")
    assert machine.watch.report().let_go == ""
    while len(os.listdir("/proc/self/task")) > threads:  # noqa: PTH208
        time.sleep(0.01)

    hang.unlink()
    while "CardHangs" in machine.step():
        pass


def test_nvml_is_closed_for_a_reset_and_an_error_that_comes_again_is_a_new_signal(machine):
    machine.start()
    machine.nvml.raise_xid(0, 95)
    machine.step()
    (first,) = machine.watch.report().signals

    while machine.watch.report().let_go != "reset":
        machine.step(let_go="reset")
    assert not (machine.nvml.folder / "open").exists()
    machine.log("NVRM: Xid (PCI:0000:00:00): 95, straight after the reset")
    machine.step(cleared=(first.id,))

    (second,) = machine.watch.report().signals
    assert (machine.nvml.folder / "open").exists()
    assert (second.cause, second.id != first.id, machine.watch.report().let_go) == ("Xid95", True, "")
