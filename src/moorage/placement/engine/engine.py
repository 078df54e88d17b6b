"""One decision: filter all hosts with arrays, rank those left, then check exactly, best first."""

import math
from collections import Counter
from collections.abc import Iterator

import numpy as np

from moorage.errors import quoted
from moorage.ledger.amounts import CPU
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Host
from moorage.ledger.ledger import Ledger, LedgerView
from moorage.placement.framework.cycle_state import CycleState, Listers
from moorage.placement.framework.pipeline import Pipeline, PipelineRun, existing
from moorage.placement.framework.steps import FilterMask, StepError
from moorage.placement.model.columns import Counts, Mask, Scores
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import Reason, Refusal, Rejection, refusal
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import NOTHING_RESERVED, ReservedRoom
from moorage.placement.packing import bounds
from moorage.placement.packing.table import AbovePriority, CapacityView
from moorage.placement.plugins import device_bounds, resource_quotas, team_limits, whole_cards
from moorage.placement.plugins.default_pipeline import DEFAULT
from moorage.placement.plugins.host_fit import fit, fit_masks, not_reserved
from moorage.placement.plugins.node_affinity import selected, tolerated


class Engine:
    """Holds only caches and the learned mix. The state is in the view that each call is given."""

    def __init__(self, listers: Listers | None = None, pipeline: Pipeline = DEFAULT) -> None:
        self.listers = listers or Listers()
        self.pipeline = pipeline
        self.pipelines: dict[str, Pipeline] = {}
        """Those that slots and VMs ask for by name."""

    def cycle_state(
        self,
        view: LedgerView,
        request: Request,
        subject: object = None,
        reserved: ReservedRoom = NOTHING_RESERVED,
    ) -> CycleState:
        cycle_state = CycleState(view, request, self.listers, subject, reserved)
        cycle_state.request = whole_cards.off_instances(cycle_state)
        return cycle_state

    def named(self, name: str, domain: str) -> Pipeline:
        pipeline = self.pipelines.get(name)
        if pipeline is None or pipeline.domain != domain:
            raise StepError(
                f"there is no pipeline {quoted(name)} that is Ready in the scheduling domain {domain}. "
                "See: kubectl describe pipelines"
            )
        return pipeline

    def place(
        self,
        view: LedgerView,
        request: Request,
        pipeline: Pipeline | None = None,
        reserved: ReservedRoom = NOTHING_RESERVED,
    ) -> Placement | Refusal:
        """The best host for `request`. Nothing is held: put `Placement.claim` in the view to do that."""
        cycle_state = self.cycle_state(view, request, reserved=reserved)
        if barred := barred_everywhere(cycle_state):
            named = f"{barred.reason}: " if barred.reason is Reason.QUOTA else ""
            return refusal(barred.reason, named + barred.problem)
        try:
            return _best_host(PipelineRun(cycle_state, pipeline or self.pipeline))
        except StepError as error:
            return Refusal({Reason.PIPELINE_FAILED: 1}, cycle_state.everywhere(True), str(error))


def barred_everywhere(cycle_state: CycleState) -> Rejection | None:
    """Why the pod's team, its quota or one of its claims keeps it off every host, if one does."""
    barred = team_limits.everywhere(cycle_state) or resource_quotas.everywhere(cycle_state)
    return barred or (device_bounds.everywhere(cycle_state) if cycle_state.request.devices else None)


def most_copies(cycle_state: CycleState, capacity_view: CapacityView | AbovePriority | None) -> Counts:
    """How many of the request each host could take at most. With no capacity view, as things are."""
    view, request = cycle_state.view, cycle_state.request
    allowed = existing(cycle_state) & tolerated(cycle_state) & selected(cycle_state)
    if capacity_view is None:
        allowed &= not_reserved(cycle_state)
        capacity_view = CapacityView.of(request, view.now)
    copies = cycle_state.listers.packer.copies(view, request, capacity_view) * allowed
    return (
        np.minimum(copies, device_bounds.most_copies(cycle_state, capacity_view))
        if request.devices
        else copies
    )


def _best_host(run: PipelineRun) -> Placement | Refusal:
    cycle_state = run.cycle_state
    hosts = existing(cycle_state)
    pipeline_masks = run.masks()
    filtered = _passing(hosts, pipeline_masks)
    room_masks = list(fit_masks(cycle_state))
    allowed = _passing(filtered, room_masks)
    candidates = int(np.count_nonzero(allowed))
    reasons: list[Reason] = []
    if candidates:
        total, parts = run.weigh(allowed)
        for row in _best_first(total, candidates):
            host_state = cycle_state.view.at(row)
            fitted = next(run.rejections(host_state), None) or fit(
                cycle_state, host_state, cycle_state.ranking.preferred_cards(row)
            )
            if isinstance(fitted, Rejection):
                reasons.append(Reason.KEPT if _is_only_kept_off(run, host_state) else fitted.reason)
                continue
            scores = {name: float(part[row]) for name, part in parts.items()}
            leave_by = _next_start(host_state, cycle_state.window.end)
            return Placement(
                cycle_state.request,
                host_state.host,
                *fitted,
                cycle_state.window,
                candidates,
                scores,
                leave_by,
            )
    return Refusal(_tally(hosts, pipeline_masks + room_masks, Counter(reasons)), filtered.copy())


def _is_only_kept_off(run: PipelineRun, host_state: HostState) -> bool:
    """Whether the host would take the request, but for the part of it that is kept for earlier work."""
    usual = run.cycle_state
    if not any(host_state.host.name in reservation.amounts for reservation in usual.reserved.backfill):
        return False
    with_nothing_kept = CycleState(usual.view, usual.request, usual.listers, usual.subject)
    return not isinstance(
        next(run.rejections(host_state), None) or fit(with_nothing_kept, host_state), Rejection
    )


def _passing(hosts: Mask, masks: list[FilterMask]) -> Mask:
    for mask in masks:
        hosts = hosts & mask.allowed
    return hosts


def warm_up() -> None:
    """Compile the kernels, or load them from Numba's cache, so that no decision has to wait for that."""
    ledger = Ledger()
    ledger.put_host(Host("host", {CPU: 1}))
    engine = Engine()
    engine.place(ledger, Request())
    engine.listers.packer.copies(ledger, Request(), CapacityView.OPEN)
    bounds.warm_up()


def _next_start(host_state: HostState, after: float) -> float:
    if not host_state.has_holds:
        return math.inf
    starts = (claim.window.start for claim in host_state.claims.values())
    return min((start for start in starts if start >= after), default=math.inf)


def _best_first(total: Scores, candidates: int) -> Iterator[int]:
    yield int(total.argmax())
    yield from np.argsort(-total, kind="stable")[1:candidates].tolist()


def _tally(hosts: Mask, steps: list[FilterMask], counts: Counter[Reason]) -> dict[Reason, int]:
    for allowed, reason, _ in steps:
        refused = hosts & ~allowed
        if number := int(np.count_nonzero(refused)):
            counts.update({reason: number} if isinstance(reason, Reason) else reason(refused))
            hosts = hosts & allowed
    return {reason: count for reason, count in counts.most_common() if count}
