"""What happens to one Fault next.

    Reported -> Closed -> Drained -+-> Resetting ----------------+-> Validating -> Released
                                   +-> DrainingNode -> Rebooting -+

A reset that fails, or whose validation does, goes back to Drained, where the ladder gives the next remedy.
Whatever else fails or runs out of time ends in NeedsPerson.

Each step is decided from what is stored. So a card is closed before any eviction, and an attempt is stored
before its Job is made, simply because the next step is not reached until it is.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from moorage.api.k8s.jobs import Job
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import Pod
from moorage.api.meta import moment
from moorage.api.v1alpha1.faults import (
    Action,
    Fault,
    FaultPhase,
    FaultSource,
    FaultStatus,
    RepairAttempt,
    repair_note_of,
)
from moorage.api.v1alpha1.rollouts import IGNORE
from moorage.disruption.drain import Drain, DrainRules, drain_of
from moorage.ledger.hosts import Host
from moorage.repair.decisions.node_marks import closes_all_cards, cured_signals, is_under_repair, reset_token
from moorage.repair.decisions.remedies import Remedy
from moorage.repair.decisions.signals import BURN_IN, NodeSignals
from moorage.repair.settings import RepairMode, RepairSettings

_SETTLE_SECONDS = 3
"""Faults that come together are all stored by then, so the breaker trips before any is acted on."""
_NVSENTINEL_LABEL = "dgxc.nvidia.com/nvsentinel-state"
_NVSENTINEL_NOTE = "quarantineHealthEvent"


class Wait(NamedTuple):
    reason: str
    until: float = math.inf


@dataclass
class Observed:
    node: Node
    host: Host
    """As it is registered."""
    signals: NodeSignals
    faults: Sequence[Fault]
    """All of the node's."""
    settings: RepairSettings
    now: float
    remedy: Remedy
    turn_wait: Callable[[Action], Wait | None]
    """Why the node cannot have a turn for that remedy now."""
    pods: Sequence[Pod] = ()
    pods_on_card: Sequence[Pod] = ()
    refusals: Mapping[str, str] = field(default_factory=dict)
    slots: Sequence[str] = ()
    job: Job | None = None
    """That of the present phase."""
    has_old_jobs: bool = False
    """Whether a Job of an earlier phase has yet to stop."""
    breaker: str = ""
    """Why it has tripped, if it has."""
    breaker_reset_at: float = 0
    reboot_grace_seconds: float = 180


class FaultStep(NamedTuple):
    status: FaultStatus
    evict: Sequence[Pod] = ()
    needs_job: bool = False
    wake_at: float = math.inf


def next_step(fault: Fault, seen: Observed) -> FaultStep:
    return _Decision(fault, seen).step()


def released(fault: Fault, why: str, now: float) -> FaultStatus:
    return FaultStatus(FaultPhase.RELEASED, moment(now), why, attempts=fault.status.attempts)


