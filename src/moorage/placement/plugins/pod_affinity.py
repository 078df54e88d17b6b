"""Filters and weighers about other pods: host ports, affinity, anti-affinity and topology spread."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from moorage.api.k8s.pods import ContainerPort
from moorage.api.k8s.selectors import matches
from moorage.ledger.claims import Claim, PodInfo, PodTerm, TermKind
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Host
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.framework.steps import Filter, FilterMask, Weigher, filter_mask, normalised
from moorage.placement.model.columns import Counts, Domains, Mask, Scores
from moorage.placement.model.reasons import Reason
from moorage.placement.model.requests import Request, Spread
from moorage.placement.plugins.node_affinity import selected_by_the_pod, tolerated


def _selected_by(cycle_state: CycleState, terms: tuple[PodTerm, ...]) -> Counts:
    return cycle_state.listers.pod_counts.selected_by(cycle_state.view, cycle_state.generations, terms)


def _domains(cycle_state: CycleState, topology_key: str) -> Domains:
    return cycle_state.listers.columns.domains(cycle_state.view, topology_key)


def _weights_of_others(cycle_state: CycleState, kind: TermKind, pod_info: PodInfo) -> dict[str, Counts]:
    """By topology key: on each host, the weights of the placed pods' terms that select the newcomer."""
    view = cycle_state.view
    listers = cycle_state.listers
    by_key: dict[str, Counts] = {}
    for stem, excluding in view.terms_about(kind, pod_info, listers.namespace_labels).items():
        weights = listers.pod_counts.stem_weights(view, cycle_state.generations, kind, stem, excluding)
        by_key[stem.topology_key] = weights + by_key.get(stem.topology_key, 0)
    return by_key


def concerns(pod_info: PodInfo, request: Request, labels: Mapping[str, Mapping[str, str]]) -> bool:
    """Whether a pod's coming or going can change where `request` may go."""
    own = request.pod_info
    if own is None:
        return False
    terms = (*request.needs, *own.repels, *(spread.term for spread in request.spreads))
    return (
        bool(own.ports and pod_info.ports)
        or any(key in own.volume_claims for key in pod_info.volume_claims)
        or any(term.selects(pod_info, labels) for term in terms)
        or any(term.selects(own, labels) for term in pod_info.repels)
    )


def clashes_on(host_state: HostState, request: Request, labels: Mapping[str, Mapping[str, str]]) -> bool:
    """Whether a pod on this very host keeps `request` off it, by a port or by anti-affinity."""
    own = request.pod_info
    if own is None:
        return False

    def repels(one: PodInfo, other: PodInfo) -> bool:
        node_labels = host_state.host.labels
        return any(term.topology_key in node_labels and term.selects(other, labels) for term in one.repels)

    for other in (claim.pod_info for claim in host_state.claims.values() if claim.pod_info):
        if (
            repels(own, other)
            or repels(other, own)
            or any(_clash(a, b) for a in own.ports for b in other.ports)
        ):
            return True
    return False


def _clash(a: ContainerPort, b: ContainerPort) -> bool:
    addresses = {a.host_ip or "0.0.0.0", b.host_ip or "0.0.0.0"}
    return (a.host_port, a.protocol) == (b.host_port, b.protocol) and (
        len(addresses) == 1 or "0.0.0.0" in addresses
    )


def _port_mask(cycle_state: CycleState, port: ContainerPort) -> FilterMask:
    def uses_it(_: Host, claim: Claim) -> bool:
        return bool(claim.pod_info and any(_clash(port, other) for other in claim.pod_info.ports))

    users = cycle_state.sum_over_pods(("port", port), uses_it, cycle_state.view.base.pods.on_port(port))
    name = f"host port {port.host_port}/{port.protocol}"
    return filter_mask(users == 0, Reason.HOST_PORT, f"{name} is taken", f"use another port than {name}")


def _ports(cycle_state: CycleState) -> Iterator[FilterMask]:
    for port in cycle_state.request.pod_info.ports if cycle_state.request.pod_info else ():
        yield _port_mask(cycle_state, port)


def _needs(cycle_state: CycleState, pod_info: PodInfo, needs: tuple[PodTerm, ...]) -> FilterMask:
    counts = _selected_by(cycle_state, needs)
    labelled, near, anywhere = cycle_state.everywhere(True), cycle_state.everywhere(True), False
    for term in needs:
        domains = _domains(cycle_state, term.topology_key)
        found = domains.totals(counts) > 0
        labelled &= domains.codes != 0
        near &= found
        anywhere = anywhere or bool(found.any())
    # The first pod of a group that wants to be together has nobody to be near but itself.
    first = not anywhere and all(
        term.selects(pod_info, cycle_state.listers.namespace_labels) for term in needs
    )
    keys = ", ".join(term.topology_key for term in needs)
    return filter_mask(
        labelled if first else near,
        Reason.POD_AFFINITY,
        f"no pod that it must be near runs in the same {keys}",
        "start such a pod, or relax spec.affinity.podAffinity",
    )


