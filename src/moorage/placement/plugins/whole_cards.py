"""A pod that asks for whole cards gets MIG instances only if it says so, or if it could get nothing else."""

from msgspec.structs import replace

from moorage.ledger.host_state import HostState
from moorage.placement.framework.cycle_state import CycleState
from moorage.placement.model.requests import Request
from moorage.placement.plugins.node_affinity import selected, tolerated


def off_instances(cycle_state: CycleState) -> Request:
    """The request, narrowed if some node that it may use has enough real cards, free or not."""
    request = cycle_state.request
    rules = request.rules
    card_requests = request.container_card_requests
    # A slot is the team's own, whatever it is made of.
    if not (request.running and card_requests) or request.parent or rules.use_ids:
        return request
    if not all(one.whole for one in card_requests):
        return request
    if not cycle_state.hosts_where("MIG instances", _has_instances).any():
        return request
    models = replace(rules.models, no_instances=True)
    cards = cycle_state.count_on_hosts(
        ("cards", models), lambda host_state: sum(map(models.accepts, host_state.host.cards))
    )
    large_enough = cards >= max(one.count for one in card_requests)
    if not (large_enough & tolerated(cycle_state) & selected(cycle_state)).any():
        return request
    return replace(request, rules=replace(rules, models=models))


def _has_instances(host_state: HostState) -> bool:
    return any(card.is_instance for card in host_state.host.cards)
