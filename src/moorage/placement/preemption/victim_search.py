"""The host on which room for a request costs least.

A kernel gives each host a least possible cost. Hosts are then looked at exactly, cheapest bound first, until
one costs no more than the next could. Exact costs are remembered until the host changes, but only as hints:
the host that wins is worked out again, and checked by the whole pipeline.
"""

import itertools
import math
from collections.abc import Hashable

import numpy as np
from msgspec.structs import replace

from moorage.ledger.ledger import Ledger, LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.pipeline import existing
from moorage.placement.model.columns import Mask, Recent, Scores
from moorage.placement.model.pausable import Steps
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import ABOUT_OTHER_PODS, Refusal
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import ReservedRoom
from moorage.placement.plugins.device_bounds import could_ever_fit
from moorage.placement.plugins.node_affinity import selected, tolerated
from moorage.placement.plugins.slot_groups import slot_group_for
from moorage.placement.plugins.team_limits import restricted_team
from moorage.placement.preemption.candidates import Candidate, make_room, only
from moorage.placement.preemption.cost_bounds import CostBounds, HostCosts
from moorage.placement.preemption.host_victims import VictimRule, VictimSet, cheapest_on

_MOST_REMEMBERED = 32
# Once this many hosts have cost more than their bounds, the cheapest of them wins.
_MOST_COMPARED = 8
# Clearing a port or an anti-affinity takes a full decision for each pod on the host.
_MOST_SLOW_HOSTS = 32


