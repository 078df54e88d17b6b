"""Remembers which offers were last seen short, so that one pod tests each and not every pod that waits."""

from collections import defaultdict
from collections.abc import Iterable

from moorage.api.v1alpha1.pools import Block, Scope

PODS_FOR_A_SHORTAGE = 3
"""So many pods in a row, refused in unknown words, show that the fault is the offer's and not theirs."""


class Shortages:
    def __init__(self, blocks: Iterable[Block]) -> None:
        self._suspect = {block.scope for block in blocks}
        self._probes: dict[Scope, str] = {}
        self._unexplained: dict[Scope, set[str]] = defaultdict(set)

    def probes(self) -> list[Scope]:
        """What is being tested now. Other pods leave it alone."""
        return list(self._probes)

    def begin(self, offer: Scope, claim: str) -> None:
        for scope in self._suspect.intersection((offer, Scope(offer.provider))):
            self._probes[scope] = claim

    def end(self, claim: str) -> None:
        self._probes = {scope: prober for scope, prober in self._probes.items() if prober != claim}

    def blocked(self, scope: Scope) -> None:
        self._suspect.add(scope)

    def answered(self, offer: Scope, claim: str, *, rented: bool) -> None:
        """The provider has rented the offer, or has refused it for a reason that is not the account's."""
        if rented:
            self._unexplained.pop(offer, None)
        # A create that was sent before the block began proves nothing about the time after it.
        for scope in (offer, Scope(offer.provider)) if rented else (Scope(offer.provider),):
            if self._probes.get(scope) == claim:
                self._suspect.discard(scope)

    def is_shortage(self, offer: Scope, claim: str) -> bool:
        """Notes a refusal in unknown words, and says whether to take it for a shortage."""
        refused = self._unexplained[offer]
        if len(refused) < PODS_FOR_A_SHORTAGE:
            refused.add(claim)
        return len(refused) >= PODS_FOR_A_SHORTAGE
