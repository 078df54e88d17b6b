"""Filters and weighers about the node itself: taints, cordons, selectors and affinity."""

from collections.abc import Iterator

import numpy as np

from moorage.api.k8s.nodes import CORDON, DEDICATED, Taint
from moorage.api.k8s.selectors import matches
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Host
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.steps import Filter, FilterMask, Weigher, filter_mask, normalised
from moorage.placement.model.columns import Counts, Mask, Scores
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import Request

_HARD = ("NoSchedule", "NoExecute")


def _untolerated(host: Host, request: Request, effects: tuple[str, ...]) -> list[Taint]:
    return [
        taint
        for taint in host.taints
        if taint.effect in effects
        and not any(t.tolerates(taint) for t in request.tolerations)
        and (taint.key, taint.effect) != (DEDICATED, "NoSchedule")
    ]


def suits(host: Host, request: Request) -> bool:
    """The taint and affinity filters, for one host."""
    affinity = request.node_affinity
    return (
        matches(request.node_selector, host.labels)
        and matches(request.within, host.labels)
        and (affinity is None or affinity.admits(host.name, host.labels))
        and not _untolerated(host, request, _HARD)
    )


def tolerated(cycle_state: CycleState) -> Mask:
    request = cycle_state.request
    return cycle_state.hosts_where(
        ("taints", request.tolerations), lambda a: not _untolerated(a.host, request, _HARD)
    )


def selected(cycle_state: CycleState) -> Mask:
    mask = selected_by_the_pod(cycle_state)
    within = cycle_state.request.within
    return mask & cycle_state.listers.columns.matching(cycle_state.view, within) if within else mask


def selected_by_the_pod(cycle_state: CycleState) -> Mask:
    """Whatever domain its gang keeps it in."""
    request, columns = cycle_state.request, cycle_state.listers.columns
    mask = columns.matching(cycle_state.view, request.node_selector)
    return mask & columns.selected(cycle_state.view, request.node_affinity) if request.node_affinity else mask


def _taints(cycle_state: CycleState) -> Iterator[FilterMask]:
    def rejection(host_state: HostState) -> Rejection:
        taints = _untolerated(host_state.host, cycle_state.request, _HARD)
        if CORDON in taints:
            return Rejection(Reason.NODE_CORDONED, "the node is cordoned", "uncordon the node")
        listed = ", ".join(map(str, taints))
        return Rejection(Reason.UNTOLERATED_TAINT, f"taint {listed}", f"add a toleration for {listed}")

    def reasons(refused: Mask) -> dict[Reason, int]:
        cordoned = int(
            (refused & cycle_state.hosts_where("cordoned", lambda a: CORDON in a.host.taints)).sum()
        )
        if any(toleration.tolerates(CORDON) for toleration in cycle_state.request.tolerations):
            cordoned = 0
        return {Reason.NODE_CORDONED: cordoned, Reason.UNTOLERATED_TAINT: int(refused.sum()) - cordoned}

    yield FilterMask(tolerated(cycle_state), reasons, rejection)


def _affinity(cycle_state: CycleState) -> Iterator[FilterMask]:
    request, columns = cycle_state.request, cycle_state.listers.columns
    for requirement in request.node_selector:
        label = f"{requirement.key}={','.join(requirement.values)}"
        allowed = columns.matching(cycle_state.view, (requirement,))
        yield filter_mask(
            allowed, Reason.NODE_AFFINITY, f"no label {label}", f"take {label} out of nodeSelector"
        )
    if request.node_affinity:
        yield filter_mask(
            columns.selected(cycle_state.view, request.node_affinity),
            Reason.NODE_AFFINITY,
            "it matches no term of the required node affinity",
            "widen spec.affinity.nodeAffinity, or label the node",
        )
    if request.within:
        label = request.within[-1].key
        is_chosen = request.within[-1].operator != "Exists"
        yield filter_mask(
            columns.matching(cycle_state.view, request.within),
            Reason.OUTSIDE_DOMAIN,
            f"it is not in the {label} of the pod's gang" if is_chosen else f"it has no label {label}",
            "make the level preferred" if is_chosen else "label the node, or make the level preferred",
        )


def _preferred_nodes(cycle_state: CycleState, allowed: Mask) -> Scores | None:
    if not cycle_state.request.preferred_nodes:
        return None
    total = np.zeros(len(allowed))
    for preference in cycle_state.request.preferred_nodes:
        total += preference.weight * cycle_state.listers.columns.in_term(
            cycle_state.view, preference.preference
        )
    return normalised(total, allowed)


def hosts_best_avoided(cycle_state: CycleState) -> Mask:
    """Those that the weighers for soft taints and for maintenance keep a pod off, if there are others."""
    not_avoided = _not_avoided_nodes(cycle_state, cycle_state.everywhere(True))
    tainted = _soft_taint_counts(cycle_state) > 0
    return tainted if not_avoided is None else tainted | (not_avoided == 0)


def _soft_taint_counts(cycle_state: CycleState) -> Counts:
    request = cycle_state.request
    return cycle_state.count_on_hosts(
        ("soft taints", request.tolerations),
        lambda a: len(_untolerated(a.host, request, ("PreferNoSchedule",))),
    )


def _soft_taints(cycle_state: CycleState, allowed: Mask) -> Scores | None:
    counts = _soft_taint_counts(cycle_state)
    return normalised(-counts, allowed) if np.count_nonzero(counts) else None


def _not_avoided_nodes(cycle_state: CycleState, _: Mask) -> Scores | None:
    avoided_nodes = cycle_state.listers.avoided_nodes
    if not avoided_nodes:
        return None
    return cycle_state.hosts_where(
        ("not in", avoided_nodes), lambda a: a.host.name not in avoided_nodes
    ).astype(np.float64)


TAINTS = Filter("taints", _taints)
NODE_AFFINITY = Filter("node-affinity", _affinity)
PREFERRED_NODES = Weigher("preferred-nodes", _preferred_nodes, 2.0)
SOFT_TAINTS = Weigher("soft-taints", _soft_taints, 3.0)
NOT_NEXT_FOR_MAINTENANCE = Weigher("not-next-for-maintenance", _not_avoided_nodes, 1.5)
