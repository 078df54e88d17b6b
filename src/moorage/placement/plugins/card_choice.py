"""The exact choice of cards on one host.

The kernel ranks hosts from a summary of the request; this has the last word on the host that it proposes.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from moorage.api import hami
from moorage.api.models import GPU_MODEL
from moorage.ledger import card_fit
from moorage.ledger.amounts import Share
from moorage.ledger.hosts import Card, Host
from moorage.placement.model.mig_slices import allocate_instance, instances_of, slices_of
from moorage.placement.model.placement import Grants
from moorage.placement.model.reasons import Reason, Rejection
from moorage.placement.model.requests import CardPolicy, CardRequest, CardRules, Role
from moorage.placement.sources.node_kinds import USE_THE_PLUGIN, kind_of

# Past this many subsets the best-linked one is grown greedily instead of searched for.
_MOST_SUBSETS = 2000

Order = Callable[[int], tuple[float, ...]]

SHARE_REASONS = {
    card_fit.NO_SEAT: Reason.CARD_TIME_SLICING_EXHAUSTED,
    card_fit.NO_MEMORY: Reason.CARD_INSUFFICIENT_MEMORY,
    card_fit.NO_CORES: Reason.CARD_INSUFFICIENT_CORE,
    card_fit.IN_USE: Reason.EXCLUSIVE_CONFLICT,
    card_fit.CORES_EXHAUSTED: Reason.CARD_COMPUTE_UNITS_EXHAUSTED,
}


class Misfit(NamedTuple):
    card_request: CardRequest
    reasons: Counter[Reason]
    use: Sequence[Share]
    """What was on each card when `card_request` was tried."""


def card_refusal(
    card: Card, used: Share, card_request: CardRequest, rules: CardRules, *, counted: bool
) -> Reason | None:
    """The first check that a card fails, in HAMi's order."""
    if not card.healthy:
        return Reason.CARD_NOT_HEALTH
    if card.cordoned:
        return Reason.CARD_CORDONED
    if not rules.models.accepts(card):
        return Reason.CARD_TYPE_MISMATCH
    if card.by_claim_only and not card_request.is_summary:
        return Reason.CARD_BY_CLAIM_ONLY
    if not card_request.suits_mode_of(card, counted=counted):
        return Reason.WHOLE_CARDS_ONLY
    if rules.use_ids or rules.avoid_ids:
        unlisted = bool(rules.use_ids) and card.id not in rules.use_ids
        if counted or unlisted or card.id in rules.avoid_ids:
            return Reason.CARD_UUID_MISMATCH
    verdict = card.verdict(used, card_request.share_on(card))
    if used.seats and verdict != card_fit.NO_SEAT and CardPolicy.MUTEX in rules.policies:
        return Reason.EXCLUSIVE_CONFLICT
    return SHARE_REASONS.get(verdict)


def choose_cards(
    host: Host,
    use: Sequence[Share],
    card_requests: Sequence[CardRequest],
    rules: CardRules,
    preferred_cards: Collection[int] = (),
    resources: Mapping[str, int] | None = None,
) -> Grants | Misfit:
    """Cards for every ask.

    `preferred_cards` are the packing weigher's choice, used where no policy is named. `resources` are the
    host's resources in use, MIG slices among them.
    """
    chooser = _MigChooser if any(card.profiles is not None for card in host.cards) else _Chooser
    result = chooser(host, rules, preferred_cards, use, resources or {}).assign(
        use, card_requests, tightly=False
    )
    if isinstance(result, Misfit) and len(card_requests) > 1:
        # The preferred order can use up the one card that a later, larger container needs.
        second = chooser(host, rules, (), use, resources or {}).assign(use, card_requests, tightly=True)
        return result if isinstance(second, Misfit) else second
    return result


