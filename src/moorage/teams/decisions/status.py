"""A Team's status, and what the ledger is told that the team is allowed."""

import math
from datetime import UTC, datetime
from functools import lru_cache

import msgspec

from moorage.api import durations
from moorage.api.fields import ready_condition
from moorage.api.meta import Condition, moment, with_condition
from moorage.api.models import is_model
from moorage.api.periods import day_of, first_day, midnight, next_period
from moorage.api.v1alpha1.teams import BudgetUse, PastUse, Team, TeamLimit, TeamQuota, TeamStatus
from moorage.errors import InputError
from moorage.ledger.allowances import MICRO, Allowance, GpuQuota
from moorage.ledger.ledger import Ledger
from moorage.ledger.team_tree import TeamTree, overpromise
from moorage.ledger.teams import Teams
from moorage.placement.teams.holdings import Holdings
from moorage.placement.teams.past_use import HALF_LIFE_HOURS, averaged, sample_seconds
from moorage.teams.decisions.usage import Usage

WITHIN_BUDGET = "WithinBudget"
QUOTA_BACKED = "QuotaBacked"


def allowance(team: Team) -> Allowance:
    """Whether the budget is spent comes from the stored status, so every replica and `explain` agree."""
    spec = team.spec
    limit = spec.limit or TeamLimit()
    use = team.status.budget
    is_current = spec.budget is not None and use is not None and use.period is spec.budget.period
    return Allowance(
        weight=spec.weight,
        gpus=math.inf if limit.gpus is None else limit.gpus,
        models=tuple(sorted(limit.models.items())),
        spent_until=use.period_end.timestamp() if use and is_current and is_spent(team, use) else -math.inf,
        parent=spec.parent,
        quota=_quota(spec.quota),
        min_runtime_seconds=None if spec.min_runtime is None else durations.seconds(spec.min_runtime),
        preempts_within=spec.preempt_within_team,
    )


def _quota(written: TeamQuota | None) -> GpuQuota | None:
    if written is None or (written.gpus is None and not written.models):
        return None
    return GpuQuota.written(written.gpus, written.models)


def readiness(team: Team, teams: Teams) -> Condition:
    try:
        for namespace in team.spec.namespaces:
            teams.of(namespace)
    except InputError as error:
        return ready_condition(False, "NamespaceShared", str(error))
    if problem := teams.tree.problems.get(team.key):
        effect = "Its pods run on idle room, and neither reclaim nor are reclaimed."
        return ready_condition(False, problem.reason, f"{problem.message.removesuffix('.')}. {effect}")
    return ready_condition(True, "Accepted")


def quota_backing(team: str, ledger: Ledger) -> Condition | None:
    """Whether all that is promised along the team's line exists. None for a team with no quota."""
    tree = ledger.teams.tree
    if not tree.quota(team).total:
        return None
    effect = "Nobody is evicted from inside a quota, so a team may wait under its own."
    for above in tree.line(team):
        if excess := tree.overpromised.get(above):
            return Condition(QUOTA_BACKED, "False", "ExceedsParent", f"{excess}. {effect}")
    if excess := beyond_the_fleet(ledger):
        return Condition(QUOTA_BACKED, "False", "FleetTooSmall", f"the quotas add up to {excess}. {effect}")
    return Condition(QUOTA_BACKED, "True", "Backed")


def beyond_the_fleet(ledger: Ledger) -> str:
    """The figures, if the quotas at the top add up to more than the cards that work."""
    return _beyond(ledger.teams.tree, frozenset(ledger.cards.by_model().items()))


@lru_cache(maxsize=1)
def _beyond(tree: TeamTree, cards: frozenset[tuple[str, int]]) -> str:
    quotas = [tree.quota(team) for team in tree.children.get("", ())]
    named = {words for quota in quotas for words, _ in quota.models}
    gpus = {words: sum(micro for model, micro in cards if is_model(model, words)) / MICRO for words in named}
    return overpromise(GpuQuota.written(sum(micro for _, micro in cards) / MICRO, gpus), quotas)


def budget_use(team: Team, teams: Teams, usage: Usage, now: float) -> BudgetUse | None:
    """With what the teams below it have used."""
    if (budget := team.spec.budget) is None:
        return None
    today = day_of(now)
    since = first_day(budget.period, today)
    end = datetime.fromtimestamp(midnight(next_period(budget.period, today)), UTC)
    hours = sum(usage.gpu_hours(below, since) for below in teams.tree.subtree(team.key))
    return BudgetUse(round(hours, 6), budget.period, end)


def is_spent(team: Team, use: BudgetUse | None) -> bool:
    return bool(team.spec.budget and use and use.used_gpu_hours >= team.spec.budget.gpu_hours)


def past_use(team: Team, ledger: Ledger, now: float, half_life_seconds: float) -> PastUse | None:
    """The stored one, until the next sample is due. None while the team has borrowed nothing of late."""
    stored = team.status.past_use
    if not ledger.teams.tree.has_quotas:
        return None
    if stored and 0 <= now - stored.at.timestamp() < sample_seconds(half_life_seconds):
        return stored
    borrowed = Holdings(ledger).borrowed(team.key) / MICRO
    gpus = averaged(stored.gpus, borrowed, now - stored.at.timestamp(), half_life_seconds) if stored else 0
    return PastUse(gpus, moment(now)) if gpus or borrowed else None


def team_status(
    team: Team, ledger: Ledger, usage: Usage, now: float, half_life_seconds: float = HALF_LIFE_HOURS * 3600
) -> TeamStatus:
    generation = team.metadata.generation
    use = budget_use(team, ledger.teams, usage, now)
    found = [readiness(team, ledger.teams)]
    if use:
        found.append(
            Condition(WITHIN_BUDGET, *(("False", "Spent") if is_spent(team, use) else ("True", "Left")))
        )
    if backing := quota_backing(team.key, ledger):
        found.append(backing)
    outdated = {WITHIN_BUDGET, QUOTA_BACKED} - {condition.type for condition in found}
    conditions = tuple(condition for condition in team.status.conditions if condition.type not in outdated)
    for condition in found:
        conditions = with_condition(
            conditions, msgspec.structs.replace(condition, observed_generation=generation), now
        )
    held = sum(ledger.tally.running.get(name, 0) for name in ledger.teams.namespaces_under(team.key))
    past = past_use(team, ledger, now, half_life_seconds)
    return TeamStatus(generation, conditions, round(held / MICRO, 3), use, past)
