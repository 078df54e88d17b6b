"""Pods whose room is chosen, and that wait for its victims to end.

A nomination is a hold, so nobody else takes the room, and it names its victims for whoever evicts. It is
never bound as it stands: after any change on its host the pod is decided afresh.
"""

import msgspec
import numpy as np

from moorage.ledger.book import Change, Ledger
from moorage.ledger.claims import ALWAYS, Owner, Tenure, Window
from moorage.placement.engine import Refusal
from moorage.placement.make_room import Room
from moorage.placement.pods import slot_name
from moorage.placement.queue import Queue, Waiting
from moorage.placement.reasons import Reason

NOMINATION = "Nomination"
_MOST_NAMED = 3


def nomination_id(waiting_id: str) -> str:
    return f"nomination/{waiting_id}"


class Nominations:
    def __init__(self, ledger: Ledger, queue: Queue) -> None:
        self._ledger, self._queue = ledger, queue
        self._hosts: dict[str, str] = {}
        """Where each pod's hold is. The hold stays while its pod is back in the queue."""
        self._waiting: dict[str, dict[str, Waiting]] = {}
        self._changed: set[str] = set()
        ledger.listeners.append(self._note)

    @property
    def any(self) -> bool:
        return bool(self._hosts)

    @property
    def pending(self) -> bool:
        return bool(self._changed)

    def holds(self, waiting_id: str) -> bool:
        return waiting_id in self._hosts

    def add(self, waiting: Waiting, room: Room) -> Refusal:
        placement, host = room.placement, room.placement.host.name
        parent = self._ledger.claim(placement.parent or "")
        owner = Owner(NOMINATION, waiting.owner.namespace, waiting.owner.name)
        hold = msgspec.structs.replace(
            placement.claim(nomination_id(waiting.id), owner, waiting.priority),
            running=False,
            tenure=Tenure.FIXED,
            window=Window(end=parent.window.end) if parent else ALWAYS,
            displaces=tuple(victim.id for victim in room.victims),
        )
        self._ledger.put(hold)
        self._hosts[waiting.id] = host
        self._waiting.setdefault(host, {})[waiting.id] = waiting
        names = sorted(str(victim.owner) for victim in room.victims)
        listed = ", ".join(names[:_MOST_NAMED]) + (" and others" if len(names) > _MOST_NAMED else "")
        where = f"slot {slot_name(parent.id)} on {host}" if parent else host
        return Refusal({Reason.RECLAIMING: 1}, np.zeros(0, np.bool_), f"{where} is being cleared of {listed}")

    def forget_waiting(self, waiting_id: str) -> None:
        """The pod is going back to the queue."""
        host = self._hosts.get(waiting_id, "")
        if self._waiting.get(host, {}).pop(waiting_id, None) and not self._waiting[host]:
            del self._waiting[host]

    def take(self, waiting_id: str) -> str:
        """Release a pod's hold so that it can be decided afresh. Returns its host, or "" if it has none."""
        if waiting_id not in self._hosts:
            return ""
        self.forget_waiting(waiting_id)
        self._ledger.release(nomination_id(waiting_id))
        return self._hosts.pop(waiting_id)

    def cancel(self, waiting_id: str) -> None:
        """Release a pod's hold for good. Others on its host may now need fewer victims."""
        if (host := self.take(waiting_id)) in self._waiting:
            self._changed.add(host)

    def requeue(self) -> None:
        for host in self._changed:
            for waiting in self._waiting.pop(host, {}).values():
                self._queue.wake([self._queue.add(waiting)])
        self._changed.clear()

    def _note(self, change: Change) -> None:
        if change.host in self._waiting:
            claim = change.new or change.old
            # If nominations woke each other, two on one host would never rest.
            if not (claim and claim.owner.kind == NOMINATION):
                self._changed.add(change.host)
