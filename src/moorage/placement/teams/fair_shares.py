"""Each team's share of the fleet, from what all hold and wait for. Amounts are in millionths of a GPU.

Nothing is worked out until it is asked for, and then only for the team's own line. All that goes in is stored
in the cluster, so a new leader comes to the same shares.
"""

import math
from collections import Counter
from collections.abc import Iterable

from moorage.ledger.allowances import MICRO
from moorage.ledger.ledger import Change, Ledger
from moorage.placement.model.requests import Request
from moorage.placement.teams.charges import CardNeed, least_charge, need_of
from moorage.placement.teams.division import Claimant, divide


class FairShares:
    def __init__(self, ledger: Ledger) -> None:
        self.changes = 0
        """Counts whatever may have changed a share."""
        self._ledger = ledger
        self._waiting: dict[str, Counter[CardNeed]] = {}
        """By namespace."""
        self._demands: dict[str, int] = {}
        self._divisions: dict[tuple[str, bool], dict[str, int]] = {}
        ledger.listeners.append(self._on_change)
        ledger.teams.listeners.append(self._forget_all)
        ledger.teams.past_use_listeners.append(self._forget_team)

    def count_waiting(self, namespace: str, requests: Iterable[Request], sign: int) -> None:
        needs = self._waiting.setdefault(namespace, Counter())
        for request in requests:
            if request.card_requests:
                need = need_of(request)
                needs[need] += sign
                if not needs[need]:
                    del needs[need]
        if not needs:
            del self._waiting[namespace]
        self._forget_team(self._ledger.teams.payer(namespace))

    def waiting(self, team: str) -> int:
        """What its queued work asks for, with that of the teams below it."""
        return sum(map(self._waiting_in, self._ledger.teams.namespaces_under(team)))

    def share(self, team: str, *, with_past_use: bool = True) -> int:
        """With its quota, as far as it wants that."""
        line = self._ledger.teams.tree.line(team)
        parent = line[1] if len(line) > 1 else ""
        if (parent, with_past_use) not in self._divisions:
            self._divisions[parent, with_past_use] = self._divide(parent, with_past_use=with_past_use)
        return self._divisions[parent, with_past_use].get(team, 0)

    def demand(self, team: str) -> int:
        """What it holds and waits for, up to its limit."""
        if team not in self._demands:
            allowance = self._ledger.teams.allowance(team)
            children = self._ledger.teams.tree.children.get(team, ())
            wanted = self._own_demand(team) + sum(map(self.demand, children))
            if self._ledger.now < allowance.spent_until:
                wanted = min(wanted, sum(self._ledger.held_by(team).values()))
            if allowance.gpus < math.inf:
                wanted = min(wanted, round(allowance.gpus * MICRO))
            self._demands[team] = wanted
        return self._demands[team]

    def active_teams(self) -> set[str]:
        """Those that hold a card or wait for one themselves, be they Teams or bare namespaces."""
        ledger = self._ledger
        namespaces = (*ledger.tally.held.by_holder, *self._waiting)
        return {*filter(None, map(ledger.teams.find, namespaces)), *ledger.bookings.idle_by_team()}

    def _divide(self, parent: str, *, with_past_use: bool) -> dict[str, int]:
        teams = self._ledger.teams
        children = teams.tree.children.get(parent, [])
        if parent:
            total = self.share(parent, with_past_use=with_past_use) - self._own_demand(parent)
        else:
            total = self._ledger.cards.micro
            children = children + sorted(team for team in self.active_teams() if team not in teams)
        claimants = [
            Claimant(
                self.demand(team),
                teams.tree.quota(team).total,
                teams.allowance(team).weight,
                teams.past_use(team) if with_past_use else 0,
            )
            for team in children
        ]
        return dict(zip(children, divide(total, claimants), strict=True))

    def _own_demand(self, team: str) -> int:
        """Without its children's. Work that preempts counts as waiting, and not by its nomination."""
        ledger = self._ledger
        total = ledger.bookings.own_idle(team)
        for namespace in ledger.teams.namespaces(team):
            ending = ledger.tally.terminating.by_holder.get(namespace, {})
            total += ledger.tally.running.get(namespace, 0) - sum(ending.values())
            total += self._waiting_in(namespace)
        return total

    def _waiting_in(self, namespace: str) -> int:
        cards = self._ledger.cards.by_type
        needs = self._waiting.get(namespace, Counter())
        return sum(count * least_charge(need, cards) for need, count in needs.items())

    def _on_change(self, change: Change) -> None:
        claim = change.new or change.old
        if claim is None:
            self._forget_all()
        elif claim.pod_info or claim.slot_group or claim.devices:
            self._forget_team(claim.team or self._ledger.teams.payer(claim.owner.namespace))

    def _forget_team(self, team: str) -> None:
        self.changes += 1
        if self._demands:
            for above in self._ledger.teams.tree.line(team):
                self._demands.pop(above, None)
        self._divisions.clear()

    def _forget_all(self) -> None:
        self.changes += 1
        self._demands.clear()
        self._divisions.clear()
