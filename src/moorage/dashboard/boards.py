"""The lists that the components fill, through `Component.dashboard_rows`."""

from collections import defaultdict

import msgspec

from moorage.dashboard.pages import LONGEST_TEXT, Page, ViewQuery, mentions, page, team_words
from moorage.dashboard.scope import Scope
from moorage.ledger.teams import Teams
from moorage.placement.model.pausable import Steps
from moorage.runtime.dashboard_rows import (
    DashboardRow,
    FaultRow,
    FunctionRow,
    PoolRow,
    RentalRow,
    RolloutRow,
    TimelineRow,
)
from moorage.runtime.runtime import Runtime

_BOARDS: dict[str, tuple[type[DashboardRow], int]] = {
    "timeline": (TimelineRow, 10),
    "pools": (PoolRow, 4),
    "rentals": (RentalRow, 4),
    "faults": (FaultRow, 5),
    "rollouts": (RolloutRow, 5),
    "functions": (FunctionRow, 5),
}
"""The kind of row in each list, and how many are on a page."""


def boards(runtime: Runtime, query: ViewQuery, scope: Scope) -> Steps[dict[str, Page[DashboardRow]]]:
    words = query.words
    found = defaultdict[type[DashboardRow], list[DashboardRow]](list)
    for component in runtime.components:
        for offered in component.dashboard_rows():
            row = _as_seen(offered, scope)
            if row and (not words or mentions(_text(row, runtime.ledger.teams, scope), words)):
                found[type(row)].append(row)
            yield

    pages = {}
    for name, (kind, size) in _BOARDS.items():
        ranked = sorted(found[kind], key=lambda row: (*row.rank, row.name))
        pages[name] = page(ranked, getattr(query, name), size, _as_sent)
        yield
    return pages


def _as_seen(row: DashboardRow, scope: Scope) -> DashboardRow | None:
    if scope.audience.is_everyone:
        return row
    if row.namespace:
        is_shown = scope.audience.sees(row.namespace)
    elif row.teams:
        is_shown = any(map(scope.audience.sees_team, row.teams))
    else:
        is_shown = row.detail_for_teams is not None
    if not is_shown:
        return None
    detail = row.detail if row.detail_for_teams is None else row.detail_for_teams
    own_teams = tuple(filter(scope.audience.sees_team, row.teams))
    return msgspec.structs.replace(row, detail=scope.audience.conceal(detail), teams=own_teams)


def _text(row: DashboardRow, teams: Teams, scope: Scope) -> str:
    owners = (teams.payer(row.namespace),) if row.namespace else row.teams
    owner_words = (team_words(teams, team, scope) for team in owners)
    return " ".join((row.name, row.state, row.detail, *owner_words)).casefold()


def _as_sent(row: DashboardRow) -> DashboardRow:
    """The fields that say who may read a row are left out."""
    detail = row.detail[:LONGEST_TEXT]
    return msgspec.structs.replace(row, detail=detail, namespace="", teams=(), detail_for_teams=None)
