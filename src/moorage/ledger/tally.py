"""Running totals over the pods' claims and the fleet's cards, so that nothing has to walk them all."""

from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

from msgspec.structs import replace

from moorage.ledger.allowances import MICRO
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, Amounts
from moorage.ledger.claims import Claim
from moorage.ledger.hosts import Card, Host
from moorage.ledger.team_tree import TeamTree
from moorage.ledger.teams import Teams

K = TypeVar("K")


def micro_gpus(host: Host, amounts: Amounts) -> Iterator[tuple[str, int]]:
    """The model and the part held of each card. A card that the host does not list counts whole."""
    if without_ids := amounts.resources.get(CARDS_WITHOUT_IDS):
        yield host.cards[0].model if host.cards else "", without_ids * MICRO
    for card_id, share in amounts.cards.items():
        for card in host.cards:
            if card.id == card_id:
                yield card.model, int(card.fraction(share) * MICRO)
                break
        else:
            yield "", MICRO


def by_model(host: Host, amounts: Amounts) -> dict[str, int]:
    total: dict[str, int] = {}
    for model, micro in micro_gpus(host, amounts):
        total[model] = total.get(model, 0) + micro
    return total


class TeamTotals:
    """Millionths of a GPU by model, for each holder and for each team above it.

    `line_of` gives the teams that a holder counts for. The sums are made again when the tree has changed.
    """

    def __init__(self, teams: Teams, line_of: Callable[[str], tuple[str, ...]]) -> None:
        self.by_holder: dict[str, dict[str, int]] = {}
        self._teams = teams
        self._line_of = line_of
        self._by_team: dict[str, dict[str, int]] = {}
        self._summed_for: TeamTree | None = None

    def add(self, holder: str, amounts: Mapping[str, int], sign: int = 1) -> None:
        _add_all(self.by_holder, holder, amounts, sign)
        if self._summed_for is not None and self._summed_for is self._teams.tree:
            for team in self._line_of(holder):
                _add_all(self._by_team, team, amounts, sign)

    def of(self, team: str) -> Mapping[str, int]:
        """With all the teams below it."""
        if self._summed_for is not self._teams.tree:
            self._summed_for = self._teams.tree
            self._by_team = {}
            for holder, amounts in self.by_holder.items():
                for above in self._line_of(holder):
                    _add_all(self._by_team, above, amounts, 1)
        return self._by_team.get(team) or {}


class PodTotals:
    """The holders of its totals are namespaces."""

    def __init__(self, teams: Teams) -> None:
        self.held = TeamTotals(teams, teams.line_of)
        """What pods hold, and what is kept for those that preempt."""
        self.terminating = TeamTotals(teams, teams.line_of)
        """The part of that which is held by pods that are being deleted."""
        self.guaranteed = TeamTotals(teams, teams.line_of)
        """The part which is held, outside slots, by pods that are labelled not preemptible."""
        self.running: dict[str, int] = {}
        """By namespace: what pods hold."""
        self.priorities: dict[int, int] = {}
        self.gpu_priorities: dict[str, dict[int, int]] = {}
        """By namespace, of the pods that hold cards."""
        self.priorities_without_cards: dict[int, int] = {}
        self.terminating_pods: set[str] = set()
        self.gangs: dict[str, set[str]] = {}
        self.unused_resource_claims: dict[str, dict[str, int]] = {}
        """By namespace, the ids of the ledger's claims for ResourceClaims that no pod is charged for."""

    def count(self, host: Host, claim: Claim, sign: int) -> None:
        pod_info = claim.pod_info
        if pod_info is None:
            if claim.devices:
                self._count_unused_resource_claim(host, claim, sign)
            return
        _add(self.priorities, claim.priority, sign)
        if pod_info.terminating:
            (self.terminating_pods.add if sign > 0 else self.terminating_pods.discard)(claim.id)
        if pod_info.gang and claim.running:
            members = self.gangs.setdefault(pod_info.gang, set())
            (members.add if sign > 0 else members.discard)(claim.id)
            if not members:
                del self.gangs[pod_info.gang]
        gpus = by_model(host, claim.amounts)
        if not gpus:
            _add(self.priorities_without_cards, claim.priority, sign)
            return
        namespace = pod_info.namespace
        self.held.add(namespace, gpus, sign)
        _add_all(self.gpu_priorities, namespace, {claim.priority: 1}, sign)
        if claim.running:
            _add(self.running, namespace, sign * sum(gpus.values()))
        if pod_info.terminating:
            self.terminating.add(namespace, gpus, sign)
        elif pod_info.guaranteed and not claim.parent:
            self.guaranteed.add(namespace, gpus, sign)

    def _count_unused_resource_claim(self, host: Host, claim: Claim, sign: int) -> None:
        """Nobody else can have its cards, so they count for its team although no pod runs on them."""
        namespace = claim.owner.namespace
        gpus = by_model(host, claim.amounts)
        _add_all(self.unused_resource_claims, namespace, {claim.id: 1}, sign)
        self.held.add(namespace, gpus, sign)
        _add(self.running, namespace, sign * sum(gpus.values()))


class CardTotals:
    """The fleet's cards that work."""

    def __init__(self) -> None:
        self.by_type: dict[Card, int] = {}
        """How many are like each, but for their ids and places."""

    @property
    def micro(self) -> int:
        return MICRO * sum(self.by_type.values())

    def by_model(self) -> dict[str, int]:
        total: dict[str, int] = {}
        for card, count in self.by_type.items():
            _add(total, card.model, count * MICRO)
        return total

    def count(self, host: Host, sign: int) -> None:
        if host.card_fault:
            return
        for card in host.cards:
            if card.healthy and not card.cordoned:
                _add(self.by_type, replace(card, id="", index=0, numa=0), sign)


def _add(counts: dict[K, int], key: K, amount: int) -> None:
    if total := counts.get(key, 0) + amount:
        counts[key] = total
    else:
        counts.pop(key, None)


def _add_all(totals: dict[str, dict[K, int]], name: str, amounts: Mapping[K, int], sign: int) -> None:
    counts = totals.setdefault(name, {})
    for key, amount in amounts.items():
        _add(counts, key, sign * amount)
    if not counts:
        del totals[name]