class _Decision:
    def __init__(self, fault: Fault, seen: Observed) -> None:
        self._fault = fault
        self._status = fault.status
        self._signal = fault.spec.signal
        self._seen = seen
        self._settings = seen.settings
        self._note = repair_note_of(seen.node)

    def step(self) -> FaultStep:
        if self._status.phase is None:
            return self._move(FaultPhase.REPORTED)
        if why := self._why_it_is_over():
            return self._release(why)
        return {
            FaultPhase.REPORTED: self._reported,
            FaultPhase.CLOSED: self._closed,
            FaultPhase.DRAINED: self._drained,
            FaultPhase.RESETTING: self._resetting,
            FaultPhase.DRAINING_NODE: self._draining_node,
            FaultPhase.REBOOTING: self._rebooting,
            FaultPhase.VALIDATING: self._validating,
            FaultPhase.NEEDS_PERSON: self._needs_person,
        }[self._status.phase]()

    # The phases.

    def _reported(self) -> FaultStep:
        seen = self._seen
        if self._signal.action is Action.RECORD:
            return self._stay("it is only recorded, and takes nothing out of use")
        if why := self._why_hands_off() or self._why_paused():
            return self._stay(why)
        if seen.now < self._fault.created_at + _SETTLE_SECONDS and self._signal.cause != BURN_IN:
            return FaultStep(self._status, wake_at=self._fault.created_at + _SETTLE_SECONDS)
        if self._signal.action is Action.RESET_WHEN_IDLE:
            if self._settings.mode is not RepairMode.AUTO or seen.remedy.action is not Action.RESET:
                return self._stay("it stays in use, and should be reset when it is idle")
            if seen.pods_on_card:
                return self._stay("it stays in use, and will be reset when it is idle")
            if wait := seen.turn_wait(Action.RESET):
                return self._wait(wait)
        return self._move(FaultPhase.CLOSED, closes_node=self._is_about_the_node)

    def _closed(self) -> FaultStep:
        if step := self._hold_back():
            return step
        drain = self._drain_of_the_fault()
        if drain.done:
            return self._move(FaultPhase.DRAINED)
        return self._evict(drain, max(self._fault.phase_began_at, self._seen.breaker_reset_at))

    def _drained(self) -> FaultStep:
        seen = self._seen
        if step := self._hold_back():
            return step
        if not self._drain_of_the_fault().done:
            return self._move(FaultPhase.CLOSED)
        busy = next((other for other in seen.faults if is_under_repair(other)), None)
        if busy and self._signal.action is not Action.PERSON:
            # That repair may cure this too, and must not count as one that it has come back from.
            return self._wait(Wait(f"the fault {busy.key}"))
        remedy = Remedy(Action.VALIDATE) if self._has_rebooted and self._status.attempts else seen.remedy
        if remedy.action is Action.PERSON:
            return self._stop(remedy.why or "nothing automatic cures it", until_cleared=bool(remedy.why))
        if self._settings.mode is not RepairMode.AUTO:
            return self._stay(f"repair.mode is evict, so the next step is yours: {remedy.action}")
        if wait := self._wait_for_the_node(remedy.action) or seen.turn_wait(remedy.action):
            return self._wait(wait)
        if remedy.action is Action.REBOOT:
            return self._move(FaultPhase.DRAINING_NODE, closes_node=True)
        phase = FaultPhase.RESETTING if remedy.action is Action.RESET else FaultPhase.VALIDATING
        return self._move(phase, attempts=self._with_attempt(remedy.action))

    def _resetting(self) -> FaultStep:
        seen = self._seen
        deadline = self._fault.phase_began_at + self._settings.reset_seconds
        if seen.job and seen.job.succeeded:
            return self._move(FaultPhase.VALIDATING, attempts=self._with_attempt_done())
        if self._has_rebooted or (seen.job and seen.job.failed_at) or seen.now >= deadline:
            return self._move(FaultPhase.DRAINED, "its reset failed")
        report = seen.signals.report
        if not (report and report.let_go == reset_token(self._fault)):
            return self._stay("waiting for the agent to close NVML", deadline)
        return self._stay("its Job resets the card", deadline)._replace(needs_job=True)

    def _draining_node(self) -> FaultStep:
        seen = self._seen
        if self._has_rebooted or self._why_hands_off() or self._settings.mode is not RepairMode.AUTO:
            return self._move(FaultPhase.DRAINED, closes_node=self._is_about_the_node)
        deadline = self._fault.phase_began_at + self._settings.drain_seconds
        if not (self._note.cordoned_at and seen.node.spec.unschedulable):
            waits_for = f"the slots of {', '.join(seen.slots)} to move off the node"
        elif not (drain := self._drain_of_the_node()).done:
            return self._evict(drain, self._fault.phase_began_at)
        elif not seen.node.ready:
            waits_for = "the node to be Ready"
        else:
            return self._move(FaultPhase.REBOOTING, attempts=self._with_attempt(Action.REBOOT))
        if seen.now >= deadline:
            return self._stop(f"its drain timed out, waiting for {waits_for}")
        return self._stay(f"waiting for {waits_for}", deadline)

    def _rebooting(self) -> FaultStep:
        """No exit code proves a reboot or its failure: a good one kills its own pod."""
        seen = self._seen
        is_same_boot = seen.node.boot_id in ("", self._status.attempts[-1].boot_id)
        if not is_same_boot and seen.node.ready:
            return self._move(FaultPhase.VALIDATING, attempts=self._with_attempt_done())
        deadline = self._fault.phase_began_at + self._settings.reboot_seconds
        if seen.job and seen.job.failed_at and seen.node.ready:
            deadline = min(deadline, seen.job.failed_at + seen.reboot_grace_seconds)
        if seen.now >= deadline:
            return self._stop("the node did not come back from a reboot in time", closes_node=True)
        step = self._stay("waiting for the node to come back with a new boot ID", deadline)
        return step._replace(needs_job=is_same_boot)

    def _validating(self) -> FaultStep:
        seen = self._seen
        deadline = self._fault.phase_began_at + self._settings.validation_seconds
        if relapse := self._relapse():
            return self._fail_validation(relapse, is_the_card_alone=True)
        if seen.job and seen.job.failed_at:
            return self._fail_validation(f"its validation failed: see the Job {seen.job.key}")
        waits_for = self._what_validation_waits_for()
        if seen.job and seen.job.succeeded and not waits_for:
            done = [
                attempt.remedy.value
                for attempt in self._status.attempts
                if attempt.remedy is not Action.VALIDATE
            ]
            return self._release(
                f"it passed validation after a {done[-1]}" if done else "it passed validation"
            )
        if seen.now >= deadline:
            return self._fail_validation(f"its validation timed out, waiting for {waits_for or 'its Job'}")
        step = self._stay(f"waiting for {waits_for}" if waits_for else "its Job validates it", deadline)
        return step._replace(needs_job=not waits_for)

    def _needs_person(self) -> FaultStep:
        """A pod that a disruption budget has kept on a failed card is still asked to go."""
        if self._why_hands_off() or self._why_paused():
            return FaultStep(self._status)
        return FaultStep(self._status, self._drain_of_the_fault().evict)

    # What they ask.

    @property
    def _is_about_the_node(self) -> bool:
        return not self._signal.card and not closes_all_cards(self._fault)

    @property
    def _has_rebooted(self) -> bool:
        return bool(self._fault.spec.boot_id) and self._seen.node.boot_id not in (
            "",
            self._fault.spec.boot_id,
        )

    def _why_it_is_over(self) -> str:
        status = self._status
        if status.phase in (FaultPhase.RESETTING, FaultPhase.REBOOTING):
            # Nothing can call either back.
            return ""
        if self._fault.spec.cleared:
            return "a person cleared it"
        if status.until_cleared or self._signal.cause == BURN_IN:
            return ""
        if status.attempts and (
            status.phase is FaultPhase.VALIDATING or self._settings.mode is RepairMode.AUTO
        ):
            return ""
        if self._has_rebooted and (self._signal.action is not Action.PERSON or self._is_the_agents):
            return "the node has rebooted since"
        if status.attempts:
            return ""
        if self._signal.id in cured_signals(self._seen.faults):
            return "the repair of another fault covered it"
        return "" if self._seen.signals.lasts(self._fault) else "its signal has gone"

    @property
    def _is_the_agents(self) -> bool:
        return self._fault.spec.source is FaultSource.AGENT

    def _why_hands_off(self) -> str:
        meta = self._seen.node.metadata
        if self._settings.mode is RepairMode.REPORT:
            return "repair.mode is report, so nothing is evicted or repaired"
        if meta.labels.get(IGNORE) == "true":
            return f"the node has the label {IGNORE}"
        if _NVSENTINEL_LABEL in meta.labels or _NVSENTINEL_NOTE in meta.annotations:
            return "NVSentinel is acting on the node"
        return ""

    def _why_paused(self) -> str:
        is_held = self._seen.breaker and self._signal.cause != BURN_IN
        return "the breaker has tripped, so nothing new is begun" if is_held else ""

    def _wait_for_the_node(self, remedy: Action) -> Wait | None:
        seen = self._seen
        if not seen.node.ready:
            return Wait("the node to be Ready")
        for other in seen.faults:
            is_in_the_way = other.spec.signal.card == self._signal.card or other.status.closes_node
            needs_person = other.spec.signal.action is Action.PERSON or other.status.until_cleared
            if other.is_open and needs_person and is_in_the_way:
                return Wait(f"the fault {other.key}, which needs a person")
        if remedy is Action.REBOOT:
            # A reset that hangs cannot be stopped, and the reboot is its cure.
            return None if seen.node.boot_id else Wait("its kubelet to report a boot ID")
        return Wait("an earlier Job to stop") if seen.has_old_jobs else None

    def _drain_of_the_fault(self) -> Drain:
        if self._is_about_the_node:
            return self._drain_of_the_node()
        waited = self._seen.now - self._fault.created_at
        return drain_of(DrainRules(spares_node_pods=False), self._seen.pods_on_card, waited)

    def _drain_of_the_node(self) -> Drain:
        cordoned_at = self._note.cordoned_at or self._seen.now
        return drain_of(DrainRules(cordoned_at=cordoned_at), self._seen.pods, self._seen.now - cordoned_at)

    def _relapse(self) -> str:
        """What shows that the card is no better, if anything does."""
        seen = self._seen
        covered = self._status.attempts[-1].signals
        for other in seen.faults:
            signal = other.spec.signal
            is_new = other.is_open and signal.id not in covered and seen.signals.lasts(other)
            if is_new and signal.action.closes and signal.card == self._signal.card:
                return f"it was followed by {other.summary}"
        # MIG instances may be made some time after the agent has started.
        is_whole_card = self._signal.devices == (self._signal.card,)
        if (
            is_whole_card
            and seen.signals.report
            and all(card.id != self._signal.card for card in seen.host.cards)
        ):
            return "the card has not come back"
        return ""

    def _what_validation_waits_for(self) -> str:
        seen = self._seen
        report = seen.signals.report
        working = {card.id for card in seen.host.cards if card.healthy}
        if not seen.node.ready:
            return "the node to be Ready"
        if self._is_the_agents and (report is None or report.let_go):
            return "the agent to look at the cards again"
        if seen.host.card_fault or not working.issuperset(self._signal.devices):
            return "the node to offer its cards again"
        return ""

    # What they do.

    def _hold_back(self) -> FaultStep | None:
        """A card that a repair has failed to cure stays closed, whatever the mode has become."""
        hands_off = self._why_hands_off()
        if hands_off and not self._status.attempts:
            return self._move(FaultPhase.REPORTED, closes_node=False)
        why = hands_off or self._why_paused()
        return self._stay(why) if why else None

    def _move(self, phase: FaultPhase, message: str = "", **changes: object) -> FaultStep:
        return FaultStep(
            replace(self._status, phase=phase, since=moment(self._seen.now), message=message, **changes)
        )

    def _stay(self, message: str, until: float = math.inf) -> FaultStep:
        return FaultStep(replace(self._status, message=message), wake_at=until)

    def _wait(self, wait: Wait) -> FaultStep:
        return self._stay(f"waiting for {wait.reason}", wait.until)

    def _stop(self, why: str, *, until_cleared: bool = True, closes_node: bool = False) -> FaultStep:
        closes_node |= self._is_about_the_node
        return self._move(FaultPhase.NEEDS_PERSON, why, until_cleared=until_cleared, closes_node=closes_node)

    def _release(self, why: str) -> FaultStep:
        if self._seen.has_old_jobs and self._status.attempts:
            return self._stay("waiting for an earlier Job to stop")
        return FaultStep(released(self._fault, why, self._seen.now))

    def _evict(self, drain: Drain, began_at: float) -> FaultStep:
        seen = self._seen
        deadline = began_at + self._settings.drain_seconds
        waits_for = drain.remaining(seen.refusals)
        if seen.now >= deadline:
            return self._stop(f"its drain timed out, waiting for {waits_for}")
        drain_began_at = self._note.cordoned_at if self._status.closes_node else self._fault.created_at
        wake_at = min(deadline, drain_began_at + drain.next_handover)
        return self._stay(f"waiting for {waits_for}", wake_at)._replace(evict=drain.evict)

    def _fail_validation(self, why: str, *, is_the_card_alone: bool = False) -> FaultStep:
        if self._status.attempts[-1].remedy is Action.RESET:
            return self._move(FaultPhase.DRAINED, why)
        return self._stop(why, closes_node=self._status.closes_node and not is_the_card_alone)

    def _with_attempt(self, remedy: Action) -> tuple[RepairAttempt, ...]:
        """A reboot covers all of the node's faults, and a reset those of its card."""
        covered = [fault.spec.signal for fault in self._seen.faults if fault.is_open]
        if remedy is Action.RESET:
            covered = [signal for signal in covered if signal.card == self._signal.card]
        elif remedy is Action.VALIDATE:
            covered = [self._signal]
        # What needs a person is not cured by the repair of something else.
        curable = [signal for signal in covered if signal.action is not Action.PERSON]
        cards = {signal.card for signal in curable if signal.card and signal.action is not Action.RECORD}
        ids = tuple(signal.id for signal in curable)
        attempt = RepairAttempt(
            remedy, moment(self._seen.now), self._seen.node.boot_id, tuple(sorted(cards))[:64], ids
        )
        # A validation alone has nothing to wait for.
        return (*self._status.attempts, replace(attempt, done=remedy is Action.VALIDATE))

    def _with_attempt_done(self) -> tuple[RepairAttempt, ...]:
        *earlier, last = self._status.attempts
        return (*earlier, replace(last, done=True))