def _repelled_by_others(cycle_state: CycleState, topology_key: str, holders: Counts) -> FilterMask:
    return filter_mask(
        _domains(cycle_state, topology_key).totals(holders) == 0,
        Reason.POD_ANTI_AFFINITY,
        f"a pod in the same {topology_key} has anti-affinity to this one",
        "change this pod's labels, or wait for that pod to end",
    )


def _pod_affinity(cycle_state: CycleState) -> Iterator[FilterMask]:
    pod_info = cycle_state.request.pod_info
    if pod_info is None:
        return
    if cycle_state.request.needs:
        yield _needs(cycle_state, pod_info, cycle_state.request.needs)
    for term in pod_info.repels:
        yield filter_mask(
            _domains(cycle_state, term.topology_key).totals(_selected_by(cycle_state, (term,))) == 0,
            Reason.POD_ANTI_AFFINITY,
            f"a pod that it must avoid runs in the same {term.topology_key}",
            "relax spec.affinity.podAntiAffinity, or wait for that pod to end",
        )
    for topology_key, holders in _weights_of_others(cycle_state, TermKind.REPELS, pod_info).items():
        yield _repelled_by_others(cycle_state, topology_key, holders)


def _preferred_pods(cycle_state: CycleState, allowed: Mask) -> Scores | None:
    pod_info = cycle_state.request.pod_info
    if pod_info is None:
        return None
    parts = [
        _domains(cycle_state, term.topology_key).totals(weight * _selected_by(cycle_state, (term,)))
        for term, weight in pod_info.likes
    ]
    parts += [
        _domains(cycle_state, topology_key).totals(weights)
        for topology_key, weights in _weights_of_others(cycle_state, TermKind.LIKES, pod_info).items()
    ]
    return normalised(sum(parts[1:], parts[0]), allowed) if parts else None


class _Crowd(NamedTuple):
    """One spread constraint's pods."""

    spread: Spread
    domains: Domains
    eligible: Mask
    """The hosts that count."""
    pods: Scores
    """By the number of the domain."""


def _crowds(cycle_state: CycleState, spreads: Sequence[Spread]) -> Iterator[_Crowd]:
    request = cycle_state.request
    all_domains = [_domains(cycle_state, spread.term.topology_key) for spread in spreads]
    labelled = np.logical_and.reduce([domains.codes != 0 for domains in all_domains])
    for spread, domains in zip(spreads, all_domains, strict=True):
        eligible = labelled
        if spread.honor_affinity and (request.node_selector or request.node_affinity):
            eligible = eligible & selected_by_the_pod(cycle_state)
        if spread.honor_taints:
            eligible = eligible & tolerated(cycle_state)
        pods = domains.sums(_spread_pods(cycle_state, spread.term) * eligible)
        yield _Crowd(spread, domains, eligible, pods)


def _spread_pods(cycle_state: CycleState, term: PodTerm) -> Counts:
    # kube-scheduler counts no pods for an empty selector, and none that are terminating.
    if not term.selector:
        return np.zeros(len(cycle_state.generations), np.int64)
    return cycle_state.listers.pod_counts.staying(cycle_state.view, cycle_state.generations, term)


def _spread(cycle_state: CycleState) -> Iterator[FilterMask]:
    pod_info = cycle_state.request.pod_info
    required = [spread for spread in cycle_state.request.spreads if spread.required]
    if not pod_info or not required:
        return
    for spread, domains, eligible, pods in _crowds(cycle_state, required):
        key = spread.term.topology_key
        has_eligible_host = np.zeros(len(pods), np.bool_)
        has_eligible_host[domains.codes[eligible]] = True
        enough = np.count_nonzero(has_eligible_host) >= spread.min_domains
        fewest = pods[has_eligible_host].min() if enough else 0
        itself = matches(spread.term.selector, dict(pod_info.labels))
        yield filter_mask(
            domains.codes != 0, Reason.TOPOLOGY_SPREAD, f"no label {key}", f"label the node with {key}"
        )
        yield filter_mask(
            (pods + itself - fewest <= spread.max_skew).take(domains.codes),
            Reason.TOPOLOGY_SPREAD,
            f"its {key} already has too many such pods for maxSkew {spread.max_skew}",
            f"raise maxSkew, or make room in the {key} that has fewest",
        )


def _preferred_spread(cycle_state: CycleState, allowed: Mask) -> Scores | None:
    preferences = [spread for spread in cycle_state.request.spreads if not spread.required]
    if not preferences:
        return None
    total = np.zeros(len(allowed))
    for _, domains, _, pods in _crowds(cycle_state, preferences):
        # A host without the label is worse than any with it.
        pods[0] = pods.max() + 1
        total -= pods.take(domains.codes)
    return normalised(total, allowed)


HOST_PORTS = Filter("host-ports", _ports)
POD_AFFINITY = Filter("pod-affinity", _pod_affinity)
TOPOLOGY_SPREAD = Filter("topology-spread", _spread)
PREFERRED_PODS = Weigher("preferred-pods", _preferred_pods, 2.0)
PREFERRED_SPREAD = Weigher("preferred-spread", _preferred_spread, 2.0)