class _Chooser:
    def __init__(
        self,
        host: Host,
        rules: CardRules,
        preferred_cards: Collection[int],
        use: Sequence[Share],
        resources: Mapping[str, int],
    ) -> None:
        self.host, self.cards, self.rules, self.preferred_cards = host, host.cards, rules, preferred_cards
        self.base, self.resources = use, resources
        self.picks: dict[CardRequest, list[int]] = {}
        self.instances: dict[CardRequest, tuple[hami.Grant, ...]] = {}

    def assign(
        self, base: Sequence[Share], card_requests: Sequence[CardRequest], *, tightly: bool
    ) -> Grants | Misfit:
        lasting = [card_request for card_request in card_requests if card_request.role is not Role.INIT]
        if tightly and self.cards:
            lasting.sort(
                key=lambda card_request: (-card_request.memory_on(self.cards[0]), -card_request.cores)
            )
        # Init containers come last so that they can reuse the others' cards, which costs the pod nothing.
        for card_request in (
            *lasting,
            *(card_request for card_request in card_requests if card_request.role is Role.INIT),
        ):
            use = self._beside(base, card_request)
            picked = self._pick(card_request, use, self._order(card_request, use, tightly=tightly))
            if isinstance(picked, Counter):
                return Misfit(card_request, picked, use)
            self.picks[card_request] = picked
        return tuple(map(self._grants, card_requests))

    def _grants(self, card_request: CardRequest) -> tuple[hami.Grant, ...]:
        cards = self.cards
        return self.instances.get(card_request) or tuple(
            hami.Grant(cards[i].id, card_request.memory_on(cards[i]), card_request.cores)
            for i in self.picks[card_request]
        )

    def _beside(self, base: Sequence[Share], card_request: CardRequest) -> Sequence[Share]:
        """Each card's use, with the pod's containers that run at the same time as `card_request`."""
        if not self.picks:
            return base
        use = list(base)
        for other, indexes in self.picks.items():
            if card_request.role is not Role.INIT or (
                other.role is Role.SIDECAR and other.position < card_request.position
            ):
                for i, grant in zip(indexes, self._grants(other), strict=True):
                    use[i] = use[i].plus(Share(grant.memory_mib, grant.cores, 1))
        return use

    def _share_refusal(self, i: int, used: Share, card_request: CardRequest) -> Reason | None:
        card = self.cards[i]
        reason = card_refusal(card, used, card_request, self.rules, counted=self.host.counted)
        if reason is None and (
            card.profiles is not None or (used.seats and instances_of(card.id) in self.resources)
        ):
            return Reason.CARD_MIG_INFEASIBLE
        return reason

    def _order(self, card_request: CardRequest, use: Sequence[Share], *, tightly: bool) -> Order:
        cards, policies = self.cards, self.rules.policies
        own = {i for indexes in self.picks.values() for i in indexes}
        if tightly:
            return lambda i: (cards[i].memory_mib - use[i].memory_mib, i)
        if not policies:
            # Containers that run together would compete for one card's cores, so they prefer their own.
            reuse = card_request.role is Role.INIT
            preferred_cards = self.preferred_cards
            return lambda i: (
                (i in own) != reuse,
                i not in preferred_cards,
                cards[i].memory_mib - use[i][0],
                i,
            )
        keys = [p for p in policies if p in (CardPolicy.BINPACK, CardPolicy.SPREAD, CardPolicy.NUMA)]

        def by_policy(i: int) -> tuple[float, ...]:
            score = self._score(cards[i], use[i])
            value = {CardPolicy.BINPACK: -score, CardPolicy.SPREAD: score, CardPolicy.NUMA: -cards[i].numa}
            tie = -cards[i].numa if len(policies) == 1 else 0
            return (*(value[key] for key in keys or [CardPolicy.SPREAD]), tie, -i)

        return by_policy

    def _score(self, card: Card, used: Share) -> float:
        pairs = ((used.seats, card.seats), (used.cores, card.cores), (used.memory_mib, card.memory_mib))
        weighted = zip(self.rules.weights, pairs, strict=True)
        return 10 * sum(weight * part / whole for weight, (part, whole) in weighted if whole)

    def _pick(
        self, card_request: CardRequest, use: Sequence[Share], order: Order
    ) -> list[int] | Counter[Reason]:
        cards, rules, counted = self.cards, self.rules, self.host.counted
        if len(cards) < card_request.count:
            return Counter({Reason.NODE_INSUFFICIENT_DEVICE: len(cards)})
        refusals: list[Reason] = []
        passing = []
        for i in sorted(range(len(cards)), key=order):
            if reason := self._share_refusal(i, use[i], card_request):
                refusals.append(reason)
                continue
            passing.append(i)
            if len(passing) == card_request.count and not rules.numa_bind and not rules.policies:
                return sorted(passing)
        if len(passing) < card_request.count:
            return Counter(refusals)
        groups = [passing]
        if rules.numa_bind and card_request.count > 1:
            nodes = list(dict.fromkeys(cards[i].numa for i in passing))
            if rules.policies:
                nodes.sort(reverse=rules.policies != (CardPolicy.BINPACK,))
            groups = [[i for i in passing if cards[i].numa == node] for node in nodes]
            groups = [group for group in groups if len(group) >= card_request.count and not counted]
            if not groups:
                return Counter([Reason.NUMA_NOT_FIT] * len(passing) + refusals)
        if CardPolicy.TOPOLOGY in rules.policies:
            return sorted(
                max((self._best_linked(group, card_request.count) for group in groups), key=self._linkage)
            )
        return sorted(groups[0][: card_request.count])

    def _link(self, a: int, b: int) -> int:
        return self.host.links.get(self.cards[a].id, {}).get(self.cards[b].id, 0)

    def _linkage(self, subset: Sequence[int]) -> int:
        return sum(self._link(a, b) for a, b in itertools.combinations(subset, 2))

    def _best_linked(self, passing: list[int], count: int) -> Sequence[int]:
        if count == 1:
            # A lone container takes the worst-connected card, and leaves the good links to others.
            return [min(passing, key=lambda a: sum(self._link(a, b) for b in passing if b != a))]
        if math.comb(len(passing), count) <= _MOST_SUBSETS:
            return max(itertools.combinations(passing, count), key=self._linkage)
        subset = list(max(itertools.combinations(passing, 2), key=self._linkage))
        while len(subset) < count:
            rest = (i for i in passing if i not in subset)
            subset.append(max(rest, key=lambda a: sum(self._link(a, b) for b in subset)))
        return subset


