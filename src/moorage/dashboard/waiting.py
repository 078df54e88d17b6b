"""The list of waiting work, with the longest wait first."""

import heapq
import itertools
from collections import Counter, defaultdict
from typing import NamedTuple

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.dashboard.pages import LONGEST_TEXT, Page, ViewQuery, mentions, page_number, team_words
from moorage.dashboard.scope import Scope
from moorage.dashboard.waiting_index import WaitingIndex, created_at
from moorage.placement.model.pausable import Steps
from moorage.runtime.runtime import Runtime
from moorage.runtime.unbound import why_waiting

_PAGE = 5


class WaitingRow(msgspec.Struct):
    """A pod, or the members of one gang, for which the oldest speaks."""

    name: str
    pod: str
    members: int
    """0 for a pod that is in no gang."""
    reason: str
    message: str
    since: float


class WaitingView(msgspec.Struct):
    page: Page[WaitingRow]
    reasons: list[tuple[str, int]]
    """How many pods wait for each reason."""
    others: int
    """How many pods of other teams wait."""


class _Work(NamedTuple):
    since: float
    pod: Pod
    gang: str


class _Listing(NamedTuple):
    """Of one namespace."""

    work: list[_Work]
    """Oldest first, with one entry for each gang."""
    members: Counter[str]
    """By gang."""
    reasons: Counter[str]


class WaitingList:
    """A namespace is listed again only if its pods have changed, or for a search."""

    def __init__(self, runtime: Runtime, index: WaitingIndex) -> None:
        self._runtime = runtime
        self._index = index
        self._listings: dict[str, tuple[int, _Listing]] = {}
        """By namespace, each with the index's version of it."""

    def view(self, query: ViewQuery, scope: Scope) -> Steps[WaitingView]:
        for gone in self._listings.keys() - set(self._index.namespaces):
            del self._listings[gone]
        namespaces = list(filter(scope.audience.sees, self._index.namespaces))
        others = len(self._runtime.unbound) - self._index.count(namespaces)

        listings = {}
        reasons = Counter[str]()
        for namespace in namespaces:
            listings[namespace] = yield from self._listing(namespace, query.words, scope)
            reasons.update(listings[namespace].reasons)
            yield

        total = sum(len(listing.work) for listing in listings.values())
        number = page_number(total, query.waiting, _PAGE)
        in_order = heapq.merge(*(listing.work for listing in listings.values()), key=lambda work: work.since)
        rows = [
            _row(work, listings[work.pod.metadata.namespace], scope)
            for work in itertools.islice(in_order, number * _PAGE, (number + 1) * _PAGE)
        ]
        return WaitingView(Page(total, number, _PAGE, rows), reasons.most_common(), others)

    def _listing(self, namespace: str, words: list[str], scope: Scope) -> Steps[_Listing]:
        if words:
            return (yield from self._list(namespace, words, scope))
        version = self._index.version(namespace)
        if namespace not in self._listings or self._listings[namespace][0] != version:
            self._listings[namespace] = version, (yield from self._list(namespace, words, scope))
        return self._listings[namespace][1]

    def _list(self, namespace: str, words: list[str], scope: Scope) -> Steps[_Listing]:
        """Pods are put in a list for each second, which leaves little to sort."""
        listing = _Listing([], Counter(), Counter())
        by_second = defaultdict[float, list[Pod]](list)
        for pod in self._index.pods([namespace]):
            if not words or mentions(_text(self._runtime, pod, scope), words):
                listing.reasons[why_waiting(pod)[0]] += 1
                by_second[created_at(pod)].append(pod)
            yield
        for second in sorted(by_second):
            for pod in by_second[second]:
                gang = self._runtime.gang_of(pod)
                if gang:
                    listing.members[gang] += 1
                if listing.members[gang] <= 1:
                    listing.work.append(_Work(second, pod, gang))
                yield
        return listing


def _row(work: _Work, listing: _Listing, scope: Scope) -> WaitingRow:
    reason, message = why_waiting(work.pod)
    return WaitingRow(
        name=work.gang or work.pod.key,
        pod=work.pod.key,
        members=listing.members[work.gang],
        reason=reason,
        message=scope.audience.conceal(message)[:LONGEST_TEXT],
        since=work.since,
    )


def _text(runtime: Runtime, pod: Pod, scope: Scope) -> str:
    """A search looks only through what its viewer may read, or a hit would confirm a name."""
    teams = runtime.ledger.teams
    reason, message = why_waiting(pod)
    team = team_words(teams, teams.payer(pod.metadata.namespace), scope)
    return f"{pod.key} {runtime.gang_of(pod)} {team} {reason} {scope.audience.conceal(message)}".casefold()
