"""Victims that go so that a team stays under a limit. They may be on any host, even with room to spare."""

from collections.abc import Sequence

from moorage.ledger.allowances import summed
from moorage.ledger.claims import Claim
from moorage.ledger.ledger import LedgerView, Transaction
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.plugins.team_limits import Limit, exceeded_limit
from moorage.placement.preemption.evictions import EvictionRule
from moorage.placement.preemption.host_victims import PossibleVictim, VictimSet
from moorage.placement.teams.holdings import gpus_of
from moorage.placement.teams.rights import Gpus


def release_for_limits(
    cycle_state: CycleState, team: str, charges: Gpus, rule: EvictionRule
) -> list[Sequence[Claim]]:
    """Release the cheapest pods and gangs from the view, until work with these `charges` is under the limits.

    If that cannot be done, it is the placing of the work that fails.
    """
    view = cycle_state.view
    released: list[Sequence[Claim]] = []
    pools: dict[Limit, list[PossibleVictim]] = {}
    while limit := _in_the_way(cycle_state, team, charges):
        if limit not in pools:
            pools[limit] = _dearest_first(view, limit, rule)
        if not pools[limit]:
            break
        possible = pools[limit].pop()
        outcome = rule.widen(view, [possible]) if view.claim(possible.claim.id) else None
        if isinstance(outcome, VictimSet):
            rule.count(outcome.victims)
            for victim in outcome.victims:
                view.release(victim.id)
            released.append(outcome.victims)
    return released


def reprieve(
    cycle_state: CycleState, team: str, rule: EvictionRule, released: list[Sequence[Claim]], taken: Gpus
) -> list[Claim]:
    """Once the work is in the view, let back whoever can stay. Returns the others.

    `taken` is what the work holds outside its team's slots, which is all that a limit holds back.
    """
    view = cycle_state.view
    needed: list[Claim] = []
    for unit in reversed(released):
        gpus = summed(gpus_of(view.base, claim) for claim in unit)
        trial = view.transaction()
        is_limited = bool(taken) and exceeded_limit(cycle_state, team, gpus) is not None
        can_stay = not is_limited and all(_put_back(trial, claim) for claim in unit)
        if can_stay and rule.could_run_on(trial, unit):
            trial.commit()
        else:
            needed += unit
    return needed


def _in_the_way(cycle_state: CycleState, team: str, charges: Gpus) -> Limit | None:
    """None if there is a model on which the work is under every limit."""
    limits = [exceeded_limit(cycle_state, team, {model: micro}) for model, micro in charges.items()]
    return limits[0] if limits and all(limits) else None


def _dearest_first(view: LedgerView, limit: Limit, rule: EvictionRule) -> list[PossibleVictim]:
    ledger = view.base
    pods = ledger.pods_in(ledger.teams.namespaces_under(limit.team))
    counted = {claim.id: claim.host for claim in pods if limit.counts(gpus_of(ledger, claim))}
    host_states = filter(None, map(view.host_state, set(counted.values())))
    found = [
        one for state in host_states for one in rule.possible_victims(view, state) if one.claim.id in counted
    ]
    return sorted(
        found, key=lambda one: (one.level, one.price, -one.claim.started, one.claim.id), reverse=True
    )


def _put_back(trial: Transaction, claim: Claim) -> bool:
    host_state = trial.host_state(claim.host)
    if host_state is None or not host_state.admits(claim, trial.now):
        return False
    trial.put(claim)
    return True
