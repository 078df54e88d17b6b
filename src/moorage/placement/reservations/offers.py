"""What one host can promise for a window, and the hold that takes it.

A hold is counted in *units*: a card each, whole or shared. A hold with no cards is one unit.
"""

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

import msgspec

from moorage.api.hami.vendors import NVIDIA
from moorage.api.k8s.pods import Toleration
from moorage.api.k8s.selectors import Selector
from moorage.api.models import is_model
from moorage.api.v1alpha1.topologies import WantedTopology
from moorage.ledger.amounts import CARDS_WITHOUT_IDS, CPU, MEMORY, NO_SHARE, PODS, Amounts, Share
from moorage.ledger.claims import ALWAYS, Claim, Owner, Preemptibility, Window
from moorage.ledger.host_state import HostState
from moorage.ledger.hosts import Card, Host
from moorage.ledger.ledger import LedgerView
from moorage.placement.model.requests import CardRequest, CardRules, Models, Request
from moorage.placement.plugins.card_choice import card_refusal
from moorage.placement.plugins.slot_groups import slot_group_name
from moorage.placement.reservations.settling import settled
from moorage.placement.sources.pods import slot_name

RESERVATION = "Reservation"
LEAST_SHARE = 0.75
"""DaemonSets take some of every node, so a unit makes do with this much of its share of CPU and memory."""


class SlotTerms(msgspec.Struct, frozen=True, gc=False):
    """What a slot must have wherever it is placed."""

    commitment: str = ""
    team: str = ""
    window: Window = ALWAYS
    card_request: CardRequest | None = None
    """Of one card."""
    model: str = ""
    per_node: int = 0
    """Units that must stay together on one host; 0 lets a slot be cut anywhere."""
    resources: tuple[tuple[str, int], ...] = ()
    """For each unit. CPU or memory that is not named is the host's share for that much of a card."""
    node_selector: Selector = ()
    tolerations: tuple[Toleration, ...] = ()
    topology: WantedTopology = WantedTopology()
    """For all the slots of its commitment together."""
    lent: bool = False
    notice: float = 0.0
    adopt: bool = True
    pipeline: str = ""
    priority: int = 0

    @property
    def whole(self) -> bool:
        """Whether a slot can only move in one piece."""
        return bool(self.per_node) or self.card_request is None

    def request(self) -> Request:
        start, end = self.window
        return Request(
            resources=self.resources,
            card_requests=(self.card_request,) if self.card_request else (),
            running=False,
            start=start,
            seconds=end - start,
            tolerations=self.tolerations,
            node_selector=self.node_selector,
        )

    def claim(self, claim_id: str, host: str, amounts: Amounts) -> Claim:
        return Claim(
            id=claim_id,
            owner=Owner(RESERVATION, "", slot_name(claim_id)),
            host=host,
            amounts=amounts,
            window=self.window,
            running=False,
            preemptibility=Preemptibility.MOVABLE,
            lent=self.lent,
            team=self.team,
            priority=self.priority,
            slot_group=slot_group_name(self.team, cards=self.card_request is not None),
            notice=self.notice,
            terms=self,
        )

    def share_of(self, card: Card) -> Share:
        assert self.card_request is not None
        # With none of the cores held, others could use them all up, and the card would take no more pods.
        return Share(self.card_request.memory_on(card), self.card_request.cores or min(card.cores, 1), 1)

    def fits(self, card: Card) -> bool:
        """Whether the card is of the model. One that is carved into MIG instances on demand never is."""
        if card.profiles is not None:
            return False
        return is_model(card.model, self.model) if self.model else card.vendor == NVIDIA.word


def units_of(claim: Claim) -> int:
    return claim.amounts.card_count or 1


class HostOffer(NamedTuple):
    units: int = 0
    """How many the host could hold, in as many slots as it takes; a multiple of `per_node`."""
    cards: tuple[int, ...] = ()
    """The indexes of the cards with room for a unit."""
    own: tuple[Claim, ...] = ()
    """The team's pods, which a slot may be put around."""


_NOTHING = HostOffer()


def offer(
    view: LedgerView, host_state: HostState, terms: SlotTerms, window: Window, namespaces: frozenset[str]
) -> HostOffer:
    host, now = host_state.host, view.now
    if host_state.block(window.within(Window(now)), now, wants_cards=terms.card_request is not None):
        return _NOTHING
    if terms.card_request is None:
        used = host_state.promised(window, now)
        return HostOffer(int(_affordable(host, terms, None, used) >= 1))
    fitting = [index for index, card in enumerate(host.cards) if terms.fits(card)]
    if host.card_fault or len(fitting) < (terms.per_node or 1):
        return _NOTHING
    own = tuple(
        claim
        for claim in host_state.claims.values()
        if claim.owner.namespace in namespaces
        and claim.pod_info
        and claim.amounts.card_count
        and (terms.adopt or claim.preemptibility is not Preemptibility.FIXED or not claim.running)
    )
    used = host_state.peak(_without(host_state, own), window, now)
    use = host_state.card_use(used)
    copies = {index: count for index in fitting if (count := _copies(host, index, use[index], terms))}
    if not copies:
        return _NOTHING
    units = min(sum(copies.values()), _affordable(host, terms, host.cards[min(copies)], used))
    if group := terms.per_node:
        # A group's units are on distinct cards.
        groups = units // group
        while groups and sum(min(count, groups) for count in copies.values()) < groups * group:
            groups -= 1
        units = groups * group
    return HostOffer(units, tuple(copies), own)


