"""Places slots across the fleet, and says when it could if it cannot now."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from moorage.api.v1alpha1.pipelines import Decision, Domain
from moorage.ledger.claims import Claim, Window
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.pipeline import Pipeline
from moorage.placement.framework.ranking import rank
from moorage.placement.framework.steps import Weigher
from moorage.placement.model.columns import Mask, Scores
from moorage.placement.model.pausable import Steps
from moorage.placement.plugins import node_affinity
from moorage.placement.reservations.domains import SlotDomains
from moorage.placement.reservations.offers import HostOffer, SlotTerms, allocate_slot, offer
from moorage.placement.reservations.settling import settle


def _spare_borrowers(cycle_state: CycleState, _: Mask) -> Scores:
    now = cycle_state.view.now

    def borrowed(host_state: HostState) -> int:
        return sum(
            claim.amounts.card_count for claim in host_state.claims.values() if host_state.borrows(claim, now)
        )

    return np.asarray(1 / (1 + cycle_state.count_in_host_states("borrowed cards", borrowed)), np.float64)


SPARE_BORROWERS = Weigher("spare-borrowers", _spare_borrowers)
GPU_SLOTS = Pipeline(
    "gpu-slots",
    filters=(node_affinity.TAINTS, node_affinity.NODE_AFFINITY),
    weighers=(SPARE_BORROWERS, node_affinity.SOFT_TAINTS),
    domain=Domain.SLOTS,
)


class Holds(NamedTuple):
    claims: list[Claim]
    decision: Decision


def _pipeline(engine: Engine, terms: SlotTerms) -> Pipeline:
    return engine.named(terms.pipeline, Domain.SLOTS) if terms.pipeline else GPU_SLOTS


def place_holds(
    engine: Engine,
    view: LedgerView,
    terms: SlotTerms,
    units: int,
    new_id: Callable[[], str],
    *,
    near: Collection[str] = (),
    only_near: bool = False,
) -> Steps[Holds]:
    """Put as many of `units` as fit into the view, in few and large slots.

    Hosts go in this order: those with the team's pods to adopt; those `near`; those in the fewest racks;
    those that give the largest slot; by the pipeline's score; those left with least to spare.
    """
    cycle_state, namespaces = engine.cycle_state(view, terms.request()), view.teams.namespaces(terms.team)
    close = cycle_state.everywhere(False)
    close[[host_state.row for host in near if (host_state := view.host_state(host))]] = True
    ranked = rank(cycle_state, _pipeline(engine, terms), close if only_near else None)
    free, widest, own = (np.zeros(len(close), np.int64) for _ in range(3))

    def survey(row: int) -> HostOffer:
        host_state = view.at(row)
        found = offer(view, host_state, terms, terms.window, namespaces)
        cards = {host_state.host.cards[index].id for index in found.cards}
        free[row], widest[row] = found.units, min(found.units, len(found.cards) or 1)
        own[row] = any(
            pod.parent not in host_state.claims
            and (host_state.host.counted or cards & pod.amounts.cards.keys())
            for pod in found.own
        )
        return found

    for row in ranked.allowed.nonzero()[0].tolist():
        survey(row)
        yield
    claims: list[Claim] = []
    claim_id, least = "", terms.per_node or 1
    allowed, region = SlotDomains(engine, view, terms).choose(free, units, near)
    free *= allowed
    decision = ranked.narrowed("room", free >= least).decision()
    while units >= least and (rows := (free >= least).nonzero()[0]).size:
        sizes = np.minimum(widest, terms.per_node or units)
        for key in (own, close, region, sizes, ranked.total, -free):
            rows = rows[key[rows] == key[rows].max()]
        row = min(rows.tolist(), key=lambda row: view.at(row).host.name)
        # The ledger may have moved since the survey.
        found, host_state, claim_id = survey(row), view.at(row), claim_id or new_id()
        tries = range(min(int(widest[row]), terms.per_node or units), least - 1, -1)
        if claim := next(
            filter(None, (allocate_slot(view, host_state, terms, found, n, claim_id) for n in tries)), None
        ):
            view.put(claim)
            settle(view, claim.host)
            claims.append(claim)
            claim_id, units = "", units - (claim.amounts.card_count or 1)
            survey(row)
        else:
            free[row] = 0
        yield
    return Holds(claims, decision)


def _candidates(engine: Engine, view: LedgerView, terms: SlotTerms) -> list[HostState]:
    allowed = rank(engine.cycle_state(view, terms.request()), _pipeline(engine, terms)).allowed
    return [view.at(row) for row in allowed.nonzero()[0].tolist()]


def available(
    engine: Engine, view: LedgerView, terms: SlotTerms, windows: Collection[Window]
) -> Steps[list[int]]:
    """How many units could be promised for the whole of each window."""
    totals, namespaces = [0] * len(windows), view.teams.namespaces(terms.team)
    for host_state in _candidates(engine, view, terms):
        for index, window in enumerate(windows):
            totals[index] += offer(view, host_state, terms, window, namespaces).units
        yield
    return totals


def outlook(engine: Engine, view: LedgerView, terms: SlotTerms) -> Steps[list[tuple[Window, int]]]:
    """The window of `terms` cut wherever the number of units that are free changes, with those numbers."""
    start, end = max(terms.window.start, view.now), terms.window.end
    rises: dict[float, int] = defaultdict(int, {start: 0})
    namespaces = view.teams.namespaces(terms.team)
    for host_state in _candidates(engine, view, terms):
        edges = {start, *(t for claim in host_state.claims.values() for t in claim.window if start < t < end)}
        for since, until in itertools.pairwise([*sorted(edges), end]):
            units = offer(view, host_state, terms, Window(since, until), namespaces).units
            rises[since] += units
            rises[until] -= units
        yield
    instants = sorted(
        instant for instant, rise in rises.items() if instant == start or (rise and instant < end)
    )
    windows = itertools.starmap(Window, itertools.pairwise([*instants, end]))
    return list(zip(windows, itertools.accumulate(rises[instant] for instant in instants), strict=True))


def earliest_start(engine: Engine, view: LedgerView, terms: SlotTerms, units: int) -> Steps[float | None]:
    """The first start after that of `terms` at which a window as long has room, if there is one.

    Room grows only when a claim ends, and a host's offer changes only when the window passes an end of one
    of its claims. So one sweep over those instants looks at each host a few times.
    """
    start = max(terms.window.start, view.now)
    length, namespaces = terms.window.end - start, view.teams.namespaces(terms.team)
    host_states = _candidates(engine, view, terms)
    ends: set[float] = set()
    touched: dict[float, list[int]] = defaultdict(list)
    for index, host_state in enumerate(host_states):
        for claim in host_state.claims.values():
            since, until = claim.window
            if start < until < math.inf:
                ends.add(math.ceil(until))
                touched[math.ceil(until)].append(index)
            if start <= since - length:
                touched[since - length + 1e-3].append(index)
        yield
    counts = [0] * len(host_states)
    stale = set(range(len(host_states)))
    domains = SlotDomains(engine, view, terms).codes()
    totals = np.zeros(domains.max(initial=0) + 1, np.int64)
    for instant in sorted(touched):
        stale.update(touched[instant])
        if instant not in ends:
            continue
        window = Window(instant, instant + length)
        for index in stale:
            count = offer(view, host_states[index], terms, window, namespaces).units
            totals[domains[host_states[index].row]] += count - counts[index]
            counts[index] = count
            yield
        stale.clear()
        if totals[1:].max(initial=0) >= units:
            return instant
    return None
