"""The limits and budgets of a team and of those above it, and its quota for work that is not preemptible.

None holds back a pod that lies wholly inside the team's slots.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from moorage.api.k8s.pods import PREEMPTIBLE
from moorage.api.meta import moment
from moorage.api.models import is_model
from moorage.errors import InputError
from moorage.ledger.allowances import MICRO
from moorage.ledger.amounts import Amounts
from moorage.ledger.hosts import Card, Host
from moorage.ledger.ledger import LedgerView
from moorage.ledger.tally import by_model
from moorage.ledger.teams import Teams
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.columns import Mask
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import Request
from moorage.placement.teams.charges import charge_on, need_of


class Limit(NamedTuple):
    team: str
    words: str
    """Of the model. Empty for all models together."""
    gpus: float

    def counts(self, amounts: Mapping[str, int]) -> int:
        return sum(micro for model, micro in amounts.items() if is_model(model, self.words))

    @property
    def micro(self) -> int:
        return round(self.gpus * MICRO)


def limits_of(teams: Teams, team: str) -> Iterator[Limit]:
    """Its own first, and then those of the teams above it."""
    for above in teams.tree.line(team):
        allowance = teams.allowance(above)
        if allowance.gpus < math.inf:
            yield Limit(above, "", allowance.gpus)
        for words, gpus in allowance.models:
            yield Limit(above, words, gpus)


def unknown_team(teams: Teams, namespace: str) -> Rejection | None:
    """A rejection to all the pods of a namespace whose limits cannot be told."""
    try:
        team = teams.of(namespace)
    except InputError as error:
        return Rejection(Reason.TEAM_AMBIGUOUS, str(error), "keep the namespace in one Team")
    if why := teams.allowance(team).unreadable:
        return Rejection(Reason.TEAM_UNREADABLE, f"team {team}: {why}", "repair or delete the Team")
    return None


def must_stay_in_quota(teams: Teams, request: Request) -> bool:
    return bool(request.pod_info and request.pod_info.guaranteed) and teams.tree.has_quotas


def restricted_team(cycle_state: CycleState) -> str | None:
    request, teams = cycle_state.request, cycle_state.view.teams
    if not (request.pod_info and request.may_take_cards) or (request.parent and not request.overflow):
        return None
    team = teams.find(request.pod_info.namespace)
    if team and (teams.restricts(team, cycle_state.view.now) or must_stay_in_quota(teams, request)):
        return team
    return None


def over(cycle_state: CycleState, team: str, wanted: Mapping[str, int]) -> Rejection | None:
    """Whether the team may not take `wanted` more: millionths of a GPU, by model."""
    view = cycle_state.view
    if rejection := _spent(view, team):
        return rejection
    if must_stay_in_quota(view.teams, cycle_state.request) and (rejection := _over_quota(view, team, wanted)):
        return rejection
    limit = exceeded_limit(cycle_state, team, wanted)
    return limit and _limit_reached(cycle_state, team, limit, limit.counts(wanted))


def over_on_any_model(cycle_state: CycleState, team: str, charges: Mapping[str, int]) -> Rejection | None:
    """For work that may spread over models. `charges` are what it would count as on each alone."""
    if len(charges) == 1 and must_stay_in_quota(cycle_state.view.teams, cycle_state.request):
        return over(cycle_state, team, charges)
    wanted = {"": min(charges.values(), default=0)}
    limit = exceeded_limit(cycle_state, team, wanted)
    return _spent(cycle_state.view, team) or (limit and _limit_reached(cycle_state, team, limit, wanted[""]))


def exceeded_limit(cycle_state: CycleState, team: str, wanted: Mapping[str, int]) -> Limit | None:
    view = cycle_state.view
    for limit in limits_of(view.teams, team):
        asked = limit.counts(wanted)
        if asked and limit.counts(view.held_by(limit.team)) + _kept(cycle_state, limit) + asked > limit.micro:
            return limit
    return None


def _kept(cycle_state: CycleState, limit: Limit) -> int:
    """How much of a limit is kept for work that is ahead in the queue."""
    if limit.words:
        return 0
    line = cycle_state.view.teams.tree.line
    return sum(one.micro_gpus for one in cycle_state.reserved.backfill if limit.team in line(one.team))


def _named(team: str, own: str) -> str:
    return f"team {team}" if team == own else f"team {team}, which is above {own},"


def _spent(view: LedgerView, own: str) -> Rejection | None:
    for team in view.teams.tree.line(own):
        spent_until = view.teams.allowance(team).spent_until
        if view.now < spent_until:
            until = f"{moment(spent_until):%Y-%m-%d %H:%M} UTC"
            problem = f"{_named(team, own)} has used its GPU-hours for the period that ends {until}"
            return Rejection(Reason.TEAM_BUDGET, problem, "wait until then, or raise the Team's spec.budget")
    return None


def _over_quota(view: LedgerView, own: str, wanted: Mapping[str, int]) -> Rejection | None:
    tree = view.teams.tree
    why = f'a pod labelled {PREEMPTIBLE}: "false" starts only inside a quota'
    fix = "remove the label, or raise the Team's spec.quota"
    with_quota = [team for team in tree.line(own) if tree.quota(team).total]
    if not with_quota:
        return Rejection(Reason.TEAM_QUOTA, f"{why}, and team {own} has none", fix)
    for team in with_quota:
        if not tree.quota(team).has_room(view.guaranteed_to(team), wanted):
            left = f"{_named(team, own)} has too little left of its {tree.quota(team)}"
            return Rejection(Reason.TEAM_QUOTA, f"{why}, and {left} beside its bookings and such pods", fix)
    return None


def _limit_reached(cycle_state: CycleState, own: str, limit: Limit, asked: int) -> Rejection:
    gpus = f"{limit.gpus:g} {limit.words}".rstrip()
    rule = f"{_named(limit.team, own)} is limited to {gpus} GPUs"
    if asked > limit.micro:
        problem = f"{rule}, and this needs {asked / MICRO:.4g} at once"
        return Rejection(Reason.TEAM_LIMIT, problem, "ask for less, or raise the Team's spec.limit")
    kept = " or kept for its earlier work" if _kept(cycle_state, limit) else ""
    fix = "wait for the team's pods to end, or raise the Team's spec.limit"
    return Rejection(Reason.TEAM_LIMIT, f"{rule}, and too many are in use{kept}", fix)


def on(cycle_state: CycleState, host: Host, amounts: Amounts) -> Rejection | None:
    """The exact check, once the cards are chosen."""
    team = restricted_team(cycle_state)
    return over(cycle_state, team, by_model(host, amounts)) if team and amounts.card_count else None


def on_taking_over(cycle_state: CycleState, host: Host, amounts: Amounts) -> Rejection | None:
    """For a pod that joins a ResourceClaim. Its team holds the cards already, but may have borrowed them."""
    view = cycle_state.view
    team = restricted_team(cycle_state)
    if not (team and amounts.card_count and must_stay_in_quota(view.teams, cycle_state.request)):
        return None
    return _over_quota(view, team, by_model(host, amounts))


def within_limit(teams: Teams, team: str, wanted: int) -> bool:
    """Whether the team could take that much if nobody held anything."""
    return all(limit.words or wanted <= limit.micro for limit in limits_of(teams, team))


def card_types_of(cycle_state: CycleState) -> list[Card]:
    _ = cycle_state.ranking  # Ranking brings the sorts up to date.
    return cycle_state.listers.packer.card_types.cards


def _verdicts(cycle_state: CycleState, team: str) -> dict[tuple[str, int], Rejection | None]:
    """For each card type that the request could use."""
    need = need_of(cycle_state.request)
    return {
        (card.model, card.memory_mib): over(cycle_state, team, {card.model: charge})
        for card in card_types_of(cycle_state)
        if (charge := charge_on(need, card))
    }


def everywhere(cycle_state: CycleState) -> Rejection | None:
    """The rejection, if there is one whichever cards are chosen."""
    pod_info = cycle_state.request.pod_info
    if pod_info and (rejection := unknown_team(cycle_state.view.teams, pod_info.namespace)):
        return rejection
    if not (team := restricted_team(cycle_state)):
        return None
    verdicts = list(_verdicts(cycle_state, team).values())
    return verdicts[0] if verdicts and all(verdicts) else None


def hosts_within(cycle_state: CycleState) -> tuple[Mask, Reason] | None:
    """The hosts that have a card type on which the team stays within its limits. None stands for all."""
    team = restricted_team(cycle_state)
    verdicts = _verdicts(cycle_state, team) if team else {}
    reasons = {card_type: rejection.reason for card_type, rejection in verdicts.items() if rejection}
    if not reasons:
        return None
    barred = frozenset(reasons)
    hosts = cycle_state.hosts_where(
        ("cards but", barred), lambda a: any((c.model, c.memory_mib) not in barred for c in a.host.cards)
    )
    return hosts, min(reasons.values())
