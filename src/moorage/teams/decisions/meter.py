"""Adds up usage from the ledger and the NodeClaims.

Between two readings the fleet counts as it is at the second. After a time with no readings, whatever still
runs is counted from when it began, or from the last stored reading if that is later.
"""

from collections.abc import Iterator, Mapping

from moorage.api.fields import seconds
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.node_claims import NodeClaim
from moorage.api.v1alpha1.teams import Used
from moorage.ledger.allowances import MICRO
from moorage.ledger.amounts import Amounts
from moorage.ledger.bookings import booked_on
from moorage.ledger.claims import Claim
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger
from moorage.ledger.tally import micro_gpus
from moorage.placement.model.pausable import Steps
from moorage.placement.sources.pods import bound_at
from moorage.teams.decisions.usage import Usage

_MICRO_SECONDS_AN_HOUR = MICRO * 3600


class Meter:
    def __init__(self, ledger: Ledger, usage: Usage, rentals: Mapping[str, NodeClaim], now: float) -> None:
        self.usage = usage
        self._ledger = ledger
        self._rentals = rentals
        self._read_at = now
        self._counted_usd = {claim.metadata.uid: claim.status.cost_at(now) for claim in rentals.values()}

    def fill_gap(self, pods: Mapping[str, Pod]) -> Steps[None]:
        """Count the time between the last stored reading and this meter's start. Run it before `read`."""
        since = self.usage.through
        now = self._read_at
        if since is not None and since < now:
            self._count_slots_and_rentals(since, now)
            for claim in list(self._ledger.claims.values()):
                self._count_pod(claim, pods.get(claim.pod_key), since, now)
                yield
        self.usage.through = max(since or now, now)

    def read(self, now: float) -> None:
        since, usage = self._read_at, self.usage
        if now <= since:
            return
        scale = (now - since) / _MICRO_SECONDS_AN_HOUR
        for namespace, micro in self._ledger.tally.running.items():
            usage.add(self._ledger.teams.payer(namespace), Used(gpu_hours=micro * scale), since, now)
        for team, micro in self._ledger.bookings.idle_by_team().items():
            usage.add(team, Used(idle_committed_hours=micro * scale), since, now)
        for claim in self._rentals.values():
            self._count_rental(claim, now)
        self._read_at = usage.through = now

    def rental_gone(self, claim: NodeClaim, now: float) -> None:
        self._count_rental(claim, now)
        del self._counted_usd[claim.metadata.uid]

    def _count_rental(self, claim: NodeClaim, now: float) -> None:
        uid, cost = claim.metadata.uid, claim.status.cost_at(now)
        more, self._counted_usd[uid] = cost - self._counted_usd.get(uid, 0.0), cost
        self.usage.add(self._ledger.teams.payer(claim.spec.pod_ref.namespace), Used(cloud_usd=more), now, now)

    def _idle_slots(self) -> Iterator[tuple[str, int, float]]:
        """For each slot group on each host: the team, what its own pods leave unused, and when it began."""
        ledger = self._ledger
        for slot_group, slots in ledger.slot_groups.items():
            for host, slot_id in {host: slot_id for slot_id, host in slots.items()}.items():
                host_state = ledger.host_state(host)
                assert host_state is not None
                idle = booked_on(host_state, slot_group, ledger.now).idle
                slot = ledger.claims[slot_id]
                yield slot.team, sum(idle.values()), slot.window.start

    def _count_pod(self, claim: Claim, pod: Pod | None, since: float, now: float) -> None:
        host_state = self._ledger.host_state(claim.host)
        if not (pod and host_state and claim.running and claim.amounts.card_count):
            return
        if not pod.spec.node_name:
            # This leader has only just placed it, and the watch has not shown its binding yet.
            return
        start = min(max(since, bound_at(pod)), now)
        hours = _micro(host_state, claim.amounts) * (now - start) / _MICRO_SECONDS_AN_HOUR
        self.usage.add(self._ledger.teams.payer(claim.owner.namespace), Used(gpu_hours=hours), start, now)

    def _count_slots_and_rentals(self, since: float, now: float) -> None:
        usage = self.usage
        for team, micro, began in self._idle_slots():
            start = max(since, began)
            usage.add(
                team, Used(idle_committed_hours=micro * (now - start) / _MICRO_SECONDS_AN_HOUR), start, now
            )
        for rental in self._rentals.values():
            for attempt in filter(None, (*rental.status.history, rental.status.attempt)):
                start, end = max(since, seconds(attempt.requested_at)), seconds(attempt.ended_at, now)
                if attempt.instance_id and start < end:
                    cost = Used(cloud_usd=attempt.hourly_usd * (end - start) / 3600)
                    usage.add(self._ledger.teams.payer(rental.spec.pod_ref.namespace), cost, start, end)


def _micro(host_state: HostState, amounts: Amounts) -> int:
    return sum(part for _, part in micro_gpus(host_state.host, amounts))
