"""The answer to a request that fits: a host, and the cards there."""

import math
from typing import NamedTuple

from moorage.api import hami
from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import Claim, Owner, Preemptibility, Window
from moorage.ledger.hosts import Host
from moorage.placement.model.device_requests import Allocation
from moorage.placement.model.requests import CardPolicy, Request

Grants = tuple[tuple[hami.Grant, ...], ...]
"""The cards of each ask, in the order of the asks."""


class Placement(NamedTuple):
    request: Request
    host: Host
    grants: Grants
    amounts: Amounts
    parent: str | None
    allocations: tuple[Allocation, ...]
    """For the pod's ResourceClaims that had none. `amounts` has their devices."""
    window: Window
    candidates: int
    """How many hosts passed the filter masks."""
    scores: dict[str, float]
    """What each weigher that had an opinion gave this host, times its multiplier."""
    leave_by: float = math.inf
    """When the next hold on the host starts, if the request is to end before that."""

    def claim(self, claim_id: str, owner: Owner, priority: int = 0) -> Claim:
        request = self.request
        safe = Preemptibility.PROTECTED if self.parent and request.running else Preemptibility.FIXED
        return Claim(
            id=claim_id,
            owner=owner,
            host=self.host.name,
            amounts=self.amounts,
            window=Window(end=self.window.end) if request.running else self.window,
            running=request.running,
            preemptibility=Preemptibility.EVICTABLE if request.evictable else safe,
            parent=self.parent,
            priority=priority,
            pod_info=request.pod_info,
            needs_idle_cards=CardPolicy.MUTEX in request.rules.policies,
            started=self.window.start if request.pod_info else 0.0,
            devices=tuple(allocation.held for allocation in self.allocations),
        )

    def allocation(self, containers: int) -> hami.Allocation:
        by_position = {
            card_request.position: cards
            for card_request, cards in zip(self.request.card_requests, self.grants, strict=True)
        }
        return tuple(by_position.get(position, ()) for position in range(containers))