class VictimSearch:
    def __init__(self, ledger: Ledger, engine: Engine) -> None:
        self._engine = engine
        self._bounds = CostBounds(ledger, engine.listers.packer)
        self._exact: Recent[HostCosts] = Recent(_MOST_REMEMBERED)

    def forget(self) -> None:
        """For a change that the ledger does not see, such as in a disruption budget."""
        self._exact.clear()

    def gang_changed(self, key: str) -> None:
        self._bounds.gang_changed(key)

    def find(
        self,
        view: LedgerView,
        request: Request,
        refusal: Refusal,
        rule: VictimRule,
        reserved: ReservedRoom,
        nominated_node: str = "",
    ) -> Steps[Candidate | None]:
        """`refusal` is why the request does not fit `view` as it is. Nothing is changed."""
        if host_state := view.host_state(nominated_node):
            cycle_state = self._engine.cycle_state(view, request, reserved=reserved)
            option = cheapest_on(cycle_state, host_state, rule)
            is_free = option is not None and not option.price
            if option and is_free and (candidate := self._checked(cycle_state, nominated_node, option)):
                return candidate
        yield from self._bounds.catch_up(view, request, rule)
        cycle_state = self._engine.cycle_state(view, request, reserved=reserved)
        bounds, serials = self._bounds.of(cycle_state, rule)
        possible = bounds.prices < math.inf
        if request.devices:
            possible &= could_ever_fit(cycle_state)
        if (hosts := rule.hosts(cycle_state)) is not None:
            possible &= hosts
        estimates = HostCosts(serials.copy(), bounds.levels.copy(), bounds.prices.copy())
        candidate = yield from self._cheapest(cycle_state, rule, estimates, possible & refusal.filtered)
        if candidate or ABOUT_OTHER_PODS.isdisjoint(refusal.reasons):
            return candidate
        cycle_state = self._engine.cycle_state(view, request, reserved=reserved)
        suitable = existing(cycle_state) & tolerated(cycle_state) & selected(cycle_state)
        return (yield from self._by_the_pipeline(cycle_state, possible & suitable & ~refusal.filtered, rule))

    def find_in_slots(self, view: LedgerView, request: Request, rule: VictimRule) -> Steps[Candidate | None]:
        """The same, wholly inside the slots of the pod's team, where there are no bounds to go by."""
        inside = replace(request, parent=slot_group_for(view, request))
        found: list[tuple[VictimSet, Candidate]] = []
        for host in sorted(view.slot_group_hosts(inside.parent or "")):
            cycle_state = self._engine.cycle_state(view, inside)
            host_state = view.host_state(host)
            option = cheapest_on(cycle_state, host_state, rule) if host_state else None
            if option and (candidate := self._checked(cycle_state, host, option)):
                found.append((option, candidate))
                if len(found) == _MOST_COMPARED:
                    break
            yield
        return min(found, key=lambda pair: pair[0][:2])[1] if found else None

    def _cheapest(
        self, cycle_state: CycleState, rule: VictimRule, estimates: HostCosts, among: Mask
    ) -> Steps[Candidate | None]:
        view, request, reserved = cycle_state.view, cycle_state.request, cycle_state.reserved
        exact = self._remembered(cycle_state, rule)
        is_known = exact.generations == estimates.generations
        np.copyto(estimates.levels, exact.levels, where=is_known)
        np.copyto(estimates.prices, exact.prices, where=is_known)
        among &= estimates.prices < math.inf
        compared = 0
        while among.any():
            enough = compared >= _MOST_COMPARED and (among & is_known).any()
            row = _least(estimates.levels, estimates.prices, among & is_known if enough else among)
            cycle_state = self._engine.cycle_state(view, request, reserved=reserved)
            option = cheapest_on(cycle_state, view.at(row), rule)
            as_expected = option is not None and option[:2] <= (estimates.levels[row], estimates.prices[row])
            for costs in (estimates, exact):
                costs.levels[row], costs.prices[row] = option[:2] if option else (math.inf, math.inf)
            exact.generations[row] = estimates.generations[row]
            is_known[row] = True
            host = view.at(row).host.name
            if option and as_expected and (candidate := self._checked(cycle_state, host, option)):
                return candidate
            among[row] = option is not None and not as_expected
            compared += option is not None
            yield
        return None

    def _remembered(self, cycle_state: CycleState, rule: VictimRule) -> HostCosts:
        request = cycle_state.request
        rows = len(cycle_state.generations)
        namespace = request.pod_info.namespace if request.pod_info else ""
        limits: Hashable = namespace if namespace in cycle_state.listers.quotas.by_namespace else ""
        if team := restricted_team(cycle_state):
            # What a team holds on other hosts decides what it may take on this one.
            view = cycle_state.view
            held = tuple(frozenset(view.held_by(above).items()) for above in view.teams.tree.line(team))
            limits = (namespace, view.teams.tree, held)
        size = (request.resources, request.card_requests, request.rules, request.devices)
        times = (request.start, request.seconds, request.evictable)
        key = (rule.key, cycle_state.reserved.key, rows, limits, size, times)
        return self._exact.get(key) or self._exact.put(key, HostCosts.unknown(rows))

    def _checked(self, cycle_state: CycleState, host: str, option: VictimSet) -> Candidate | None:
        trial = cycle_state.view.transaction()
        for victim in option.victims:
            trial.release(victim.id)
        outcome = self._engine.place(
            trial, cycle_state.request, only(self._engine, host), cycle_state.reserved
        )
        return Candidate(outcome, option.victims) if isinstance(outcome, Placement) else None

    def _by_the_pipeline(
        self, cycle_state: CycleState, hosts: Mask, rule: VictimRule
    ) -> Steps[Candidate | None]:
        view, found = cycle_state.view, []
        pools = (
            (view.at(row), rule.possible_victims(view, view.at(row))) for row in hosts.nonzero()[0].tolist()
        )
        for host_state, pool in itertools.islice((pair for pair in pools if pair[1]), _MOST_SLOW_HOSTS):
            pool.sort(key=lambda possible: (-possible.level, -possible.price))
            claims = (possible.claim for possible in pool)
            if candidate := make_room(
                self._engine, view, cycle_state.request, host_state.host.name, claims, cycle_state.reserved
            ):
                option = rule.widen(view, [c for c in pool if c.claim in candidate.victims])
                if isinstance(option, VictimSet):
                    found.append((option, host_state.host.name))
            yield
        if not found:
            return None
        option, host = min(found, key=lambda pair: pair[0][:2])
        return self._checked(cycle_state, host, option)


def _least(levels: Scores, prices: Scores, among: Mask) -> int:
    """The row with the lowest level, and then the lowest price."""
    levels = np.where(among, levels, math.inf)
    return int(np.where(among & (levels == levels.min()), prices, math.inf).argmin())
