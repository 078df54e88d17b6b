"""What `moorage team list` shows."""

from collections import Counter
from collections.abc import Iterator

import msgspec

from moorage.api.v1alpha1.teams import TEAMS, BudgetUse, TeamBudget, TeamLimit, TeamQuota, TeamSpec
from moorage.ledger.allowances import MICRO
from moorage.placement.cycle.team_figures import figures
from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime
from moorage.teams.decisions.status import quota_backing, readiness


class QuotaOverview(msgspec.Struct, rename="camel"):
    """In GPUs."""

    quota: str
    """A parent with none of its own is owed what its children are."""
    share: float
    held: float
    borrowed: float
    waiting: float
    past_use: float


class Overview(msgspec.Struct, rename="camel"):
    """The figures of a parent take in the teams below it."""

    name: str
    namespaces: tuple[str, ...]
    weight: float
    gpus: float
    gpus_by_model: dict[str, float]
    waiting_pods: int
    limit: TeamLimit | None
    budget: TeamBudget | None
    budget_use: BudgetUse | None
    problem: str
    parent: str
    level: int
    """0 at the top of the tree."""
    quota: TeamQuota | None
    standing: QuotaOverview | None
    """None on a fleet with no quotas."""


def overviews(runtime: Runtime) -> list[Overview]:
    """Every Team, and every namespace in none that holds a card, each before its children.

    The shares are right only if the pods that wait are in the runtime's queue.
    """
    waiting = Counter(pod.metadata.namespace for pod in runtime.unbound.values())
    return [_overview(runtime, name, waiting) for name in _in_order(runtime)]


def own_overview(runtime: Runtime, audience: Audience) -> Overview:
    """For a member of the team. Its parent, and what is wrong with it, would name other teams."""
    waiting = Counter(pod.metadata.namespace for pod in runtime.unbound.values())
    overview = _overview(runtime, audience.team, waiting)
    problem = "an administrator should look at it, with: moorage team get" if overview.problem else ""
    return msgspec.structs.replace(overview, level=0, parent="", problem=problem)


def _in_order(runtime: Runtime) -> Iterator[str]:
    teams = runtime.ledger.teams
    if teams.tree.has_quotas:
        active = runtime.cycle.queue.fair_shares.active_teams()
    else:
        active = set(filter(None, map(teams.find, runtime.ledger.tally.held.by_holder)))
    for top in sorted({*teams.tree.children.get("", ()), *(team for team in active if team not in teams)}):
        yield from teams.tree.subtree(top)


def _overview(runtime: Runtime, name: str, waiting: Counter[str]) -> Overview:
    ledger = runtime.ledger
    team = runtime.informer(TEAMS).get(name)
    spec = team.spec if team else TeamSpec(tuple(ledger.teams.namespaces(name)))
    held = ledger.held_by(name)
    backing = quota_backing(name, ledger)
    problem = readiness(team, ledger.teams).message if team else ledger.teams.allowance(name).unreadable
    return Overview(
        name=name,
        namespaces=spec.namespaces,
        weight=spec.weight,
        gpus=round(sum(held.values()) / MICRO, 3),
        gpus_by_model={model: round(micro / MICRO, 3) for model, micro in sorted(held.items())},
        waiting_pods=sum(waiting[one] for one in {*spec.namespaces, *ledger.teams.namespaces_under(name)}),
        limit=spec.limit,
        budget=spec.budget,
        budget_use=team.status.budget if team else None,
        problem=problem or (backing.message if backing else ""),
        parent=spec.parent,
        level=len(ledger.teams.tree.line(name)) - 1,
        quota=spec.quota,
        standing=_standing(runtime, name) if ledger.teams.tree.has_quotas else None,
    )


def _standing(runtime: Runtime, name: str) -> QuotaOverview:
    own = figures(runtime.cycle, name)
    quota = str(runtime.ledger.teams.tree.quota(name))
    return QuotaOverview(quota, own.share, own.held, own.borrowed, own.waiting, own.past_use)
