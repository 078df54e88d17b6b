"""Tells the cycle which gangs lack members that are yet to be made, so that it keeps room for them.

There are three causes: a fault, which repair notes on the node; a member that is deleted or fails; and
workers that are made only once their leader runs.
"""

import contextlib
import math
from collections.abc import Sequence

from moorage import clock
from moorage.api.fields import seconds
from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import Pod
from moorage.api.operators.gangs import role_of
from moorage.api.v1alpha1.faults import LostMember, repair_note_of
from moorage.errors import InputError
from moorage.placement.gangs.replacements import Loss
from moorage.placement.queue.waiting import Waiting
from moorage.runtime.runtime import Runtime
from moorage.scheduling.decisions.gangs import is_live
from moorage.scheduling.decisions.intake import as_waiting
from moorage.scheduling.settings import SchedulingSettings
from moorage.scheduling.state import SchedulingState

# A leader that serves a large model may take this long to become ready.
_LEADER_SECONDS = 3600
_LONGEST_GRACE_SECONDS = 600


def _gone_at(pod: Pod) -> float:
    """Some controllers make the replacement only then."""
    now = clock.now()
    return min(seconds(pod.metadata.deletion_timestamp, now), now + _LONGEST_GRACE_SECONDS)


class GangLosses:
    def __init__(self, runtime: Runtime, settings: SchedulingSettings, state: SchedulingState) -> None:
        self._runtime = runtime
        self._settings = settings
        self._members = state.members
        self._on_nodes: dict[str, Sequence[LostMember]] = {}
        self._by_faults: dict[str, Loss] = {}
        self._departed: dict[str, dict[str, tuple[Pod, float]]] = {}
        """By gang and UID, each with until when its room is kept."""
        self._told: dict[str, Loss] = {}
        self._changed: set[str] = set()
        runtime.nodes.subscribe(self._on_node)
        runtime.pods.subscribe(self._on_pod)
        state.listeners.append(self._on_gang)

    def _on_node(self, old: Node | None, new: Node | None) -> None:
        node = new or old
        assert node is not None
        lost = repair_note_of(new).lost_members if new else ()
        if lost == self._on_nodes.get(node.key, ()):
            return
        self._on_nodes[node.key] = lost
        if not lost:
            del self._on_nodes[node.key]
        # At the start, nodes are listed before pods.
        self._runtime.cycle.before_next[self._read_faults] = None
        self._runtime.ledger.notify()

    def _on_pod(self, old: Pod | None, new: Pod | None) -> None:
        pod = new or old
        assert pod is not None
        was_live = is_live(old) if old else bool(pod.spec.node_name and pod.terminating and not pod.ended)
        if not was_live or (new and (is_live(new) or new.status.phase == "Succeeded")):
            return
        key = self._runtime.gang_of(pod)
        is_victim = pod.metadata.uid in self._runtime.cycle.nominations.doomed()
        if (
            key in self._members
            and pod.spec.scheduler_name in self._settings.scheduler_names
            and not is_victim
        ):
            until = _gone_at(pod) + self._settings.gang_timeout_seconds
            self._departed.setdefault(key, {})[pod.metadata.uid] = (pod, until)
            self._note(key)

    def _on_gang(self, key: str) -> None:
        gang = self._runtime.cycle.gangs.get(key)
        if key not in self._members:
            self._departed.pop(key, None)
            self._changed.discard(key)
        if key in self._told or (gang and gang.stand_ins):
            self._note(key)

    def _note(self, key: str) -> None:
        self._changed.add(key)
        self._runtime.cycle.before_next[self._tell_cycle] = None
        self._runtime.ledger.notify()

    def _read_faults(self) -> None:
        by_gang: dict[str, list[LostMember]] = {}
        for lost in self._on_nodes.values():
            for member in lost:
                if member.until > self._runtime.ledger.now:
                    by_gang.setdefault(member.gang, []).append(member)
        losses = {key: loss for key, lost in by_gang.items() if (loss := self._by_fault(key, lost))}
        self._changed.update(self._by_faults, losses)
        self._by_faults = losses
        self._tell_cycle()

    def _tell_cycle(self) -> None:
        for key in sorted(self._changed):
            losses = (find(key) for find in (self._by_faults.get, self._workers_to_come, self._by_departure))
            loss = next((one for one in losses if one and one.until > self._runtime.ledger.now), None)
            if loss or key in self._told:
                self._runtime.cycle.replacements.expect(key, loss)
            self._told.pop(key, None)
            if loss:
                self._told[key] = loss
        self._changed.clear()

    def _workers_to_come(self, key: str) -> Loss | None:
        gangs = self._runtime.cycle.gangs
        gang = gangs.get(key)
        if gang is None or not gang.stand_ins:
            return None
        running = gang.running(self._runtime.ledger)
        until = max((claim.started for claim in running), default=math.inf) + _LEADER_SECONDS
        to_come = tuple(gang.members_to_come(running))
        return Loss(gangs.size(key), to_come, until, outlasts_members=False) if to_come else None

    def _by_departure(self, key: str) -> Loss | None:
        now = self._runtime.ledger.now
        departed = {uid: one for uid, one in self._departed.pop(key, {}).items() if one[1] > now}
        gang = self._runtime.cycle.gangs.get(key)
        running = [claim.id for claim in gang.running(self._runtime.ledger)] if gang else []
        lacking = min(gang.lacking(running), len(departed)) if gang and running else 0
        if not (gang and lacking):
            return None
        self._departed[key] = departed
        try:
            leaving = tuple(self._replacement_of(pod) for pod, _ in departed.values())
        except InputError:
            return None
        until = max(until for _, until in departed.values())
        return Loss(len(running) + len(gang.succeeded) + lacking, leaving, until, outlasts_members=False)

    def _by_fault(self, key: str, lost: Sequence[LostMember]) -> Loss | None:
        leaving = tuple(filter(None, (self._as_waiting(member) for member in lost)))
        if not leaving:
            return None
        return Loss(max(member.size for member in lost), leaving, max(member.until for member in lost))

    def _replacement_of(self, pod: Pod) -> Waiting:
        return as_waiting(pod, self._settings, self._runtime.devices.reader, as_new=True)

    def _as_waiting(self, lost: LostMember) -> Waiting | None:
        """If the pod went before this process saw it, another of its role stands for it."""
        earlier = self._by_faults.get(lost.gang)
        for member in earlier.leaving if earlier else ():
            if member.id == lost.uid:
                return member
        members = self._members.get(lost.gang, {})
        for pod in [members[lost.uid]] if lost.uid in members else members.values():
            if pod.spec.scheduler_name not in self._settings.scheduler_names:
                return None
            with contextlib.suppress(InputError):
                waiting = self._replacement_of(pod)
                if role_of(pod) == lost.role:
                    waiting.id = lost.uid
                    return waiting
        return None
