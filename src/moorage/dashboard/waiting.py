"""The list of waiting work, with the longest wait first."""

from collections import Counter, defaultdict

import msgspec

from moorage.api.k8s.pods import Pod
from moorage.dashboard.pages import LONGEST_TEXT, Page, Query, mentions, page, team_words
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


def waiting_view(runtime: Runtime, index: WaitingIndex, query: Query, scope: Scope) -> Steps[WaitingView]:
    """Pods are put in a list for each second, which leaves little to sort."""
    audience = scope.audience
    pods = list(runtime.unbound.values()) if audience.is_everyone else index.pods(audience.namespaces)
    others = len(runtime.unbound) - len(pods)

    words = query.words
    reasons = Counter[str]()
    by_second = defaultdict[float, list[Pod]](list)
    for pod in pods:
        if not words or mentions(_text(runtime, pod, scope), words):
            reasons[why_waiting(pod)[0]] += 1
            by_second[created_at(pod)].append(pod)
        yield

    speakers = []
    members = Counter[str]()
    for second in sorted(by_second):
        for pod in by_second[second]:
            gang = runtime.gang_of(pod)
            members[gang] += 1
            if not gang or members[gang] == 1:
                speakers.append(pod)
            yield

    def row(pod: Pod) -> WaitingRow:
        gang = runtime.gang_of(pod)
        reason, message = why_waiting(pod)
        shown = audience.conceal(message)[:LONGEST_TEXT]
        return WaitingRow(
            gang or pod.key, pod.key, members[gang] if gang else 0, reason, shown, created_at(pod)
        )

    return WaitingView(page(speakers, query.waiting, _PAGE, row), reasons.most_common(), others)


def _text(runtime: Runtime, pod: Pod, scope: Scope) -> str:
    """A search looks only through what its viewer may read, or a hit would confirm a name."""
    teams = runtime.ledger.teams
    reason, message = why_waiting(pod)
    team = team_words(teams, teams.payer(pod.metadata.namespace), scope)
    return f"{pod.key} {runtime.gang_of(pod)} {team} {reason} {scope.audience.conceal(message)}".casefold()
