"""Places all of a lineup in one transaction, or none of it."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import msgspec
import numpy as np

from moorage.api import hami
from moorage.ledger.book import Ledger, StalePlanError, Transaction
from moorage.placement.berths import berth_for
from moorage.placement.clearing import Clearer
from moorage.placement.columns import Counts
from moorage.placement.engine import Engine, Placement, Refusal, existing, refusal
from moorage.placement.gangs import Lineup, in_domain
from moorage.placement.kept import Kept
from moorage.placement.make_room import Room, only
from moorage.placement.neighbours import concerns
from moorage.placement.node_rules import selected, tolerated
from moorage.placement.nominations import Nomination, Seat
from moorage.placement.owners import draw
from moorage.placement.queue import Waiting
from moorage.placement.reasons import ABOUT_THE_TEAM, Reason
from moorage.placement.requests import Request
from moorage.placement.room import not_kept
from moorage.placement.shapes import shape_of
from moorage.placement.steps import Steps
from moorage.placement.table import Above, Lens
from moorage.placement.victims import Rule

Domain = tuple[str, str] | None
"""A node label and its value."""


class Seating(NamedTuple):
    trial: Transaction
    """Has the members put, and their victims released."""
    seats: list[Seat]


class Seater:
    """Serves one plan."""

    def __init__(
        self, ledger: Ledger, engine: Engine, clearer: Clearer, kept: Kept, before: Nomination | None
    ) -> None:
        self._ledger, self._engine, self._clearer, self.kept = ledger, engine, clearer, kept
        self._before = before
        self.favourites: Mapping[str, str] = before.hosts if before else {}
        self.trial: Transaction | None = None
        """The one being filled now."""
        self.scarce = False
        """Whether pods behind it in the queue could take so many cards that it would not fit."""

    def domains(self, lineup: Lineup, members: Sequence[Waiting], lens: Lens | Above | None) -> list[Domain]:
        """Where the members might all fit, judged by arrays alone, in the order to try.

        With no lens the fleet is taken as it is, and the tightest domain comes first. With one, room has to
        be made, and the domain that has the most already does.
        """
        ledger, terms = self._ledger, lineup.terms
        label = terms.required_topology or terms.preferred_topology
        # Room that is held for this very work looks taken.
        own = self._before or any(berth_for(ledger, m.request) in ledger.berths for m in members)
        sizes = [(copies, len(alike)) for copies, alike in self._copies(members, Lens.EMPTY if own else lens)]
        anywhere: list[Domain] = [None] if all(copies.sum() >= count for copies, count in sizes) else []
        if lens is None:
            tight = bool(terms.required_topology) or any(copies.sum() < 2 * count for copies, count in sizes)
            self.scarce = tight and not own
        if not label or not anywhere:
            return anywhere
        domains = self._engine.around.columns.domains(ledger, label)
        totals = [np.bincount(domains.codes, copies, len(domains.numbers)) / count for copies, count in sizes]
        room = order = np.min(totals, axis=0)
        if lens or own:
            free = next(self._copies(members, None))[0]
            order = -np.bincount(domains.codes, free, len(domains.numbers))
        values = [value for value, code in domains.numbers.items() if value is not None and room[code] >= 1]
        hosts = filter(None, map(ledger.account, (self.favourites.get(m.id, m.nominated) for m in members)))
        first = lineup.domain or next((account.host.labels.get(label) for account in hosts), None)
        if terms.required_topology and lineup.domain is not None:
            values = [value for value in values if value == lineup.domain]
        values.sort(key=lambda value: (value != first, order[domains.numbers[value]], value))
        found: list[Domain] = [(label, value) for value in values]
        # A preference is not worth more victims, or a longer wait.
        return found if terms.required_topology else anywhere if lens else found + anywhere

    def seat(
        self, members: Sequence[Waiting], domain: Domain, rule: Rule | None = None, start: float = -math.inf
    ) -> Steps[Seating | Refusal]:
        trial = self.trial = self._ledger.transaction()
        for hold in self._before.holds if self._before else ():
            trial.release(hold.id)
        seats, storage = [], self._engine.around.storage
        # Two members must not count on one volume. The scheduler assumes them for good once they are placed.
        assumed = []
        try:
            for member in members:
                request = in_domain(member.request, *domain) if domain else member.request
                request = msgspec.structs.replace(request, start=start) if start > -math.inf else request
                room = yield from self._room(trial, member, request, rule)
                if isinstance(room, Refusal):
                    return room
                if rule:
                    rule.count(room.victims)
                for victim in room.victims:
                    trial.release(victim.id)
                trial.put(room.placement.claim(member.id, member.owner, member.priority))
                if request.tenant and request.tenant.volume_claims:
                    choices = storage.choose(storage.needs(request), room.placement.host)
                    storage.assumed[member.id] = (
                        room.placement.host.name,
                        [] if isinstance(choices, str) else choices,
                    )
                    assumed.append(member.id)
                seats.append(Seat(member, room))
                yield
        finally:
            self.trial = None
            for member_id in assumed:
                storage.assumed.pop(member_id, None)
        return Seating(trial, seats)

    def misfit(self, members: Sequence[Waiting]) -> Waiting | None:
        """A member that no host could take."""
        sizes = self._copies(members, Lens.EMPTY)
        return next((alike[0] for copies, alike in sizes if not copies.any()), None)

    def beyond_the_fleet(self, lineup: Lineup) -> str:
        """What the group wants more of than the fleet has, if anything."""
        for name, wanted in lineup.terms.resources:
            hosts = (account.host for account in self._ledger.accounts())
            if wanted > sum(len(h.cards) if name == hami.GPU else h.resources.get(name, 0) for h in hosts):
                return f"spec.minResources asks for more {name} than the fleet has"
        return ""

    def short_of(self, lineup: Lineup, seating: Seating) -> Refusal | None:
        """Whether the fleet lacks what the group wants free beyond its members' own requests."""
        ledger, wanted = self._ledger, Counter(dict(lineup.terms.resources))
        if not wanted:
            return None
        gang = next(m.request.tenant.gang for m in lineup.choices[0] if m.request.tenant)
        members = [ledger.claims[member].amounts for member in ledger.tally.gangs.get(gang, ())]
        for amounts in (*members, *(seat.room.placement.amounts for seat in seating.seats)):
            wanted -= Counter(amounts.resources | {hami.GPU: amounts.card_count})
        for account in (seating.trial.at(base.row) for base in ledger.accounts() if wanted):
            used, host = account.occupied(ledger.now), account.host
            idle = {hami.GPU: len(host.cards) - used.card_count}
            wanted -= +Counter(idle) + (Counter(host.resources) - Counter(used.resources))
        if not wanted:
            return None
        return refusal(
            Reason.INSUFFICIENT_RESOURCE, f"too little {min(wanted)} is free for spec.minResources"
        )

    def _room(
        self, trial: Transaction, member: Waiting, request: Request, rule: Rule | None
    ) -> Steps[Room | Refusal]:
        engine, favourite = self._engine, self.favourites.get(member.id, member.nominated)
        if self._ledger.berths and (room := draw(engine, trial, request, favourite)):
            return room
        outcome = place(engine, trial, request, self.kept, favourite)
        if isinstance(outcome, Placement):
            return Room(outcome)
        if rule is None or outcome.reason in ABOUT_THE_TEAM or Reason.QUOTA in outcome.reasons:
            return outcome
        return (yield from self._clearer.find(trial, request, outcome, rule, self.kept, favourite)) or outcome

    def _copies(
        self, members: Sequence[Waiting], lens: Lens | Above | None
    ) -> Iterator[tuple[Counts, list[Waiting]]]:
        """For each sort of member: how many fit each host at most, and the members of that sort."""
        ledger, sorts = self._ledger, dict[object, list[Waiting]]()
        for member in members:
            request = member.request
            rules = (request.tolerations, request.node_selector, request.node_affinity)
            sorts.setdefault((shape_of(request), Lens.of(request, ledger.now), rules), []).append(member)
        for alike in sorts.values():
            scene = self._engine.scene(ledger, request := alike[0].request, kept=self.kept)
            allowed = existing(scene) & tolerated(scene) & selected(scene)
            copies = self._engine.around.packer.copies(ledger, request, lens or Lens.of(request, ledger.now))
            yield copies * (allowed if lens else allowed & not_kept(scene)), alike