def _without(host_state: HostState, gone: Iterable[Claim]) -> Iterable[Claim]:
    ids = {claim.id for claim in gone}
    return (
        [claim for claim in host_state.claims.values() if claim.id not in ids]
        if ids
        else host_state.claims.values()
    )


@lru_cache(maxsize=64)
def _rules(vendor: str) -> CardRules:
    return CardRules(Models(vendor=vendor))


def _copies(host: Host, index: int, used: Share, terms: SlotTerms) -> int:
    card, card_request = host.cards[index], terms.card_request
    if card_request is None or card_refusal(
        card, used, card_request, _rules(card.vendor), counted=host.counted
    ):
        return 0
    if card_request.cores == 100:
        return 1
    free, share = card.whole.plus(used, -1), terms.share_of(card)
    return min(left // need for left, need in zip(free, share, strict=True) if need)


def _needs(host: Host, terms: SlotTerms, card: Card | None) -> dict[str, tuple[int, int]]:
    """The least and the most that one unit holds of each resource."""
    needs = {PODS: (1, 1)}
    if card:
        part = card.fraction(terms.share_of(card)) / len(host.cards)
        for name, grain in ((CPU, 1), (MEMORY, 2**20)):
            most = int(host.resources.get(name, 0) * part) // grain * grain
            needs[name] = (int(most * LEAST_SHARE), most)
    return needs | {name: (value, value) for name, value in terms.resources}


def _affordable(host: Host, terms: SlotTerms, card: Card | None, used: Amounts) -> int:
    return min(
        max(host.resources.get(name, 0) - used.resources.get(name, 0), 0) // least
        for name, (least, _) in _needs(host, terms, card).items()
        if least
    )


def allocate_slot(
    view: LedgerView, host_state: HostState, terms: SlotTerms, offered: HostOffer, units: int, claim_id: str
) -> Claim | None:
    """A hold of `units` from an offer, or None if the team's own pods leave no room for that many."""
    host, now = host_state.host, view.now
    cards = [host.cards[index] for index in _best_cards(host_state, terms, offered, now)[:units]]
    held = Amounts({CARDS_WITHOUT_IDS: units}) if host.counted and cards else Amounts()
    held.cards = {} if host.counted else {card.id: terms.share_of(card) for card in cards}
    inside = [claim for claim in offered.own if claim.amounts.meets(held)]
    used = host_state.peak(_without(host_state, inside), terms.window, now)
    needs = _needs(host, terms, cards[0] if cards else None)
    free = {name: host.resources.get(name, 0) - used.resources.get(name, 0) for name in needs}
    if any(least and free[name] < least * units for name, (least, _) in needs.items()):
        return None
    generous = {name: min(most * units, free[name]) for name, (_, most) in needs.items()}
    for resources in (generous, {name: least * units for name, (least, _) in needs.items()}):
        amounts = Amounts(
            held.resources | {k: value for k, value in resources.items() if value > 0}, held.cards
        )
        claim = terms.claim(claim_id, host.name, amounts)
        if not offered.own or not overbooks(view, host_state, claim):
            return claim
    return None


def _best_cards(host_state: HostState, terms: SlotTerms, offered: HostOffer, now: float) -> list[int]:
    """Those with the team's pods, then those that cost no eviction, then the fullest."""
    cards = host_state.host.cards
    own = Amounts.sum(claim.amounts for claim in offered.own).cards
    use = host_state.card_use(host_state.occupied(now))

    def preference(index: int) -> tuple[bool, bool, int, int]:
        card = cards[index]
        evicts = not _copies(host_state.host, index, use[index], terms)
        return own.get(card.id, NO_SHARE) == NO_SHARE, evicts, -use[index].memory_mib, index

    return sorted(offered.cards, key=preference)


def overbooks(view: LedgerView, host_state: HostState, claim: Claim) -> bool:
    """Whether a hold, once the team's pods are charged to it, promises anything twice that was not before."""
    trial, now = host_state.copy(), view.now
    before = trial.excess(trial.promised(claim.window, now))
    if claim.id in trial.claims:
        trial.remove(claim.id)
    trial.add(claim)
    list(settled(trial, view.teams, now))
    return trial.excess(trial.promised(claim.window, now)).beyond(before) != Amounts()
