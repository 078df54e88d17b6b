"""Which parked work a change could help. Waking too much wastes a decision; too little strands a pod."""

from collections.abc import Callable, Hashable
from functools import cache

from msgspec.structs import replace

from moorage.ledger.account import Account
from moorage.ledger.amounts import CPU, MEMORY, NO_SHARE, Amounts
from moorage.ledger.book import Change, Ledger
from moorage.ledger.claims import Tenant
from moorage.placement.backfill import Earmarks
from moorage.placement.berths import berth_for
from moorage.placement.columns import Recent
from moorage.placement.engine import Engine
from moorage.placement.kept import NOTHING_KEPT, Kept
from moorage.placement.neighbours import concerns
from moorage.placement.node_rules import suits
from moorage.placement.queue import Cohort, Parked, Queue, Waiting
from moorage.placement.reasons import ABOUT_OTHER_PODS, ABOUT_THE_TEAM, Objection, Reason
from moorage.placement.requests import Request
from moorage.placement.room import fit
from moorage.placement.shapes import Shape
from moorage.placement.table import Above

# With more hosts changed than this, one decision per cohort is cheaper than a look at each host.
_MOST_HOSTS = 16
_MOST_ANSWERS = 1024


class Wakeups:
    """Gathers the ledger's changes while anything is parked, to be looked at together."""

    def __init__(self, ledger: Ledger, engine: Engine, queue: Queue, earmarks: Earmarks) -> None:
        self.changes = 0
        """Counts the changes that could help anything, parked or not."""
        self._ledger, self._engine, self._queue = ledger, engine, queue
        self._earmarks, self._answers = earmarks, Recent[bool](_MOST_ANSWERS)
        queue.confirm = self._has_room
        self._reshaped: set[str] = set()
        self._freed: set[str] = set()
        self._moved: set[Tenant] = set()
        self._eased: set[str] = set()
        self._social: set[Cohort] = set()
        ledger.listeners.append(self._note)
        ledger.teams.listeners.append(self._on_teams)

    @property
    def pending(self) -> bool:
        return bool(self._reshaped or self._freed or self._moved)

    def parked(
        self,
        cohort: Cohort,
        *,
        gang: bool = False,
        nominated: bool = False,
        above: int | None = None,
        behind: bool = False,
    ) -> None:
        parked = self._queue.parked[cohort]
        parked.gang, parked.nominated, parked.above, parked.behind = gang, nominated, above, behind
        if (gang and not nominated) or not ABOUT_OTHER_PODS.isdisjoint(parked.refusal.reasons):
            self._social.add(cohort)

    def earmarks_eased(self, hosts: set[str]) -> None:
        self._freed |= hosts
        self._wake(lambda _, p: p.behind and (p.gang or Reason.TEAM_LIMIT in p.refusal.reasons))

    def victims_eased(self) -> None:
        self.changes += 1
        lowest = min(self._ledger.tally.priorities, default=2**63)
        self._wake(lambda _, parked: parked.above is not None and parked.above > lowest)

    def _on_teams(self) -> None:
        self.changes += 1
        self._queue.shares_fell()
        self._wake(lambda _, parked: parked.behind or not ABOUT_THE_TEAM.isdisjoint(parked.refusal.reasons))

    def _note(self, change: Change) -> None:
        host, old, new = change
        # A new hold may be the parent that running claims were waiting to be charged to.
        reshaped, freed = (
            bool(host) and old is None and new is None,
            old is not None or (new and not new.running),
        )
        self.changes += bool(reshaped or freed)
        if old and old.tenant and (new is None or new.amounts != old.amounts):
            self._queue.shares_fell()
            if self._queue.parked:
                self._eased.add(old.tenant.namespace)
        if not self._queue.parked:
            return
        if reshaped or freed:
            (self._reshaped if reshaped else self._freed).add(host)
        before, after = old and old.tenant, new and new.tenant
        if self._social and before != after:
            self._moved.update(tenant for tenant in (before, after) if tenant)

    def apply(self) -> None:
        queue, labels, teams = self._queue, self._engine.around.namespace_labels, self._ledger.teams
        self._social &= queue.parked.keys()
        if self._reshaped:
            # A node's labels decide which pods are near each other, far beyond that node.
            queue.wake(self._social)
        queue.wake(c for c in self._social if any(concerns(t, c.request, labels) for t in self._moved))
        if self._reshaped or self._freed:
            # A gang's members differ, and its plan begins with a quick look at whether they could all fit.
            self._wake(lambda _, parked: parked.gang and not parked.nominated)
        if eased := {teams.find(namespace) for namespace in self._eased}:
            self._wake(
                lambda cohort, parked: (
                    (parked.behind or not ABOUT_THE_TEAM.isdisjoint(parked.refusal.reasons))
                    and teams.allowance(team := teams.find(cohort.namespace) or "").restricts(
                        self._ledger.now
                    )
                    and team in eased
                )
            )
        if len(self._reshaped) + len(self._freed) > _MOST_HOSTS:
            reshaped = bool(self._reshaped)
            self._wake(lambda _, p: not p.nominated and (reshaped or bool(p.refusal.screened.any())))
        else:
            for name in self._reshaped | self._freed:
                if (account := self._ledger.account(name)) and account.known:
                    self._look_at(account, reshaped=name in self._reshaped)
        for noted in (self._reshaped, self._freed, self._moved, self._eased):
            noted.clear()

    def _wake(self, wanted: Callable[[Cohort, Parked], bool]) -> None:
        self._queue.wake(cohort for cohort, parked in self._queue.parked.items() if wanted(cohort, parked))

    def _look_at(self, account: Account, *, reshaped: bool) -> None:
        queue, host, row, now = self._queue, account.host, account.row, self._ledger.now
        carved = any(card.profiles for card in host.cards)
        holds = account.claims.values() if account.has_holds else ()
        berths = {hold.berth for hold in holds if hold.berth and hold.window.covers(now)}
        lowest = min((claim.priority for claim in account.claims.values() if claim.tenant), default=2**63)
        # The least that is in any request's way, so that these few comparisons never reject wrongly.
        could_fit = _rough_fit(account, account.permanent())
        could_preempt = cache(lambda priority: _rough_fit(account, Above(priority).used(account, now)))

        for cohort, parked in list(queue.parked.items()):
            screened = parked.refusal.screened
            if reshaped:
                # The host may pass the screens now, and have room only later.
                screened[row : row + 1] = True
            if parked.gang:
                continue
            if berths and not parked.nominated and berth_for(self._ledger, cohort.request) in berths:
                queue.wake([cohort])
            elif _held_back(parked) or not (carved or row >= len(screened) or screened[row]):
                continue
            elif parked.above is not None and parked.above > lowest:
                if (carved or could_preempt(parked.above)(parked.shape)) and suits(host, cohort.request):
                    queue.wake([cohort])
            elif carved or could_fit(parked.shape):
                queue.hint(cohort, host.name)

    def _has_room(self, waiting: Waiting, parked: Parked) -> bool:
        """Whether a hinted host has room now. Requests that differ only in their labels share an answer."""
        ledger, r = self._ledger, waiting.request
        for account in filter(None, map(ledger.account, parked.hints)):
            size = (account.stamp, r.resources, r.asks, r.rules, r.evictable, account.has_holds and r.seconds)
            if not (self._fits(size, account, r, NOTHING_KEPT) and suits(account.host, r)):
                continue
            # It is told why once, and must be woken when the earmark goes.
            told = parked.behind and Reason.KEPT in parked.refusal.reasons
            kept = self._earmarks.kept_from(waiting).against(r.window(ledger.now)) if told else NOTHING_KEPT
            if self._fits((*size, kept.key) if kept.earmarks else size, account, r, kept):
                return True
        return False

    def _fits(self, key: Hashable, account: Account, request: Request, kept: Kept) -> bool:
        if (known := self._answers.get(key)) is None:
            # Limits and quotas are left out: they are the namespace's, and change without the host.
            scene = self._engine.scene(self._ledger, replace(request, tenant=None), kept=kept)
            known = self._answers.put(key, not isinstance(fit(scene, account), Objection))
        return known


def _held_back(parked: Parked) -> bool:
    """Whether it waits for its team or its quota, and not for room."""
    refusal = parked.refusal
    return bool(refusal.note and refusal.reason in ABOUT_THE_TEAM) or set(refusal.reasons) == {Reason.QUOTA}


def _rough_fit(account: Account, used: Amounts) -> Callable[[Shape], bool]:
    host = account.host
    cpu, memory = (max(host.resources.get(r, 0) - used.resources.get(r, 0), 0) for r in (CPU, MEMORY))
    free = [card.memory_mib - used.cards.get(card.id, NO_SHARE).memory_mib for card in host.cards]
    free = [2**62, *sorted((mib for mib in free if mib > 0), reverse=True)]

    def could_fit(shape: Shape) -> bool:
        ask = shape.demand.ask
        roomy = shape.cpu <= cpu and shape.memory <= memory and ask.count < len(free)
        return roomy and ask.memory_mib <= free[ask.count]

    return could_fit