class _MigChooser(_Chooser):
    """For a host with cards in dynamic MIG mode. A container gets instances or shares, never some of each."""

    def _pick(
        self, card_request: CardRequest, use: Sequence[Share], order: Order
    ) -> list[int] | Counter[Reason]:
        refusals: dict[int, Reason] = {}
        mig = [i for i in sorted(range(len(self.cards)), key=order) if self.cards[i].profiles is not None]
        for node in dict.fromkeys(self.cards[i].numa if self.rules.numa_bind else None for i in mig):
            group = [i for i in mig if node in (None, self.cards[i].numa)]
            if picked := self._allocate(card_request, list(use), group, refusals):
                return picked
        shares = super()._pick(card_request, use, order)
        return Counter(refusals.values()) if isinstance(shares, Counter) and len(mig) == len(use) else shares

    def _allocate(
        self, card_request: CardRequest, use: list[Share], group: list[int], refusals: dict[int, Reason]
    ) -> list[int]:
        # The plugin makes all of a pod's instances at once, so even an init container's cannot overlap.
        taken = set(self.resources)
        for grants in self.instances.values():
            taken.update(name for g in grants if g.instance for name in slices_of(g.card, g.instance[1]))
        picked: list[tuple[int, hami.Grant]] = []
        for i in group:
            while len(picked) < card_request.count:
                card = self.cards[i]
                reason = self._instance_refusal(i, use[i], card_request)
                grant = None if reason else allocate_instance(card, use[i], card_request, taken)
                if grant is None or grant.instance is None:
                    refusals[i] = reason or Reason.CARD_MIG_INFEASIBLE
                    break
                picked.append((i, grant))
                taken.update(slices_of(card.id, grant.instance[1]))
                use[i] = use[i].plus(Share(grant.memory_mib, grant.cores, 1))
        if len(picked) < card_request.count:
            return []
        self.instances[card_request] = tuple(grant for _, grant in picked)
        return [i for i, _ in picked]

    def _instance_refusal(self, i: int, used: Share, card_request: CardRequest) -> Reason | None:
        card = self.cards[i]
        if reason := card_refusal(card, used, card_request, self.rules, counted=False):
            return reason
        if not kind_of(self.host).can_give_instances(self.rules.injection_mode):
            return Reason.HANDOVER
        unrecorded = self.base[i].seats != self.resources.get(instances_of(card.id), 0)
        return Reason.CARD_MIG_INFEASIBLE if unrecorded else None


