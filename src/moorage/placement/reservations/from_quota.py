"""Slots that a team books out of its own quota, on cards that other teams have borrowed.

The borrowers there become evictable, as if they were labelled so, and leave when the slot needs their room.
"""

from collections.abc import Iterable
from functools import cache

from msgspec.structs import replace

from moorage.ledger.allowances import summed
from moorage.ledger.claims import Claim, Preemptibility, Window
from moorage.ledger.ledger import Ledger, LedgerView
from moorage.placement.preemption.candidates import clear_for
from moorage.placement.preemption.evictions import is_guaranteed
from moorage.placement.teams.borrowers import GangMinimum, fill_quota
from moorage.placement.teams.holdings import gpus_of
from moorage.placement.teams.rights import lines_apart


def is_within_quota(ledger: Ledger, team: str, slots: Iterable[Claim], window: Window) -> bool:
    """Whether the team's `slots` are, at every instant of the window."""
    tree = ledger.teams.tree
    quota = tree.quota(team)
    if tree.is_frozen(team) or not quota.total or not tree.overpromised.keys().isdisjoint(tree.line(team)):
        return False
    ahead = window.within(Window(ledger.now))
    slots = [slot for slot in slots if slot.window.overlaps(ahead)]
    for instant in {max(slot.window.start, ahead.start) for slot in slots}:
        if quota.borrowed(summed(gpus_of(ledger, slot) for slot in slots if slot.window.covers(instant))):
            return False
    return True


def slots_of(view: LedgerView, team: str, more: Iterable[Claim] = ()) -> list[Claim]:
    """Those in the ledger as the view has them, and `more`."""
    stored = (view.claim(claim.id) for claim in view.base.claims_of(team) if claim.slot_group)
    return list({slot.id: slot for slot in (*filter(None, stored), *more) if slot.team == team}.values())


def borrowers_among(ledger: Ledger, team: str, pods: Iterable[Claim], minimum: GangMinimum) -> list[Claim]:
    """The pods that are outside every quota that would protect them from the team."""

    @cache
    def outside_quota(other: str) -> set[str]:
        return fill_quota(ledger, other, minimum).borrowers

    def borrows(pod: Claim) -> bool:
        other = ledger.teams.payer(pod.owner.namespace)
        _, line = lines_apart(ledger, team, other)
        if not line or ledger.teams.tree.is_frozen(other) or is_guaranteed(ledger, pod):
            return False
        return all(pod.id in outside_quota(above) for above in line)

    return [pod for pod in pods if _could_give_way(pod) and borrows(pod)]


def evictable(pod: Claim) -> Claim:
    return replace(pod, preemptibility=Preemptibility.EVICTABLE)


def give_way(view: LedgerView, host: str, minimum: GangMinimum) -> None:
    """Make evictable the borrowers that are in the way of slots which are within their quotas."""
    ledger = view.base
    host_state = view.host_state(host)
    if host_state is None or not ledger.teams.tree.has_quotas:
        return
    for slot in [
        claim for claim in host_state.claims.values() if claim.slot_group and claim.amounts.card_count
    ]:
        trial = view.at(host_state.row).copy()
        over = trial.excess(trial.promised(slot.window, view.now))
        if not (over.cards or over.resources):
            continue
        if not is_within_quota(ledger, slot.team, slots_of(view, slot.team, [slot]), slot.window):
            continue
        borrowers = borrowers_among(ledger, slot.team, trial.claims.values(), minimum)
        for pod in borrowers:
            trial.remove(pod.id)
            trial.add(evictable(pod))
        for pod in clear_for(trial, slot, view.now):
            view.put(pod)


def _could_give_way(pod: Claim) -> bool:
    is_gpu_pod = pod.running and pod.pod_info is not None and pod.amounts.card_count > 0
    return is_gpu_pod and pod.preemptibility is Preemptibility.FIXED and not pod.parent
