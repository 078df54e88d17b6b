"""Keeps the queue in step with the gangs: one entry for a gang that is short, else one for each member."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping

from moorage.api.k8s.selectors import Selector
from moorage.containment import Listeners, Source, Subject, describe, report
from moorage.ledger.claims import Claim
from moorage.ledger.ledger import Change, Ledger
from moorage.placement.gangs.bounds import Anchors, to_join
from moorage.placement.gangs.gang import ENTRY, Gang, Needs, PodSet, minimum_of
from moorage.placement.gangs.groups import GangTerms, Position, size_of
from moorage.placement.model.reasons import Reason, Refusal, refusal
from moorage.placement.queue.outcomes import Refused
from moorage.placement.queue.queue import Queue
from moorage.placement.queue.waiting import POD_GROUP, Waiting


class GangTracker:
    def __init__(
        self, ledger: Ledger, queue: Queue, drop_plan: Callable[[str], None], forget: Callable[[str], None]
    ) -> None:
        """`drop_plan` stops the plan for an entry. `forget` also unqueues it, and frees what it holds."""
        self._ledger = ledger
        self._queue = queue
        self._drop_plan = drop_plan
        self._forget = forget
        self.listeners = Listeners[[]]()
        """Called when `requeue_changed` has something to do."""
        self.redefined = Listeners[[str]]()
        """Told the key of a gang whose terms have changed."""
        self._gangs: dict[str, Gang] = {}
        self._of_member: dict[str, Gang] = {}
        self._changed: dict[Gang, None] = {}
        ledger.listeners.append(self._note)

    def __iter__(self) -> Iterator[Gang]:
        return iter(self._gangs.values())

    def get(self, key: str) -> Gang | None:
        return self._gangs.get(key)

    def minimum(self, key: str) -> float:
        return minimum_of(self._gangs.get(key))

    def size(self, key: str) -> int:
        """The minimum that it asks for, or 0 if that is not known."""
        gang = self._gangs.get(key)
        return size_of(gang.terms.root) if gang and isinstance(gang.terms, GangTerms) else 0

    def full_size(self, key: str) -> int:
        """The same, or how many members run or have succeeded if that is more."""
        gang = self._gangs.get(key)
        return max(self.size(key), len(gang.running(self._ledger)) + len(gang.succeeded)) if gang else 0

    def spares(self, key: str, running: Iterable[str]) -> Mapping[str, list[str]] | None:
        gang = self._gangs.get(key)
        return gang.spares(running) if gang else None

    def within(self, key: str, member_id: str) -> Selector:
        """The nodes that a gang's required levels leave to one of its members."""
        gang = self._gangs.get(key)
        if gang is None or not isinstance(gang.terms, GangTerms):
            return ()
        anchors = Anchors(gang.terms, gang.running_members(self._ledger, gang.running(self._ledger)))
        return anchors.within(gang.positions.get(member_id, Position()).path)

    def member(self, member_id: str) -> Waiting | None:
        gang = self._of_member.get(member_id)
        return gang.waiting[member_id] if gang else None

    def entry_id(self, member_id: str) -> str:
        """The id under which a pod is in the queue, if it is."""
        gang = self._of_member.get(member_id)
        return gang.entry_id if gang and gang.pod_set and not self._queue.get(member_id) else member_id

    def pod_set(self, entry_id: str) -> PodSet | None:
        """None unless the id is that of a gang's entry."""
        gang = self._gangs.get(entry_id.removeprefix(ENTRY)) if entry_id.startswith(ENTRY) else None
        return gang.pod_set if gang else None

    def define(self, key: str, terms: GangTerms | Refusal | None) -> None:
        gang = self._open(key)
        if _gist(gang.terms) != _gist(terms):
            gang.define(terms)
            self.redefined.notify(key)
            self._touch(gang)
        self._close_if_unused(gang)

    def settle(self, key: str, member_id: str, position: Position | None, *, succeeded: bool = False) -> None:
        """Note a member in any state, or with no position one that is gone."""
        gang = self._open(key)
        before = gang.positions.get(member_id)
        had_succeeded = member_id in gang.succeeded
        if (before, had_succeeded) != (position, succeeded):
            # The ledger tells of members that start or end, but not of their places or their success.
            has_groups = isinstance(gang.terms, GangTerms) and bool(gang.terms.root.children)
            if succeeded or had_succeeded or has_groups:
                self._touch(gang)
            if has_groups and before and position:
                self.redefined.notify(key)
            if position is None:
                gang.positions.pop(member_id, None)
            else:
                gang.positions[member_id] = position
            if succeeded:
                gang.succeeded.add(member_id)
            else:
                gang.succeeded.discard(member_id)
        self._close_if_unused(gang)

    def join(self, member: Waiting) -> None:
        gang = self._open(member.gang)
        self._of_member[member.id] = gang
        gang.waiting[member.id] = member
        self._changed[gang] = None

    def leave(self, member_id: str) -> None:
        if gang := self._of_member.pop(member_id, None):
            del gang.waiting[member_id]
            gang.told.pop(member_id, None)
            if gang.pod_set or not gang.waiting:
                self._changed[gang] = None

    def tell(self, entry_id: str, why: Refusal) -> list[Waiting]:
        """The members to whom this is news."""
        gang = self._gangs[entry_id.removeprefix(ENTRY)]
        text = str(why)
        members = (member for member in gang.waiting.values() if not self._queue.get(member.id))
        news = [member for member in members if gang.told.get(member.id) != text]
        gang.told |= {member.id: text for member in news}
        return news

    def requeue_changed(self) -> Iterator[Refused]:
        """Bring the queue up to date with the gangs that have changed. Yields news for members that wait."""
        while self._changed:
            gang, _ = self._changed.popitem()
            needs = self._find_needs(gang)
            if isinstance(needs, Refusal):
                self._unqueue(gang.waiting)
                why = needs
            else:
                self._queue_each(gang, needs)
                why = refusal(
                    Reason.GANG_INCOMPLETE,
                    f"its group in gang {gang.key} starts whole, and lacks members so far",
                )
            if isinstance(needs, Needs) and needs.pod_set.choices:
                self._queue_as_one(gang, needs)
                continue
            self._forget(gang.entry_id)
            gang.pod_set = None
            if news := self.tell(gang.entry_id, why):
                yield Refused(news, why)
            self._close_if_unused(gang)

    def _find_needs(self, gang: Gang) -> Needs | Refusal:
        if not gang.waiting:
            return Needs(PodSet(()))
        try:
            return gang.find_needs(self._ledger)
        except Exception as error:
            report(Source.DECISION, Subject(POD_GROUP, gang.key), error)
            return refusal(Reason.INTERNAL_ERROR, f"gang {gang.key}: {describe(error)}")

    def _queue_as_one(self, gang: Gang, needs: Needs) -> None:
        pod_set = needs.pod_set
        if gang.pod_set != pod_set or not self._queue.get(gang.entry_id):
            self._drop_plan(gang.entry_id)
            gang.pod_set = pod_set
            self._queue.add(
                gang.entry(pod_set, half_bound=needs.is_short and bool(pod_set.running)), alone=True
            )

    def _queue_each(self, gang: Gang, needs: Needs) -> None:
        """Queue those that can join alone, and no others."""
        pod_set = needs.pod_set
        self._unqueue(sorted(gang.waiting.keys() - {member.id for member in needs.alone}))
        anchors = Anchors(pod_set.terms, pod_set.running)
        for member in needs.alone:
            gang.told.pop(member.id, None)
            request = to_join(
                member.request, pod_set.position(member).path, pod_set.terms, anchors, pod_set.running
            )
            if (queued := self._queue.get(member.id)) is None or queued.request != request:
                self._forget(member.id)
                equivalence_class = self._queue.add(
                    dataclasses.replace(member, request=request), alone=bool(member.nominated)
                )
                self._queue.wake([equivalence_class])

    def _unqueue(self, member_ids: Iterable[str]) -> None:
        for member_id in member_ids:
            if self._queue.get(member_id):
                self._forget(member_id)

    def _note(self, change: Change) -> None:
        if not self._of_member:
            return
        before = _counts_towards(change.old)
        after = _counts_towards(change.new)
        if before != after:
            for key in (before, after):
                if gang := self._gangs.get(key):
                    self._touch(gang)

    def _touch(self, gang: Gang) -> None:
        if gang.waiting and gang not in self._changed:
            self._changed[gang] = None
            self.listeners.notify()

    def _open(self, key: str) -> Gang:
        if key not in self._gangs:
            self._gangs[key] = Gang(key)
        return self._gangs[key]

    def _close_if_unused(self, gang: Gang) -> None:
        if gang.terms is None and not (
            gang.waiting or gang.positions or gang.pod_set or gang in self._changed
        ):
            del self._gangs[gang.key]


def _counts_towards(claim: Claim | None) -> str:
    """The gang whose minimum a claim helps to reach, if any."""
    if claim is None or not claim.running or claim.pod_info is None or claim.pod_info.terminating:
        return ""
    return claim.pod_info.gang


def _gist(terms: GangTerms | Refusal | None) -> object:
    return (terms.reason, terms.note) if isinstance(terms, Refusal) else terms
