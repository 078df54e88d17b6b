"""The quota tree. Only the teams on the page asked for have their figures worked out."""

import math

import msgspec

from moorage.dashboard.pages import LONGEST_TEXT, Page, ViewQuery, mentions, natural_order, page, team_words
from moorage.dashboard.samples import hundredths
from moorage.dashboard.scope import Scope
from moorage.dashboard.waiting_index import WaitingIndex
from moorage.ledger.allowances import MICRO
from moorage.placement.model.pausable import Steps
from moorage.placement.teams.holdings import Holdings
from moorage.runtime.runtime import Runtime

_PAGE = 8


class TeamRow(msgspec.Struct, rename="camel"):
    """In hundredths of a card. The figures of a parent take in the teams below it."""

    name: str
    level: int
    """0 at the top of the view's tree."""
    namespaces: list[str]
    held: int
    """By its pods that are not being deleted, and by its idle booked cards."""
    borrowed: int
    quota: int
    models: list[tuple[str, int]]
    """The parts of the quota that name a model."""
    share: int | None
    """None on a fleet with no quotas."""
    limit: int | None
    waiting_pods: int
    problem: str


class TeamsView(msgspec.Struct):
    page: Page[TeamRow]
    own: TeamRow | None
    """In a team's view, whatever the search."""


def teams_view(runtime: Runtime, waiting: WaitingIndex, query: ViewQuery, scope: Scope) -> Steps[TeamsView]:
    teams = runtime.ledger.teams
    words = query.words
    found = []
    for team in _in_order(runtime, waiting, scope):
        if not words or mentions(_text(runtime, team, scope), words):
            found.append(team)
        yield

    top_level = len(teams.tree.line(scope.team)) if scope.team else 1

    def row(team: str) -> TeamRow:
        return _row(runtime, waiting, team, scope, len(teams.tree.line(team)) - top_level)

    return TeamsView(page(found, query.teams, _PAGE, row), row(scope.team) if scope.team else None)


def _in_order(runtime: Runtime, waiting: WaitingIndex, scope: Scope) -> list[str]:
    """Each before its children. A namespace that is in no Team is listed while it holds or waits."""
    ledger = runtime.ledger
    tree = ledger.teams.tree
    if scope.team:
        return list(filter(scope.audience.sees_team, tree.subtree(scope.team)))
    active = set(map(ledger.teams.payer, (*ledger.tally.held.by_holder, *waiting.namespaces)))
    active.update(ledger.bookings.idle_by_team())
    without_team = (name for name in active if name not in ledger.teams)
    tops = [*tree.children.get("", ()), *sorted(without_team, key=natural_order)]
    return [team for top in tops for team in tree.subtree(top)]


def _text(runtime: Runtime, team: str, scope: Scope) -> str:
    teams = runtime.ledger.teams
    return " ".join((team_words(teams, team, scope), *teams.namespaces(team))).casefold()


def _row(runtime: Runtime, waiting: WaitingIndex, team: str, scope: Scope, level: int) -> TeamRow:
    teams = runtime.ledger.teams
    holdings = Holdings(runtime.ledger)
    quota = teams.tree.quota(team)
    limit = teams.allowance(team).gpus
    has_quotas = teams.tree.has_quotas
    return TeamRow(
        name=team,
        level=level,
        namespaces=sorted(teams.namespaces(team)),
        held=hundredths(holdings.total(team)),
        borrowed=hundredths(holdings.borrowed(team)) if has_quotas else 0,
        quota=hundredths(quota.total),
        models=[(words, hundredths(micro)) for words, micro in sorted(quota.models)],
        share=hundredths(runtime.cycle.queue.fair_shares.share(team)) if has_quotas else None,
        limit=hundredths(limit * MICRO) if limit < math.inf else None,
        waiting_pods=waiting.count(teams.namespaces_under(team)),
        problem=_problem(runtime, team, scope)[:LONGEST_TEXT],
    )


def _problem(runtime: Runtime, team: str, scope: Scope) -> str:
    teams = runtime.ledger.teams
    allowance = teams.allowance(team)
    in_tree = teams.tree.problems.get(team)
    mistake = (
        allowance.unreadable or (in_tree.message if in_tree else "") or teams.tree.overpromised.get(team)
    )
    if mistake:
        # The message may name any team in the tree.
        return mistake if scope.audience.is_everyone else "its Team has a mistake: ask an administrator"
    return "its budget of GPU-hours is spent" if runtime.ledger.now < allowance.spent_until else ""
