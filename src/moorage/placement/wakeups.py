"""Which parked work a change could help. Waking too much wastes a decision; too little strands a pod."""

from collections.abc import Iterator

from moorage.ledger.account import Account
from moorage.ledger.amounts import CPU, MEMORY, NO_SHARE
from moorage.ledger.book import Change, Ledger
from moorage.ledger.claims import Tenant
from moorage.placement.berths import berth_for
from moorage.placement.engine import Engine
from moorage.placement.node_rules import suits
from moorage.placement.queue import Cohort, Parked, Queue
from moorage.placement.reasons import Objection, Reason
from moorage.placement.requests import Request
from moorage.placement.room import fit

# With more hosts changed than this, one decision per cohort is cheaper than a look at each host.
_MOST_HOSTS = 16
_ABOUT_OTHER_PODS = frozenset(
    {
        Reason.HOST_PORT,
        Reason.POD_AFFINITY,
        Reason.POD_ANTI_AFFINITY,
        Reason.TOPOLOGY_SPREAD,
        Reason.VOLUME_IN_USE,
    }
)


class Wakeups:
    """Gathers the ledger's changes while anything is parked, to be looked at together."""

    def __init__(self, ledger: Ledger, engine: Engine, queue: Queue) -> None:
        self._ledger, self._engine, self._queue = ledger, engine, queue
        self._reshaped: set[str] = set()
        self._freed: set[str] = set()
        self._moved: set[Tenant] = set()
        self._social: set[Cohort] = set()
        ledger.listeners.append(self._note)

    @property
    def pending(self) -> bool:
        return bool(self._reshaped or self._freed or self._moved)

    def parked(self, cohort: Cohort) -> None:
        if not _ABOUT_OTHER_PODS.isdisjoint(self._queue.parked[cohort].refusal.reasons):
            self._social.add(cohort)

    def _note(self, change: Change) -> None:
        if not self._queue.parked:
            return
        host, old, new = change
        if old is None and new is None:
            self._reshaped.add(host)
        elif old is not None or (new and not new.running):
            # A new hold may be the parent that running claims were waiting to be charged to.
            self._freed.add(host)
        before, after = old and old.tenant, new and new.tenant
        if self._social and before != after:
            self._moved.update(tenant for tenant in (before, after) if tenant)

    def apply(self) -> None:
        queue = self._queue
        self._social &= queue.parked.keys()
        if self._reshaped:
            # A node's labels decide which pods are near each other, far beyond that node.
            queue.wake(self._social)
        queue.wake(c for c in self._social if any(self._concerns(t, c.request) for t in self._moved))
        if len(self._reshaped) + len(self._freed) > _MOST_HOSTS:
            reshaped = bool(self._reshaped)
            queue.wake(c for c, parked in queue.parked.items() if reshaped or parked.refusal.screened.any())
        else:
            for name in self._reshaped | self._freed:
                if (account := self._ledger.account(name)) and account.known:
                    queue.wake(self._helped_by(account, reshaped=name in self._reshaped))
        self._reshaped.clear()
        self._freed.clear()
        self._moved.clear()

    def _concerns(self, tenant: Tenant, request: Request) -> bool:
        own, labels = request.tenant, self._engine.around.namespace_labels
        if own is None:
            return False
        terms = (*request.needs, *own.repels, *(spread.term for spread in request.spreads))
        return (
            bool(own.ports and tenant.ports)
            or any(key in own.volume_claims for key in tenant.volume_claims)
            or any(term.selects(tenant, labels) for term in terms)
            or any(term.selects(own, labels) for term in tenant.repels)
        )

    def _helped_by(self, account: Account, *, reshaped: bool) -> Iterator[Cohort]:
        # The least that is in any request's way, so that these few comparisons never reject wrongly.
        host, row, used = account.host, account.row, account.permanent()
        cpu, memory = (max(host.resources.get(r, 0) - used.resources.get(r, 0), 0) for r in (CPU, MEMORY))
        free = [card.memory_mib - used.cards.get(card.id, NO_SHARE).memory_mib for card in host.cards]
        free = [2**62, *sorted((mib for mib in free if mib > 0), reverse=True)]

        carved = any(card.profiles for card in host.cards)
        now = self._ledger.now
        holds = account.claims.values() if account.has_holds else ()
        berths = {hold.berth for hold in holds if hold.berth and hold.window.covers(now)}

        def could_fit(parked: Parked) -> bool:
            shape, screened = parked.shape, parked.refusal.screened
            ask = shape.demand.ask
            roomy = shape.cpu <= cpu and shape.memory <= memory and ask.count < len(free)
            return roomy and ask.memory_mib <= free[ask.count] and (row >= len(screened) or screened[row])

        for cohort, parked in self._queue.parked.items():
            if reshaped:
                # The host may pass the screens now, and have room only later.
                parked.refusal.screened[row : row + 1] = True
            if berths and berth_for(self._ledger, cohort.request) in berths:
                yield cohort
            elif (carved or could_fit(parked)) and suits(host, cohort.request):
                scene = self._engine.scene(self._ledger, cohort.request)
                if not isinstance(fit(scene, account), Objection):
                    yield cohort
