"""Remembers which offers were last seen short, so that one pod tests each and not every pod that waits.

A refusal in unknown words may be a shortage, or the fault of the pod, and the pods of one Job share their
faults. So such refusals block an offer only for their own namespace, until other namespaces get them too.
"""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from moorage.api.v1alpha1.pools import Block, Scope

PODS_TO_BLOCK_A_NAMESPACE = 3
NAMESPACES_FOR_A_SHORTAGE = 3


@dataclass
class _Refusals:
    """The unexplained refusals of one offer to one namespace, since that offer was last rented."""

    claims: set[str] = field(default_factory=set)
    block: Block | None = None
    prober: str = ""
    """The claim that tests the offer, once the block has ended."""


class Shortages:
    def __init__(self, blocks: Iterable[Block]) -> None:
        self._suspect = {block.scope for block in blocks}
        self._probes: dict[Scope, str] = {}
        self._unexplained: dict[Scope, dict[str, _Refusals]] = defaultdict(dict)
        """By offer and namespace."""

    def probes(self, namespace: str) -> list[Scope]:
        """What is being tested now. Other pods leave it alone."""
        own = [offer for offer, refusals in self._refusals_to(namespace).items() if refusals.prober]
        return [*self._probes, *own]

    def blocks(self, namespace: str) -> list[Block]:
        """Those that hold for this namespace alone."""
        return [refusals.block for refusals in self._refusals_to(namespace).values() if refusals.block]

    def _refusals_to(self, namespace: str) -> dict[Scope, _Refusals]:
        return {offer: found[namespace] for offer, found in self._unexplained.items() if namespace in found}

    def begin(self, offer: Scope, claim: str, namespace: str) -> None:
        refusals = self._refusals_to(namespace).get(offer)
        if refusals and refusals.block:
            refusals.prober = claim
        for scope in self._suspect.intersection((offer, Scope(offer.provider))):
            self._probes[scope] = claim

    def end(self, claim: str, namespace: str) -> None:
        for refusals in self._refusals_to(namespace).values():
            if refusals.prober == claim:
                refusals.prober = ""
        self._probes = {scope: prober for scope, prober in self._probes.items() if prober != claim}

    def blocked(self, scope: Scope) -> None:
        self._suspect.add(scope)

    def answered(self, offer: Scope, claim: str, *, rented: bool) -> None:
        """The provider has rented the offer, or has refused it for a reason that is not the account's."""
        disproved = [Scope(offer.provider)]
        if rented:
            disproved.append(offer)
            self._unexplained.pop(offer, None)
        # A create that was sent before the block began proves nothing about the time after it.
        for scope in disproved:
            if self._probes.get(scope) == claim:
                self._suspect.discard(scope)

    def note_unexplained(self, block: Block, claim: str, namespace: str) -> None:
        """The block's offer was refused in unknown words. After enough pods, it holds for the namespace."""
        refusals = self._unexplained[block.scope].setdefault(namespace, _Refusals())
        if len(refusals.claims) < PODS_TO_BLOCK_A_NAMESPACE:
            refusals.claims.add(claim)
        if len(refusals.claims) == PODS_TO_BLOCK_A_NAMESPACE:
            refusals.block = block

    def seems_short(self, offer: Scope) -> bool:
        return len(self._unexplained.get(offer, ())) >= NAMESPACES_FOR_A_SHORTAGE
