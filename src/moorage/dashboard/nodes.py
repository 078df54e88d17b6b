"""The list of nodes: which of them a viewer asks for."""

import bisect

from moorage.dashboard.cards import NodeView, holder_words, node_view
from moorage.dashboard.pages import Page, ViewQuery, mentions, natural_order, page
from moorage.dashboard.racks import Racks
from moorage.dashboard.scope import Scope
from moorage.ledger.card_states import CardState
from moorage.ledger.host_state import HostState
from moorage.placement.model.pausable import Steps
from moorage.runtime.card_statistics import HostCards
from moorage.runtime.runtime import Runtime

_PAGE = 16

_Entry = tuple[str, str]
"""A host's place in the order, and its name."""


class NodeList:
    def __init__(self, runtime: Runtime, racks: Racks) -> None:
        self._ledger = runtime.ledger
        self._hosts = runtime.card_statistics.hosts
        self._racks = racks
        self._in_order = sorted(_entry(host.name) for host in self._hosts.values())
        self._texts: dict[int, tuple[int, str]] = {}
        """By the ledger's row: a generation, and all that an administrator's search looks through."""
        runtime.card_statistics.listeners.append(self._on_host)
        self._ledger.teams.listeners.append(self._texts.clear)

    def page(self, query: ViewQuery, scope: Scope) -> Steps[Page[NodeView]]:
        entries = self._in_order if scope.audience.is_everyone else (yield from self._held_by(scope))
        if query.words or query.state or query.model or query.rack:
            entries = yield from self._matching(list(entries), query, scope)
        names = page(entries, query.nodes, _PAGE, lambda entry: entry[1])
        rows = []
        for name in names.rows:
            if host_state := self._ledger.host_state(name):
                rows.append(node_view(self._ledger, host_state, query.words, scope))
            yield
        return Page(names.total, names.number, names.size, rows)

    def _on_host(self, old: HostCards | None, new: HostCards | None) -> None:
        if old and new and old.name == new.name:
            return
        if old:
            del self._in_order[bisect.bisect_left(self._in_order, _entry(old.name))]
        if new:
            bisect.insort(self._in_order, _entry(new.name))

    def _held_by(self, scope: Scope) -> Steps[list[_Entry]]:
        """The nodes on which the team holds or has booked a card."""
        claims = [claim for team in scope.audience.teams for claim in self._ledger.claims_of(team)]
        if not self._ledger.teams.namespaces(scope.team):
            # A namespace that is in two teams is in neither's.
            claims += self._ledger.pods_in(scope.audience.namespaces)
        entries: dict[str, _Entry] = {}
        for claim in claims:
            if claim.amounts.card_count and claim.host not in entries:
                entries[claim.host] = _entry(claim.host)
            yield
        return sorted(entries.values())

    def _matching(self, entries: list[_Entry], query: ViewQuery, scope: Scope) -> Steps[list[_Entry]]:
        words = query.words
        found = []
        for entry in entries:
            host_state = self._ledger.host_state(entry[1])
            if (
                host_state
                and self._passes_filters(host_state, query)
                and (not words or mentions(self._text(host_state, scope), words))
            ):
                found.append(entry)
            yield
        return found

    def _passes_filters(self, host_state: HostState, query: ViewQuery) -> bool:
        host = self._hosts.get(host_state.row)
        if host is None or (query.rack and not self._racks.contains(query.rack, host)):
            return False
        if not (query.model or query.state):
            return True
        if not host.by_model:
            # Its cards cannot be read, and so are in no sum.
            return query.state is CardState.BROKEN and not query.model
        counts = (count for model, count in host.by_model.items() if query.model in ("", model))
        return any(query.state is None or getattr(count.split, query.state) for count in counts)

    def _text(self, host_state: HostState, scope: Scope) -> str:
        if not scope.audience.is_everyone:
            return self._read_text(host_state, scope)
        row = host_state.row
        if row not in self._texts or self._texts[row][0] != host_state.generation:
            self._texts[row] = host_state.generation, self._read_text(host_state, scope)
        return self._texts[row][1]

    def _read_text(self, host_state: HostState, scope: Scope) -> str:
        host = host_state.host
        parts = [host.name, *{card.model for card in host.cards}, *(card.id for card in host.cards)]
        for claim in host_state.claims.values():
            if claim.amounts.card_count:
                parts.append(holder_words(self._ledger, claim, scope))
        return " ".join(parts).casefold()


def _entry(name: str) -> _Entry:
    return natural_order(name), name
