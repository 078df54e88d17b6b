"""Tells the cycle which gangs are losing members to faults, from the notes that repair leaves on nodes."""

import contextlib
from collections.abc import Mapping, Sequence

from moorage.api.k8s.nodes import Node
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.faults import LostMember, repair_note_of
from moorage.errors import InputError
from moorage.placement.gangs.replacements import Loss
from moorage.placement.queue.waiting import Waiting
from moorage.runtime.runtime import Runtime
from moorage.scheduling.decisions.intake import as_waiting
from moorage.scheduling.settings import SchedulingSettings


class GangLosses:
    def __init__(
        self, runtime: Runtime, settings: SchedulingSettings, members: Mapping[str, Mapping[str, Pod]]
    ) -> None:
        """`members` are the pods of each gang, by UID."""
        self._runtime = runtime
        self._settings = settings
        self._members = members
        self._on_nodes: dict[str, Sequence[LostMember]] = {}
        self._losses: dict[str, Loss] = {}
        runtime.nodes.subscribe(self._on_node)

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
        self._runtime.cycle.before_next[self._tell_cycle] = None
        self._runtime.ledger.notify()

    def _tell_cycle(self) -> None:
        by_gang: dict[str, list[LostMember]] = {}
        for lost in self._on_nodes.values():
            for member in lost:
                if member.until > self._runtime.ledger.now:
                    by_gang.setdefault(member.gang, []).append(member)
        losses = {key: loss for key, lost in by_gang.items() if (loss := self._loss(key, lost))}
        for key in sorted({*self._losses, *losses}):
            self._runtime.cycle.replacements.expect(key, losses.get(key))
        self._losses = losses

    def _loss(self, key: str, lost: Sequence[LostMember]) -> Loss | None:
        leaving = tuple(filter(None, (self._as_waiting(member) for member in lost)))
        if not leaving:
            return None
        return Loss(max(member.size for member in lost), leaving, max(member.until for member in lost))

    def _as_waiting(self, lost: LostMember) -> Waiting | None:
        """If the pod went before this process saw it, another of its role stands for it."""
        earlier = self._losses.get(lost.gang)
        for member in earlier.leaving if earlier else ():
            if member.id == lost.uid:
                return member
        members = self._members.get(lost.gang, {})
        for pod in [members[lost.uid]] if lost.uid in members else members.values():
            if pod.spec.scheduler_name not in self._settings.scheduler_names:
                return None
            with contextlib.suppress(InputError):
                waiting = as_waiting(pod, self._settings)
                if waiting.role == lost.role:
                    waiting.id = lost.uid
                    return waiting
        return None
