"""Keeps the slots of one commitment close together: in one domain where it must, and else in few racks."""

from collections.abc import Collection

import numpy as np

from moorage.ledger.ledger import LedgerView
from moorage.placement.engine.engine import Engine
from moorage.placement.model.columns import Counts, Mask
from moorage.placement.model.compact import compact_region
from moorage.placement.model.topology import Levels, above_nodes, down_to, levels_with
from moorage.placement.reservations.offers import SlotTerms


class SlotDomains:
    def __init__(self, engine: Engine, view: LedgerView, terms: SlotTerms) -> None:
        self._columns = engine.listers.columns
        self._view = view
        self._terms = terms
        wanted = terms.topology
        self._levels = levels_with(
            list(filter(None, (wanted.required, wanted.preferred))), engine.listers.topologies
        )

    def codes(self) -> Counts:
        """By row, the number of the domain that the slots would all be in, or 0 if none may be there."""
        required = self._terms.topology.required
        if not required:
            return np.ones(len(self._view.generations), np.int64)
        return self._columns.paths(self._view, down_to(self._levels, required)).codes.copy()

    def choose(self, free: Counts, units: int, near: Collection[str]) -> tuple[Mask, Mask]:
        """The hosts that the slots may go to, and those that they had best go to."""
        beside = self._beside_other_slots(near)[: len(free)]
        allowed = np.ones(len(free), np.bool_)
        if self._terms.topology.required:
            codes = self.codes()[: len(free)]
            allowed = (codes == _best_domain(codes, free, units, beside)) & (codes != 0)
        levels = self._levels_to_pack()
        if not levels or len(free) != len(self._view.generations):
            return allowed, allowed
        room = np.asarray(free * allowed, np.float64)
        region = compact_region(self._columns, self._view, levels, room, units, beside)
        return allowed, allowed if region is None else region

    def _levels_to_pack(self) -> Levels:
        preferred = self._terms.topology.preferred
        return max(above_nodes(self._levels), down_to(self._levels, preferred) if preferred else (), key=len)

    def _beside_other_slots(self, near: Collection[str]) -> Mask:
        view = self._view
        terms = self._terms
        hosts = set(near)
        for claim in view.base.claims_of(terms.team) if self._levels and terms.commitment else ():
            is_sibling = isinstance(claim.terms, SlotTerms) and claim.terms.commitment == terms.commitment
            if is_sibling and view.claim(claim.id):
                hosts.add(claim.host)
        beside = np.zeros(len(view.generations), np.bool_)
        for host_state in filter(None, map(view.host_state, hosts)):
            slots = (claim.terms for claim in host_state.claims.values())
            beside[host_state.row] = any(
                isinstance(one, SlotTerms) and one.commitment == terms.commitment for one in slots
            )
        return beside


def _best_domain(codes: Counts, free: Counts, units: int, beside: Mask) -> int:
    """That of the other slots; or else the tightest that holds all; or else the roomiest."""
    taken = codes[beside & (codes != 0)]
    if len(taken):
        return int(np.bincount(taken).argmax())
    room = np.bincount(codes, free * (codes != 0))
    return int(np.where(room >= units, room, np.inf).argmin() if room.max() >= units else room.argmax())
