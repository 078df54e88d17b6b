"""Which of the claims on one host must go, for a request to fit or for a hold to stand empty."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.pipeline import Pipeline
from moorage.placement.framework.steps import Filter, FilterMask
from moorage.placement.model.columns import Mask
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import Reason
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import NOTHING_RESERVED, ReservedRoom
from moorage.placement.preemption.reprieve import needed_victims


class Candidate(NamedTuple):
    """A placement that holds once the victims have ended."""

    placement: Placement
    victims: tuple[Claim, ...] = ()


def leaving(host_state: HostState, claim: Claim) -> bool:
    """Whether a claim is on its way out whatever is decided now."""
    doomed = any(claim.id in other.displaces for other in host_state.claims.values())
    return doomed or bool(claim.pod_info and claim.pod_info.terminating)


def dearest_first(host_state: HostState, claims: Iterable[Claim]) -> list[Claim]:
    def cheapness(claim: Claim) -> tuple[bool, bool, int, bool, str]:
        is_alone = not (claim.pod_info and claim.pod_info.gang)
        return leaving(host_state, claim), claim.parent is None, -claim.priority, is_alone, claim.id

    return sorted(claims, key=cheapness)


def make_room(
    engine: Engine,
    view: LedgerView,
    request: Request,
    host: str,
    evictable: Iterable[Claim],
    reserved: ReservedRoom = NOTHING_RESERVED,
) -> Candidate | None:
    """Room for `request` on one host, at the cost of some of `evictable`, which come dearest first.

    The pipeline has its say too, since a victim may be in the way by its port or its anti-affinity.
    """
    pipeline = only(engine, host)
    placement: Placement | None = None

    def fits_without(victims: list[Claim]) -> bool:
        nonlocal placement
        trial = view.transaction()
        for victim in victims:
            trial.release(victim.id)
        outcome = engine.place(trial, request, pipeline, reserved)
        if isinstance(outcome, Placement):
            placement = outcome
        return isinstance(outcome, Placement)

    evictable = list(evictable)
    if not fits_without(evictable):
        return None
    victims = needed_victims(evictable, fits_without)
    assert placement is not None
    return Candidate(placement, tuple(victims))


def only(engine: Engine, host: str) -> Pipeline:
    """The engine's pipeline, confined to one host."""

    def masks(cycle_state: CycleState) -> Iterable[FilterMask]:
        allowed = cycle_state.everywhere(False)
        if host_state := cycle_state.view.host_state(host):
            allowed[host_state.row] = True
        return (FilterMask(allowed, Reason.FILTERED, lambda _: None),)

    usual = engine.pipeline
    return Pipeline(usual.name, (Filter("one-host", masks), *usual.filters), usual.weighers)


def among(engine: Engine, hosts: Mask) -> Pipeline:
    """The engine's pipeline, confined to some hosts. Any that have joined the fleet since are left out."""

    def masks(cycle_state: CycleState) -> Iterable[FilterMask]:
        newer = len(cycle_state.generations) - len(hosts)
        return (FilterMask(np.pad(hosts, (0, newer)) if newer else hosts, Reason.FILTERED, lambda _: None),)

    usual = engine.pipeline
    return Pipeline(usual.name, (Filter("some-hosts", masks), *usual.filters), usual.weighers)


def clear_for(host_state: HostState, hold: Claim, now: float) -> list[Claim]:
    """The borrowers that must leave for `hold` to stand empty from its start, or from now if that is past."""
    instant = max(hold.window.start, now)
    staying = []
    evictable = []
    for claim in host_state.claims.values():
        if not claim.running:
            if claim.window.covers(instant) and (claim is hold or not claim.lent or claim.imminent(now)):
                staying.append(claim)
        elif now < claim.window.end <= instant:
            continue
        elif host_state.borrows(claim, now):
            evictable.append(claim)
        elif (span := host_state.firm(claim, now)) and span.covers(instant):
            staying.append(claim)

    def shortfall(claims: list[Claim]) -> Amounts:
        return host_state.excess(host_state.charged(claims))

    unavoidable = shortfall(staying)

    def stands_empty_without(victims: list[Claim]) -> bool:
        gone = {victim.id for victim in victims}
        remaining = [*staying, *(claim for claim in evictable if claim.id not in gone)]
        return not _takes_from(hold, shortfall(remaining).beyond(unavoidable))

    return needed_victims(dearest_first(host_state, evictable), stands_empty_without)


def _takes_from(hold: Claim, over: Amounts) -> bool:
    held = hold.amounts
    if CARDS_WITHOUT_IDS in over.resources and held.card_count:
        return True
    return held.meets(over) or not held.resources.keys().isdisjoint(over.resources)


def cheapest(
    candidates: Iterable[Candidate | None], cost: Callable[[Candidate], int], most: int
) -> Candidate | None:
    """The cheapest of the first `most` rooms that there are, or the first that costs nothing."""
    found = []
    for candidate in filter(None, candidates):
        found.append(candidate)
        if len(found) == most or not cost(candidate):
            break
    return min(found, key=cost, default=None)
