"""One team's figures, in GPUs. Those of a parent take in the teams below it."""

from typing import NamedTuple

from moorage.ledger.allowances import MICRO
from moorage.placement.cycle.cycle import Cycle
from moorage.placement.teams.holdings import Holdings

_MOST_CLASSES_LOOKED_AT = 64


class TeamFigures(NamedTuple):
    quota: float
    share: float
    held: float
    """By its pods that are not being deleted, and by its idle booked cards."""
    borrowed: float
    waiting: float
    past_use: float


def figures(cycle: Cycle, team: str) -> TeamFigures:
    ledger = cycle.ledger
    shares = cycle.queue.fair_shares
    holdings = Holdings(ledger)
    amounts = (
        ledger.teams.tree.quota(team).total,
        shares.share(team),
        holdings.total(team),
        holdings.borrowed(team),
        shares.waiting(team),
        ledger.teams.past_use(team),
    )
    return TeamFigures(*(round(micro / MICRO, 3) for micro in amounts))


def waiting_under_quota(cycle: Cycle, team: str) -> float:
    """The GPUs of the team's own refused work that its quota has room for."""
    ledger = cycle.ledger
    unused = Holdings(ledger).unused_quota(team)
    table = cycle.queue.unschedulable
    waiting = 0
    classes = table.in_namespaces(ledger.teams.namespaces(team)) if unused else []
    small_enough = [one for one in classes if 0 < table[one].micro_gpus <= unused]
    for one in small_enough[:_MOST_CLASSES_LOOKED_AT]:
        if cycle.backfill.is_inside_quota(cycle.queue.head(one)):
            waiting += table[one].micro_gpus * len(one.members)
    return round(min(waiting, unused) / MICRO, 3)
