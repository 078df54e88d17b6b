"""Holds a pod to its ResourceQuotas on cards. Use is read from the ledger, so unsent binds count too."""

from collections.abc import Iterator

from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import Claim
from moorage.ledger.hosts import Card, Host
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.listers.quotas import CORES, Limit
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import CardRequest
from moorage.placement.plugins.team_limits import card_types_of
from moorage.placement.sources.effective_requests import peak


def everywhere(cycle_state: CycleState) -> Rejection | None:
    """The rejection, if there is one whichever cards are chosen."""
    quotas = cycle_state.listers.quotas
    pod_info = cycle_state.request.pod_info
    if pod_info is None or not cycle_state.request.may_take_cards:
        return None
    for key, why in quotas.unreadable.items():
        if key.startswith(f"{pod_info.namespace}/"):
            return Rejection(Reason.QUOTA, f"quota {key}: {why}", "repair or delete the quota")
    if not cycle_state.request.card_requests:
        return None
    for limit in _limits(cycle_state):
        cards = [
            card for card in card_types_of(cycle_state) if cycle_state.request.rules.models.accepts(card)
        ]
        if rejection := _over(cycle_state, limit, _least_charge(cycle_state, limit, cards)):
            return rejection
    return None


def at_admission(cycle_state: CycleState) -> Rejection | None:
    """As HAMi's webhook judges: a percentage of a card that is not chosen yet counts as nothing."""
    for limit in _limits(cycle_state):
        if rejection := _over(cycle_state, limit, _least_charge(cycle_state, limit, [])):
            return rejection
    return None


def on(cycle_state: CycleState, host: Host, amounts: Amounts) -> Rejection | None:
    """The exact check, once the cards are chosen."""
    if not amounts.card_count:
        return None
    for limit in _limits(cycle_state):
        if rejection := _over(cycle_state, limit, limit.charge(host, amounts)):
            return rejection
    return None


def _limits(cycle_state: CycleState) -> Iterator[Limit]:
    pod_info = cycle_state.request.pod_info
    rules = cycle_state.request.rules
    if pod_info is None or not cycle_state.request.may_take_cards:
        return
    for limits in cycle_state.listers.quotas.by_namespace.get(pod_info.namespace, {}).values():
        for limit in limits:
            if limit.vendor == rules.models.vendor and limit.quota.covers(rules.scopes):
                yield limit


def _over(cycle_state: CycleState, limit: Limit, wanted: int) -> Rejection | None:
    used = used_of(cycle_state, limit)
    # A quota of 0 blocks even a request for none of its resource.
    if limit.most and (not wanted or used + wanted <= limit.most):
        return None
    return Rejection(
        Reason.QUOTA,
        f"quota {limit.quota.key} allows {limit.most} {limit.resource}: {used} in use, {wanted} asked for",
        "raise the quota, ask for less, or wait for the namespace's pods to end",
    )


def used_of(cycle_state: CycleState, limit: Limit) -> int:
    meta = limit.quota.metadata

    def held(host: Host, claim: Claim) -> int:
        if claim.owner.namespace != meta.namespace or not (claim.running and claim.pod_info):
            return 0
        in_scope = cycle_state.listers.quotas.counts(limit.quota, claim.pod_key)
        return limit.charge(host, claim.amounts) if in_scope else 0

    # A quota's scopes cannot be changed, so its UID stands for them.
    key = ("quota", meta.namespace, meta.uid if limit.quota.scoped else "", limit.resource)
    pods = cycle_state.view.base.pods.in_namespace(meta.namespace)
    return int(cycle_state.sum_over_pods(key, held, pods).sum()) + _held_with_no_pod(cycle_state, limit)


def _held_with_no_pod(cycle_state: CycleState, limit: Limit) -> int:
    ledger = cycle_state.view.base
    total = 0
    for claim_id in ledger.tally.unused_resource_claims.get(limit.quota.metadata.namespace, ()):
        claim = ledger.claims[claim_id]
        if host_state := ledger.host_state(claim.host):
            total += limit.charge(host_state.host, claim.amounts)
    return total


def _least_charge(cycle_state: CycleState, limit: Limit, cards: list[Card]) -> int:
    """A percentage is taken of the smallest of `cards`."""

    def of_each_card(card_request: CardRequest) -> int:
        if limit.measure == CORES:
            return card_request.cores
        return min((card_request.memory_on(card) for card in cards), default=card_request.memory_mib)

    containers = (
        (card_request.role, Amounts({limit.resource: card_request.count * of_each_card(card_request)}))
        for card_request in cycle_state.request.card_requests
    )
    return peak(containers).resources.get(limit.resource, 0)
