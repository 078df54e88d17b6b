"""Keeps the queue in step with the gangs: one entry for a gang that is short, else one for each member."""

import dataclasses
from collections.abc import Callable, Iterator

from moorage.ledger.book import Change, Ledger
from moorage.placement.engine import Refusal
from moorage.placement.gangs import ENTRY, Gang, Lineup, Terms, in_domain
from moorage.placement.outcomes import Refused
from moorage.placement.queue import Queue, Waiting


class Muster:
    def __init__(
        self, ledger: Ledger, queue: Queue, drop_plan: Callable[[str], None], forget: Callable[[str], None]
    ) -> None:
        """`drop_plan` stops the plan for an entry. `forget` also unqueues it, and frees what it holds."""
        self._ledger, self._queue, self._drop_plan, self._forget = ledger, queue, drop_plan, forget
        self.listeners: list[Callable[[], None]] = []
        """Called when `call` has something to do."""
        self._gangs: dict[str, Gang] = {}
        self._of_member: dict[str, Gang] = {}
        self._changed: dict[Gang, None] = {}
        ledger.listeners.append(self._note)

    def __iter__(self) -> Iterator[Gang]:
        return iter(self._gangs.values())

    def get(self, key: str) -> Gang | None:
        return self._gangs.get(key)

    def member(self, member_id: str) -> Waiting | None:
        gang = self._of_member.get(member_id)
        return gang.waiting[member_id] if gang else None

    def entry_id(self, member_id: str) -> str:
        """The id under which a pod is in the queue, if it is."""
        gang = self._of_member.get(member_id)
        return gang.entry_id if gang and gang.lineup else member_id

    def lineup(self, entry_id: str) -> Lineup | None:
        """None unless the id is that of a gang's entry."""
        gang = self._gangs.get(entry_id.removeprefix(ENTRY)) if entry_id.startswith(ENTRY) else None
        return gang.lineup if gang else None

    def define(self, key: str, terms: Terms | Refusal | None) -> None:
        gang = self._open(key)
        if str(gang.terms) != str(terms):
            gang.terms = terms
            self._touch(gang)
        self._close_if_unused(gang)

    def settle(self, key: str, member_id: str, role: str | None, *, succeeded: bool = False) -> None:
        """Note a member that is bound, or with no role one that no longer counts."""
        gang = self._open(key)
        if (gang.settled.get(member_id), member_id in gang.succeeded) != (role, succeeded):
            if (
                succeeded
                or member_id in gang.succeeded
                or (isinstance(gang.terms, Terms) and gang.terms.roles)
            ):
                self._touch(gang)
            gang.settled.pop(member_id, None)
            gang.settled |= {} if role is None else {member_id: role}
            (gang.succeeded.add if succeeded else gang.succeeded.discard)(member_id)
        self._close_if_unused(gang)

    def join(self, member: Waiting) -> None:
        assert member.request.tenant is not None
        gang = self._of_member[member.id] = self._open(member.request.tenant.gang)
        gang.waiting[member.id] = member
        # Its role must be known from when it is placed, which is before it is seen bound.
        gang.settled[member.id] = member.role
        self._changed[gang] = None

    def leave(self, member_id: str) -> None:
        if gang := self._of_member.pop(member_id, None):
            del gang.waiting[member_id]
            gang.told.pop(member_id, None)
            if gang.lineup or not gang.waiting:
                self._changed[gang] = None

    def tell(self, entry_id: str, refusal: Refusal) -> list[Waiting]:
        """The members to whom this is news."""
        gang, text = self._gangs[entry_id.removeprefix(ENTRY)], str(refusal)
        news = [member for member in gang.waiting.values() if gang.told.get(member.id) != text]
        gang.told |= {member.id: text for member in news}
        return news

    def call(self) -> Iterator[Refused]:
        """Bring the queue up to date with the gangs that have changed."""
        while self._changed:
            gang, _ = self._changed.popitem()
            found = gang.line_up(self._ledger) if gang.waiting else Lineup(())
            if isinstance(found, Lineup) and found.choices:
                self._queue_as_one(gang, found)
                continue
            self._forget(gang.entry_id)
            gang.lineup = None
            if isinstance(found, Lineup):
                self._queue_each(gang, found)
            else:
                self._unqueue_members(gang)
                if news := self.tell(gang.entry_id, found):
                    yield Refused(news, found)
            self._close_if_unused(gang)

    def _queue_as_one(self, gang: Gang, lineup: Lineup) -> None:
        self._unqueue_members(gang)
        if gang.lineup != lineup or not self._queue.get(gang.entry_id):
            self._drop_plan(gang.entry_id)
            gang.lineup = lineup
            self._queue.add(gang.entry(lineup, half_bound=bool(gang.running(self._ledger))), alone=True)

    def _queue_each(self, gang: Gang, lineup: Lineup) -> None:
        gang.told.clear()
        label = lineup.terms.required_topology
        for member in gang.waiting.values():
            request = in_domain(member.request, label, lineup.domain) if label else member.request
            if (queued := self._queue.get(member.id)) is None or queued.request != request:
                self._forget(member.id)
                cohort = self._queue.add(dataclasses.replace(member, request=request))
                self._queue.wake([cohort])

    def _unqueue_members(self, gang: Gang) -> None:
        for member_id in gang.waiting if gang.lineup is None else ():
            if self._queue.get(member_id):
                self._forget(member_id)

    def _note(self, change: Change) -> None:
        _, old, new = change
        before, after = (
            (c.tenant if c and c.running else None for c in (old, new)) if self._of_member else (None, None)
        )
        if (before and (before.gang, before.terminating)) != (after and (after.gang, after.terminating)):
            for tenant in filter(None, (before, after)):
                if gang := self._gangs.get(tenant.gang):
                    self._touch(gang)

    def _touch(self, gang: Gang) -> None:
        if gang.waiting and gang not in self._changed:
            self._changed[gang] = None
            for listener in self.listeners:
                listener()

    def _open(self, key: str) -> Gang:
        return self._gangs.get(key) or self._gangs.setdefault(key, Gang(key))

    def _close_if_unused(self, gang: Gang) -> None:
        if gang.terms is None and not (gang.waiting or gang.settled or gang.lineup or gang in self._changed):
            del self._gangs[gang.key]
