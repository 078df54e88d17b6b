from datetime import UTC, datetime

import msgspec
import pytest

from moorage.api import hami
from moorage.api.k8s.nodes import Node
from moorage.api.meta import ObjectMeta, moment
from moorage.api.v1alpha1.faults import Action, Fault, FaultSource, FaultSpec, RepairAttempt, Signal
from moorage.errors import InputError
from moorage.placement.sources.nodes import node_host
from moorage.repair.decisions.breaker import why_it_trips
from moorage.repair.decisions.remedies import next_remedy
from moorage.repair.decisions.signals import lost_registration, read_signals
from moorage.repair.settings import BreakerSettings, RepairSettings
from moorage.runtime.settings import Settings
from tests.support.builders import node, real_node, stock_node
from tests.support.promises import failing

EARLIER, LATER = "2026-01-01T00:00:00Z", "2026-01-02T00:00:00Z"


def signals(manifest, kind="", message="", since=LATER, **own):
    manifest["status"]["conditions"] = [
        {"type": "Ready", "status": "True", "lastTransitionTime": "2026-01-01T12:00:00Z"},
        {"type": kind, "status": "True", "message": message, "lastTransitionTime": since},
    ]
    typed = msgspec.convert(manifest, Node)
    found = read_signals(typed, node_host(typed), [], [], RepairSettings(conditions=own))
    return [(spec.signal.action, spec.signal.card) for spec in found.present.values()]


@pytest.mark.parametrize(
    ("kind", "message", "expected"),
    [
        (
            "GpuMemWatch",
            "ErrorCode:DBE GPU:1 text Recommended Action=COMPONENT_RESET;",
            [("reset", "GPU-a-1")],
        ),
        (
            "SysLogsXIDError",
            "ErrorCode:79 GPU_UUID:GPU-a-0 Recommended Action=RESTART_BM",
            [("reboot", "GPU-a-0")],
        ),
        (
            "SysLogsXIDError",
            "GPU:0 x; y. Recommended Action: RESTART_VM. GPU:1 Recommended Action=CONTACT_SUPPORT;",
            [("reboot", "GPU-a-0"), ("person", "GPU-a-1")],
        ),
        ("GpuPowerWatch", "GPU:0 Recommended Action=NONE;", [("record", "GPU-a-0")]),
        ("GpuDriverWatch", "Recommended Action=SOMETHING_NEW;", [("person", "")]),
        ("GpuPcieWatch", "", [("person", "")]),
        ("KernelDeadlock", "task blocked", [("reboot", "")]),
        ("FrequentKubeletRestart", "", [("record", "")]),
        ("MemoryPressure", "Recommended Action=RESTART_BM", []),
    ],
)
def test_a_condition_of_another_detector_says_what_it_calls_for(kind, message, expected):
    assert signals(node("a", 2), kind, message) == expected


def test_a_condition_from_before_the_node_was_last_ready_reboots_nothing():
    assert signals(node("a"), "KernelDeadlock", since=EARLIER) == [("person", "")]


def test_the_users_table_adds_conditions_and_silences_them():
    assert signals(node("a"), "FanFailed", FanFailed=Action.PERSON) == [("person", "")]
    assert signals(node("a"), "KernelDeadlock", KernelDeadlock=Action.NONE) == []


def test_a_stock_nodes_cards_have_no_names_so_its_fault_is_the_nodes():
    message = "GPU:0 Recommended Action=COMPONENT_RESET"

    assert signals(stock_node("a", 2), "GpuMemWatch", message) == [("reset", "")]


def test_a_card_that_another_plugin_calls_unhealthy_is_left_to_a_person():
    assert signals(failing(real_node("a", 2), 1)) == [("person", "GPU-a-1")]


@pytest.mark.parametrize(("offered", "is_lost"), [("20", True), ("2", False), ("0", False)])
def test_a_registration_is_lost_only_while_its_seats_are_still_offered(offered, is_lost):
    old = msgspec.convert(real_node("a", 2), Node)
    new = msgspec.convert(real_node("a", 0, allocatable={hami.GPU: offered}), Node)

    assert bool(lost_registration(old, new)) == is_lost


def fault(action="reset", on="a", card="GPU-0", at=1000):
    signal = Signal("id", "Xid", Action(action), card=card)
    return Fault(ObjectMeta(on, creation_timestamp=moment(at)), FaultSpec(FaultSource.AGENT, signal, on))


def attempts(remedies):
    return [RepairAttempt(Action(remedy), datetime(2026, 1, 1, tzinfo=UTC)) for remedy in remedies.split()]


@pytest.mark.parametrize(
    ("subject", "of_card", "of_node", "can_reset", "expected"),
    [
        (fault(), "", "reboot", True, "reset"),
        (fault(), "", "", False, "reboot"),
        (fault(), "reset", "", True, "reboot"),
        (fault(), "reboot", "", True, "person"),
        (fault(), "", "reset " * 5, True, "person"),
        (fault("reboot"), "reset", "reset", True, "reboot"),
        (fault("reboot", card=""), "", "reboot", True, "person"),
        (fault(card=""), "", "", True, "reboot"),
        (fault("person"), "", "", True, "person"),
    ],
)
def test_each_remembered_repair_is_a_rung_used_up(subject, of_card, of_node, can_reset, expected):
    assert next_remedy(subject, attempts(of_card), attempts(of_node), can_reset=can_reset).action == expected


@pytest.mark.parametrize(
    ("faults", "gpu_nodes", "reset_at", "trips"),
    [
        ([fault(on=str(n), at=1000 + 40 * n) for n in range(8)], 1000, 0, True),
        ([fault(on=str(n), at=1000 + 50 * n) for n in range(20)], 1000, 0, False),
        ([fault(on=str(n), at=1000 + 50 * n) for n in range(20)], 40, 0, True),
        ([fault(card=str(n)) for n in range(8)], 1000, 0, False),
        ([fault("record", on=str(n)) for n in range(77)], 100, 0, False),
        ([fault(on=str(n)) for n in range(77)], 100, 1000, False),
        ([fault(on=name) for name in "ab"], 2, 0, False),
    ],
)
def test_the_breaker_trips_on_a_burst_and_on_a_slow_leak(faults, gpu_nodes, reset_at, trips):
    assert bool(why_it_trips(faults, gpu_nodes, reset_at, BreakerSettings())) == trips


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ("mode=fix", "repair: Invalid enum value 'fix'"),
        ("burnIn=true", "burnIn needs mode: auto"),
        ("interruptionBudget={count: 1, percent: 5}", "not both"),
        ("interruptionBudget={nodes: 1}", "unknown field `nodes`"),
        ("maintenanceWindows=[{start: '01:00', duration: 1h, timeZone: Mars}]", "repair.maintenanceWindows"),
    ],
)
def test_a_mistake_in_the_settings_is_named(setting, complaint):
    with pytest.raises(InputError, match=complaint):
        Settings(overrides=[f"repair.{setting}"]).section("repair", RepairSettings)
