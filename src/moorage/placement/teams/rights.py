"""Who may take room from whom. There are two rights, and work tries them in this order.

By *quota*: the work is inside its team's quota, and the other team borrows.
By *share*: the work is inside its team's share, and the other team is still above its own afterwards.

Two teams are compared on their lines up to, and without, the first team that is above both. So a department
settles its own affairs, and is judged as a whole against another.

Evictions come to an end because every one is judged after the move, with whole pods. Past use could keep the
shares moving for ever, so a right by share must hold both with it and without it.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence

from moorage.ledger.allowances import summed
from moorage.ledger.ledger import Ledger
from moorage.placement.teams.borrowers import GangMinimum, fill_quota
from moorage.placement.teams.fair_shares import FairShares
from moorage.placement.teams.holdings import Holdings

Gpus = Mapping[str, int]
"""Millionths of a GPU, by model."""


def lines_apart(ledger: Ledger, asker: str, other: str) -> tuple[list[str], list[str]]:
    """The lines of two teams, each without the teams that are in both."""
    tree = ledger.teams.tree
    own, its = tree.line(asker), tree.line(other)
    return [team for team in own if team not in its], [team for team in its if team not in own]


def is_inside_quota(ledger: Ledger, holdings: Holdings, team: str, charges: Gpus) -> bool:
    """Whether work with these `charges` would be, on some model, inside the quota of its own team."""
    quota = ledger.teams.tree.quota(team)
    return any(quota.has_room(holdings.of(team), {model: micro}) for model, micro in charges.items())


def most_to_reclaim(ledger: Ledger, shares: FairShares, team: str) -> int:
    """No larger work of the team has either right."""
    tree = ledger.teams.tree
    if tree.is_frozen(team):
        return 0
    holdings = Holdings(ledger)
    by_share = least_share(shares, team) - holdings.total(team)
    return max(by_share, *map(holdings.unused_quota, tree.line(team)))


class Right(ABC):
    """That of one piece of work, whose `charges` are what it would count as on each model."""

    def __init__(self, ledger: Ledger, holdings: Holdings, team: str, charges: Gpus) -> None:
        self.holdings = holdings
        self._ledger = ledger
        self._tree = ledger.teams.tree
        self._team = team
        self._charges = charges

    def could_hold(self) -> bool:
        """Whether it holds against some team or other, if that has borrowed enough."""
        line = self._tree.line(self._team)
        beginnings = [line[:length] for length in range(1, len(line) + 1)]
        return not self._tree.is_frozen(self._team) and any(
            self._entitles(own, {model: micro})
            for own in beginnings
            for model, micro in self._charges.items()
        )

    def debtors(self) -> set[str]:
        """Every team that it could hold against."""
        holders = map(self._ledger.teams.find, self._ledger.tally.held.by_holder)
        return {team for team in holders if team and not self._tree.is_frozen(team) and self._has_spare(team)}

    def holds_against(self, other: str, models: Iterable[str]) -> bool:
        """Whether the work may ask `other` for cards of one of the `models`."""
        own, its = lines_apart(self._ledger, self._team, other)
        if not (own and its) or self._tree.is_frozen(other) or not self._applies_to(other):
            return False
        return any(
            self._entitles(own, {model: self._charges[model]}) for model in models if model in self._charges
        )

    def team_that_cannot_spare(self, losses: Sequence[tuple[str, Gpus]]) -> str:
        """Each loss is a pod or a gang, with its team. Empty if all can be taken together."""
        by_team: dict[str, list[Gpus]] = {}
        for other, gpus in losses:
            for team in lines_apart(self._ledger, self._team, other)[1]:
                by_team.setdefault(team, []).append(gpus)
        return next((team for team, own in by_team.items() if not self._can_spare(team, own)), "")

    def _applies_to(self, other: str) -> bool:
        return True

    @abstractmethod
    def _entitles(self, own_line: Sequence[str], wanted: Gpus) -> bool: ...

    @abstractmethod
    def _has_spare(self, team: str) -> bool: ...

    @abstractmethod
    def _can_spare(self, team: str, losses: Sequence[Gpus]) -> bool: ...


class QuotaRight(Right):
    def __init__(
        self, ledger: Ledger, holdings: Holdings, team: str, charges: Gpus, minimum: GangMinimum
    ) -> None:
        super().__init__(ledger, holdings, team, charges)
        self._minimum = minimum
        self._going_anyway = set(holdings.going)
        self._inside: dict[str, int] = {}

    def _entitles(self, own_line: Sequence[str], wanted: Gpus) -> bool:
        """A parent that has promised its children too much bounds what they take from others."""
        for team in reversed(own_line):
            if self._tree.quota(team).has_room(self.holdings.of(team), wanted):
                return True
            if team in self._tree.overpromised:
                return False
        return False

    def _has_spare(self, team: str) -> bool:
        return self.holdings.borrowed(team) > 0

    def _can_spare(self, team: str, losses: Sequence[Gpus]) -> bool:
        """A pod or a gang that lies partly inside the quota can go, but not in place of one wholly inside.

        With a quota of 4 and pods of 3 and 2 cards, the pod of 2 can go, and the pod of 3 cannot.
        """
        quota = self._tree.quota(team)
        held = left = self.holdings.of(team)
        for loss in sorted(losses, key=lambda gpus: sum(gpus.values())):
            borrowed = quota.borrowed(left)
            left = summed([left], less=[loss])
            returns_nothing_borrowed = quota.borrowed(left) == borrowed
            if returns_nothing_borrowed:
                return False
        keeps_all_of_its_quota = quota.covered(left) == quota.covered(held)
        return keeps_all_of_its_quota or quota.covered(left) >= self._wholly_inside(team)

    def _wholly_inside(self, team: str) -> int:
        if team not in self._inside:
            self._inside[team] = fill_quota(self._ledger, team, self._minimum, self._going_anyway).inside
        return self._inside[team]


class ShareRight(Right):
    def __init__(
        self, ledger: Ledger, holdings: Holdings, team: str, charges: Gpus, shares: FairShares
    ) -> None:
        super().__init__(ledger, holdings, team, charges)
        self._shares = shares

    def _applies_to(self, other: str) -> bool:
        return self._tree.takes_part(self._team) or self._tree.takes_part(other)

    def _entitles(self, own_line: Sequence[str], wanted: Gpus) -> bool:
        more = sum(wanted.values())
        return all(self.holdings.total(team) + more <= least_share(self._shares, team) for team in own_line)

    def _has_spare(self, team: str) -> bool:
        return self.holdings.borrowed(team) > 0 and self.holdings.total(team) > self._most_share(team)

    def _can_spare(self, team: str, losses: Sequence[Gpus]) -> bool:
        quota = self._tree.quota(team)
        held = self.holdings.of(team)
        left = summed([held], less=losses)
        return quota.covered(left) == quota.covered(held) and sum(left.values()) >= self._most_share(team)

    def _most_share(self, team: str) -> int:
        return max(self._shares.share(team), self._shares.share(team, with_past_use=False))


def least_share(shares: FairShares, team: str) -> int:
    return min(shares.share(team), shares.share(team, with_past_use=False))
