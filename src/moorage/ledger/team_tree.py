"""The teams as a tree. It is built anew after any Team has changed.

A team's *line* is the team and then its ancestors, up to the top. A mistake in the tree never evicts anybody:
a team whose line cannot be told is *frozen*, and neither reclaims nor is reclaimed.
"""

from collections.abc import Collection, Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

from moorage.ledger.allowances import MICRO, NO_QUOTA, UNLIMITED, Allowance, GpuQuota

MOST_LEVELS = 8


class TreeReason(StrEnum):
    PARENT_MISSING = "ParentMissing"
    PARENT_CYCLE = "ParentCycle"
    TOO_DEEP = "TreeTooDeep"
    PARENT_UNUSABLE = "ParentUnusable"
    PARENT_HAS_NAMESPACES = "ParentHasNamespaces"


class TreeProblem(NamedTuple):
    reason: TreeReason
    message: str


class TeamTree:
    def __init__(self, allowances: Mapping[str, Allowance], with_namespaces: Collection[str]) -> None:
        self._allowances = allowances
        self.has_quotas = any(one.parent or one.quota is not None for one in allowances.values())
        """Whether any team has a quota or a parent. Until then the fleet goes by priority and weight."""
        self.problems: dict[str, TreeProblem] = {}
        self.children: dict[str, list[str]] = {}
        """Those at the top are the children of the empty name."""
        self._lines = {team: self._trace(team) for team in sorted(allowances)}
        for team, line in self._lines.items():
            self.children.setdefault(line[1] if len(line) > 1 else "", []).append(team)
        for team in self.children.keys() & with_namespaces:
            message = f"team {team} has both children and namespaces. Move the namespaces to a child."
            self.problems.setdefault(team, TreeProblem(TreeReason.PARENT_HAS_NAMESPACES, message))
        self._quotas: dict[str, GpuQuota] = {}
        self.overpromised: dict[str, str] = {}
        """The teams whose children are owed more than they are, each with the figures in words."""
        for team in sorted(self._lines, key=lambda team: -len(self._lines[team])):
            self._settle_quota(team)

    @property
    def teams(self) -> Collection[str]:
        """The Teams, by name."""
        return self._lines.keys()

    def line(self, team: str) -> tuple[str, ...]:
        return self._lines.get(team) or (team,)

    def subtree(self, team: str) -> Iterator[str]:
        """The team and all below it, each before its own children."""
        yield team
        for child in self.children.get(team, ()):
            yield from self.subtree(child)

    def quota(self, team: str) -> GpuQuota:
        """A parent with no quota of its own is owed what its children are."""
        return self._quotas.get(team, NO_QUOTA)

    def is_frozen(self, team: str) -> bool:
        return team in self.problems or bool(self._allowance(team).unreadable)

    def takes_part(self, team: str) -> bool:
        """Whether it has a quota, a parent or children. The others treat each other as if none had."""
        if team not in self._allowances:
            return False
        allowance = self._allowances[team]
        return bool(allowance.parent) or allowance.quota is not None or team in self.children

    def min_runtime_seconds(self, team: str) -> float:
        found = (self._allowance(one).min_runtime_seconds for one in self.line(team))
        return next((seconds for seconds in found if seconds is not None), 0.0)

    def preempts_within(self, team: str) -> bool:
        allowance = self._allowance(team)
        if allowance.preempts_within is None:
            return allowance.quota is not None
        return allowance.preempts_within

    def _allowance(self, team: str) -> Allowance:
        return self._allowances.get(team, UNLIMITED)

    def _trace(self, team: str) -> tuple[str, ...]:
        """A team whose line cannot be told stands alone, at the top."""
        line = [team]
        while parent := self._allowances[line[-1]].parent:
            if problem := self._problem_with(line, parent):
                self.problems[team] = problem
                return (team,)
            line.append(parent)
        return tuple(line)

    def _problem_with(self, line: list[str], parent: str) -> TreeProblem | None:
        if parent not in self._allowances:
            message = f"the parent of team {line[-1]} is {parent}, and there is no such Team"
            return TreeProblem(TreeReason.PARENT_MISSING, message)
        if parent in line:
            return TreeProblem(
                TreeReason.PARENT_CYCLE, f"its parents go round: {' > '.join([*line, parent])}"
            )
        if why := self._allowances[parent].unreadable:
            return TreeProblem(TreeReason.PARENT_UNUSABLE, f"team {parent}, which is above it: {why}")
        if len(line) == MOST_LEVELS:
            return TreeProblem(TreeReason.TOO_DEEP, f"a tree may have at most {MOST_LEVELS} levels")
        return None

    def _settle_quota(self, team: str) -> None:
        """Its children's are settled already."""
        own = self._allowances[team].quota
        below = [self._quotas[child] for child in self.children.get(team, ()) if child in self._quotas]
        if own is None:
            if below:
                self._quotas[team] = GpuQuota.sum(below)
            return
        self._quotas[team] = own
        if excess := overpromise(own, below):
            self.overpromised[team] = f"the quotas of the children of team {team} add up to {excess}"


def overpromise(available: GpuQuota, quotas: Collection[GpuQuota]) -> str:
    """The first figure in which `quotas` add up to more than is `available`, in words."""
    total = sum(quota.total for quota in quotas)
    if total > available.total:
        return f"{total / MICRO:g} GPUs, of {available.total / MICRO:g}"
    for words in sorted({words for quota in quotas for words, _ in quota.models}):
        named = sum(min(dict(quota.models).get(words, 0), quota.total) for quota in quotas)
        if named > available.most_of(words):
            return f"{named / MICRO:g} {words} GPUs, of {available.most_of(words) / MICRO:g}"
    return ""
