"""Which unschedulable work a change could help.

Waking too much wastes a decision; too little strands a pod. Room that is freed goes to `freed_room`, which
wakes only as much as can use it. All else wakes its work at once.
"""

import math
from collections.abc import Sequence

import numpy as np

from moorage.api.k8s.nodes import HOSTNAME
from moorage.containment import Source, Subject, report
from moorage.ledger.allowances import MICRO
from moorage.ledger.claims import Claim, PodInfo, TermKind
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Change, Ledger
from moorage.ledger.term_index import TermsAbout
from moorage.placement.engine.engine import Engine
from moorage.placement.model.columns import Mask
from moorage.placement.model.reasons import ABOUT_OTHER_PODS, ABOUT_THE_TEAM
from moorage.placement.model.requests import Request
from moorage.placement.model.reserved_room import BackfillReservation
from moorage.placement.plugins.slot_groups import slot_group_for, team_of_slot_group
from moorage.placement.plugins.team_limits import limits_of, must_stay_in_quota
from moorage.placement.queue.affinity_wakeups import AffinityWakeups
from moorage.placement.queue.backfill import BackfillReservations
from moorage.placement.queue.freed_room import FreedRoom
from moorage.placement.queue.queue import Queue
from moorage.placement.queue.unschedulable import Unschedulable
from moorage.placement.queue.waiting import EquivalenceClass

# With more hosts on offer than this, one decision per equivalence class is cheaper than a look at each host.
_MOST_HOSTS = 64