def misfit_rejection(host: Host, misfit: Misfit, rules: CardRules) -> Rejection:
    """A misfit in words: HAMi's count of cards by reason, and the smallest change that would fit."""
    card_request, cards = misfit.card_request, host.cards
    reason = max(misfit.reasons, key=lambda r: misfit.reasons[r])
    if reason is Reason.NODE_INSUFFICIENT_DEVICE:
        fix = f"ask for {hami.GPU}: {len(cards)} or fewer" if cards else "use a node with cards"
        return Rejection(reason, f"cards on the node: {len(cards)}; asked for: {card_request.count}", fix)
    problem = ", ".join(sorted(f"{n}/{len(cards)} {r}" for r, n in misfit.reasons.items()))
    if passing := len(cards) - misfit.reasons.total():
        otherwise = "repair the card" if reason is Reason.CARD_NOT_HEALTH else "wait for pods to end"
        return Rejection(reason, problem, f"ask for {hami.GPU}: {passing} or fewer, or {otherwise}")
    if reason is Reason.CARD_CORDONED and any(card.is_only_tainted for card in cards):
        return Rejection(reason, problem, "repair the tainted devices, or tolerate the taint in a claim")
    if reason in (Reason.CARD_MIG_INFEASIBLE, Reason.HANDOVER):
        return Rejection(reason, problem, _FIXES[reason])
    if smaller := _smaller_share(host, misfit, rules):
        return Rejection(reason, problem, smaller)
    largest_mib = max(card.memory_mib for card in cards)
    if reason is Reason.CARD_INSUFFICIENT_MEMORY and card_request.memory_mib > largest_mib:
        return Rejection(reason, problem, f"ask for {hami.GPU_MEMORY}: {largest_mib} or less, and {_WAIT}")
    return Rejection(reason, problem, _FIXES[reason])


def _smaller_share(host: Host, misfit: Misfit, rules: CardRules) -> str | None:
    card_request, least = misfit.card_request, CardRequest(memory_mib=1, cores=1)
    room = sorted(
        card.whole.plus(used, -1)
        for card, used in zip(host.cards, misfit.use, strict=True)
        if not card_refusal(card, used, least, rules, counted=host.counted)
    )[-card_request.count :]
    if len(room) < card_request.count:
        return None
    memory_mib, cores = min(r.memory_mib for r in room), min(min(r.cores for r in room), 99)
    changes = []
    if not card_request.memory_mib or memory_mib < card_request.memory_mib:
        changes.append(f"{hami.GPU_MEMORY}: {memory_mib}")
    if cores < card_request.cores and (card_request.cores < 100 or any(used.seats for used in misfit.use)):
        changes.append(f"{hami.GPU_CORES}: {cores}")
    return f"ask for {' and '.join(changes)} or less" if changes else None


_WAIT = "wait for a pod on these cards to end"
_FIXES = {
    Reason.CARD_NOT_HEALTH: "repair the cards",
    Reason.CARD_CORDONED: f"take the cards out of the node's {hami.CARD_CORDON} annotation",
    Reason.CARD_TYPE_MISMATCH: f"change {hami.USE_MODELS}, {hami.AVOID_MODELS}, {hami.MODES} or {GPU_MODEL}",
    Reason.CARD_UUID_MISMATCH: f"change {hami.USE_CARDS} or {hami.AVOID_CARDS}",
    Reason.WHOLE_CARDS_ONLY: f"ask for {hami.GPU} alone: the node's plugin or driver cannot share a card",
    Reason.CARD_BY_CLAIM_ONLY: "ask by a ResourceClaim: the node's device plugin does not have these cards",
    Reason.NUMA_NOT_FIT: f"remove {hami.NUMA_BIND}, or ask for fewer cards",
    Reason.CARD_TIME_SLICING_EXHAUSTED: _WAIT,
    Reason.EXCLUSIVE_CONFLICT: _WAIT,
    Reason.CARD_INSUFFICIENT_MEMORY: _WAIT,
    Reason.CARD_INSUFFICIENT_CORE: _WAIT,
    Reason.CARD_COMPUTE_UNITS_EXHAUSTED: _WAIT,
    Reason.CARD_MIG_INFEASIBLE: f"ask for a smaller profile, or {_WAIT}",
    Reason.HANDOVER: USE_THE_PLUGIN,
}