def place(
    engine: Engine, book: Ledger | Transaction, request: Request, kept: Kept, favourite: str = ""
) -> Placement | Refusal:
    """On `favourite` if it fits there: that host has been cleared for it."""
    if favourite and isinstance(
        there := engine.place(book, request, only(engine, favourite), kept), Placement
    ):
        return there
    return engine.place(book, request, kept=kept)


def check_undisturbed(engine: Engine, ledger: Ledger, seating: Seating, others: Sequence[Waiting]) -> None:
    """Raise StalePlanError unless the seating holds now. `others` were placed while it was being made.

    The transaction checks the hosts that it touched. Limits, quotas and affinity reach further.
    """
    seating.trial.check()
    requests = {seat.member.request for seat in seating.seats}
    namespace, teams, around = seating.seats[0].member.owner.namespace, ledger.teams, engine.around
    team = teams.find(namespace) or ""
    capped = teams.allowance(team).restricts(ledger.now) or namespace in around.quotas.by_namespace
    social = [
        r
        for r in requests
        if r.needs or r.spreads or (r.tenant and (r.tenant.repels or r.tenant.volume_claims))
    ]
    for tenant in {other.request.tenant for other in others if other.request.tenant}:
        crowding = any(
            concerns(tenant, r, around.namespace_labels) for r in (requests if tenant.repels else social)
        )
        if crowding or (capped and teams.find(tenant.namespace) == team):
            raise StalePlanError("a pod that matters to the plan was placed meanwhile")