class Wakeups:
    """Gathers the ledger's changes while anything is unschedulable, to be looked at together."""

    def __init__(self, ledger: Ledger, engine: Engine, queue: Queue, backfill: BackfillReservations) -> None:
        self.changes = 0
        """Counts the changes that could help anything, unschedulable or not."""
        self._ledger = ledger
        self._engine = engine
        self._queue = queue
        self._table = queue.unschedulable
        self._backfill = backfill
        self.freed_room = FreedRoom(ledger, engine, queue, backfill)
        self._affinity = AffinityWakeups(engine.listers.namespace_labels)
        self._changed_hosts: set[str] = set()
        self._freed_hosts: set[str] = set()
        self._moved_pods: set[tuple[PodInfo, bool]] = set()
        """Each with whether it has gone."""
        self._eased_namespaces: set[str] = set()
        """Those that hold less than they did."""
        self._changed_gangs: set[str] = set()
        self._near_limit: dict[str, dict[EquivalenceClass, None]] = {}
        """By namespace, the work that its team's limits may have held back."""
        self._table.removed.append(self._forget)
        ledger.listeners.append(self._note)
        ledger.teams.listeners.append(self._on_teams)

    @property
    def pending(self) -> bool:
        return bool(self._changed_hosts or self._freed_hosts or self._moved_pods)

    def watch(self, equivalence_class: EquivalenceClass, requests: Sequence[Request]) -> None:
        """For work that has just been marked unschedulable. `requests` are those of all its pods."""
        unschedulable = self._table[equivalence_class]
        unschedulable.host_generation = int(self._ledger.host_generations.max(initial=0))
        namespace = equivalence_class.namespace
        if self._may_wait_for_its_team(unschedulable) and self._is_near_limit(namespace, requests):
            self._near_limit.setdefault(namespace, {})[equivalence_class] = None
        # A gang's refusal does not say what was in the way of each member.
        is_waiting_gang = unschedulable.gang and not unschedulable.nominated
        if not is_waiting_gang and ABOUT_OTHER_PODS.isdisjoint(unschedulable.refusal.reasons):
            return
        minding = {request for request in requests if self._minds_other_pods(request)}
        if minding:
            self._affinity.add(equivalence_class, minding)
            # Of a gang, only one member of each size is looked at.
            unschedulable.blocked_on_host = not unschedulable.gang and any(map(self._minds_host, minding))

    def backfill_eased(self, reservation: BackfillReservation) -> None:
        self._freed_hosts.update(reservation.amounts)
        self._wake_limited_teams({reservation.team})

    def victims_eased(self) -> None:
        self.changes += 1
        self._wake_preemptors()

    def apply(self) -> None:
        """Wake whatever the changes since the last call could help, and offer the room that they freed."""
        try:
            self._wake_for_pods()
            self._wake_limited_teams({self._ledger.teams.payer(name) for name in self._eased_namespaces})
            self._wake_for_hosts()
        except Exception as error:
            report(Source.DECISION, Subject(), error)
            # Each decision then fails, or not, by itself.
            self._queue.wake(self._table)
        self._changed_hosts.clear()
        self._freed_hosts.clear()
        self._moved_pods.clear()
        self._eased_namespaces.clear()
        self._changed_gangs.clear()

    def _forget(self, equivalence_class: EquivalenceClass) -> None:
        self._affinity.remove(equivalence_class)
        near_limit = self._near_limit.get(equivalence_class.namespace, {})
        near_limit.pop(equivalence_class, None)
        if not near_limit:
            self._near_limit.pop(equivalence_class.namespace, None)

    def _may_wait_for_its_team(self, unschedulable: Unschedulable) -> bool:
        # A refusal does not say what stopped each member of a gang, or a search for victims.
        is_waiting_gang = unschedulable.gang and not unschedulable.nominated
        if is_waiting_gang or unschedulable.behind or unschedulable.preempts_below > self._lowest_priority():
            return True
        return not ABOUT_THE_TEAM.isdisjoint(unschedulable.refusal.reasons)

    def _lowest_priority(self) -> float:
        return min(self._ledger.tally.priorities, default=math.inf)

    def _is_near_limit(self, namespace: str, requests: Sequence[Request]) -> bool:
        """False only if the team could take all of these cards whole, and of any model."""
        teams = self._ledger.teams
        team = teams.payer(namespace)
        if any(must_stay_in_quota(teams, request) for request in requests):
            return True
        if not teams.restricts(team, self._ledger.now):
            return False
        cards = sum(card_request.count for request in requests for card_request in request.card_requests)
        if any(request.devices for request in requests):
            # Claims may take more than their summary.
            return True
        reservations = self._backfill.reservations
        for limit in limits_of(teams, team):
            reserved = sum(one.micro_gpus for one in reservations if limit.team in teams.tree.line(one.team))
            if sum(self._ledger.held_by(limit.team).values()) + reserved + cards * MICRO > limit.micro:
                return True
        return False

    def _minds_other_pods(self, request: Request) -> bool:
        pod_info = request.pod_info
        if pod_info is None:
            return False
        has_own = (
            request.needs or request.spreads or pod_info.repels or pod_info.ports or pod_info.volume_claims
        )
        return bool(has_own or self._repelled_by(pod_info))

    def _minds_host(self, request: Request) -> bool:
        pod_info = request.pod_info
        if pod_info is None:
            return False
        terms = (*pod_info.repels, *self._repelled_by(pod_info))
        return bool(pod_info.ports) or any(term.topology_key == HOSTNAME for term in terms)

    def _repelled_by(self, pod_info: PodInfo) -> TermsAbout:
        return self._ledger.terms_about(TermKind.REPELS, pod_info, self._engine.listers.namespace_labels)

    def _on_teams(self) -> None:
        self.changes += 1
        table = self._table
        has_quotas = self._ledger.teams.tree.has_quotas
        self._queue.wake(one for one in table if has_quotas or self._may_wait_for_its_team(table[one]))

    def _note(self, change: Change) -> None:
        host, old, new = change
        host_changed = bool(host) and old is None and new is None
        # A new hold may be the parent that running claims were waiting to be charged to.
        room_freed = old is not None or (new is not None and not new.running)
        if host_changed or room_freed:
            self.changes += 1
        if not self._table:
            return
        if (eased_namespace := _namespace_that_holds_less(old, new)) is not None:
            self._eased_namespaces.add(eased_namespace)
        if host_changed:
            self._changed_hosts.add(host)
        elif room_freed:
            self._freed_hosts.add(host)
        before = old.pod_info if old else None
        after = new.pod_info if new else None
        if before == after:
            return
        if before and before.gang:
            self._changed_gangs.add(before.gang)
        if before and self._affinity.watched:
            self._moved_pods.add((before, True))
        if after and self._affinity.watched:
            self._moved_pods.add((after, False))

    def _wake_for_pods(self) -> None:
        # A node's labels decide which pods are near each other, far beyond that node.
        if self._changed_hosts:
            self._queue.wake(self._affinity.watched)
        for pod_info, has_gone in self._moved_pods:
            self._queue.wake(self._affinity.helped_by(pod_info, has_gone=has_gone))
        if self._affinity.watched and 0 < len(self._freed_hosts) <= _MOST_HOSTS:
            self._freed_hosts.update(
                [twin for host in self._freed_hosts for twin in self._same_hostname(host)]
            )

    def _same_hostname(self, host: str) -> list[str]:
        """The hosts with the same host name label, which Kubernetes does not make unique."""
        host_state = self._ledger.host_state(host)
        codes = self._engine.listers.columns.domains(self._ledger, HOSTNAME).codes
        if host_state is None or not codes[host_state.row]:
            return []
        rows = (codes == codes[host_state.row]).nonzero()[0].tolist()
        return [self._ledger.at(row).host.name for row in rows]

    def _wake_limited_teams(self, eased: set[str]) -> None:
        if not self._near_limit:
            return
        teams = self._ledger.teams
        # The limit or the quota of a team above holds back all that is below it.
        above = {team for one in eased for team in teams.tree.line(one)[1:]}
        allowances = {team: teams.allowance(team) for team in above}
        bounding = {team for team, one in allowances.items() if one.quota or one.restricts(self._ledger.now)}
        for namespace in sorted({name for team in eased | bounding for name in teams.namespaces_under(team)}):
            self._queue.wake(self._near_limit.get(namespace, ()))

    def _wake_preemptors(self) -> None:
        self._queue.wake(self._table.where(self._preemptors()))

    def _preemptors(self) -> Mask:
        lowest = self._lowest_priority()
        columns = self._table.columns
        return np.asarray(columns["wants_room"] & (columns["preempts_below"] > lowest))

    def _wake_for_hosts(self) -> None:
        hosts = self._changed_hosts | self._freed_hosts
        if not hosts:
            return
        # A gang goes whole, so the end of a member that could not be evicted frees the others, on any host.
        of_gangs = self._hosts_of_changed_gangs()
        if len(hosts | of_gangs | self._table.offers.keys()) > _MOST_HOSTS:
            self._wake_preemptors()
            of_gangs.clear()
        if self._changed_hosts:
            self._backfill.reconsider_all()
            # A gang may have been too large for the fleet, or have become so.
            self._queue.wake(self._table.where(self._table.columns["is_waiting_gang"]))
        if len(hosts | self._table.offers.keys()) > _MOST_HOSTS:
            self._queue.wake(one for one in self._table if not self._table[one].nominated)
            self.freed_room.withdraw_offers()
            return
        for name in sorted(hosts):
            host_state = self._ledger.host_state(name)
            if host_state and host_state.known:
                self._wake_owners_of_slots(host_state)
                self._backfill.note_freed(host_state)
                self.freed_room.offer(host_state)
        for name in sorted(of_gangs - hosts):
            host_state = self._ledger.host_state(name)
            if host_state and host_state.known:
                self.freed_room.offer(host_state)

    def _hosts_of_changed_gangs(self) -> set[str]:
        """Empty if nothing that waits could preempt."""
        if not self._preemptors().any():
            return set()
        members = (
            member for gang in self._changed_gangs for member in self._ledger.tally.gangs.get(gang, ())
        )
        return {claim.host for member in members if (claim := self._ledger.claim(member))}

    def _wake_owners_of_slots(self, host_state: HostState) -> None:
        if not host_state.has_holds:
            return
        ledger = self._ledger
        claims = host_state.claims.values()
        begun = {claim.slot_group for claim in claims if claim.slot_group and claim.window.covers(ledger.now)}
        for slot_group in begun:
            for one in self._table.in_namespaces(ledger.teams.namespaces(team_of_slot_group(slot_group))):
                unschedulable = self._table[one]
                slot_groups = (slot_group_for(ledger, request) for request in unschedulable.requests)
                if not unschedulable.nominated and slot_group in slot_groups:
                    self._queue.wake([one])


def _namespace_that_holds_less(old: Claim | None, new: Claim | None) -> str | None:
    if old is None or not (old.pod_info or old.devices) or (new is not None and new.amounts == old.amounts):
        return None
    return old.owner.namespace
