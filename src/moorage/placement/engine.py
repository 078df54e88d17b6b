"""One decision: screen all hosts with arrays, rank those left, then check exactly, best first."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moorage.api import hami
from moorage.ledger.account import Account
from moorage.ledger.amounts import CPU, Amounts
from moorage.ledger.book import Book, Ledger
from moorage.ledger.claims import Claim, Owner, Tenure, Window
from moorage.ledger.hosts import Host
from moorage.placement.cards import Grants
from moorage.placement.columns import Mask, Scores
from moorage.placement.pipeline import DEFAULT, Pipeline
from moorage.placement.reasons import Objection, Reason
from moorage.placement.requests import Request
from moorage.placement.room import fit, room_screens
from moorage.placement.scene import Scene, Screen, Surroundings


class Placement(NamedTuple):
    request: Request
    host: Host
    grants: Grants
    amounts: Amounts
    window: Window
    candidates: int
    """How many hosts passed the screens."""
    scores: dict[str, float]
    """What each weigher that had an opinion gave this host, times its multiplier."""

    def claim(self, claim_id: str, owner: Owner, priority: int = 0) -> Claim:
        request = self.request
        return Claim(
            id=claim_id,
            owner=owner,
            host=self.host.name,
            amounts=self.amounts,
            window=Window(end=self.window.end) if request.running else self.window,
            running=request.running,
            tenure=Tenure.EVICTABLE if request.evictable else Tenure.FIXED,
            parent=request.parent,
            priority=priority,
            tenant=request.tenant,
        )

    def allocation(self, containers: int) -> hami.Allocation:
        by_position = {ask.position: cards for ask, cards in zip(self.request.asks, self.grants, strict=True)}
        return tuple(by_position.get(position, ()) for position in range(containers))


@dataclass(frozen=True)
class Refusal:
    reasons: dict[Reason, int]
    """Hosts by the first reason that they gave, commonest first."""
    screened: Mask
    """The hosts that passed the pipeline's screens: freeing room on any other is no help."""

    @property
    def reason(self) -> Reason:
        return next(iter(self.reasons), Reason.NO_NODES)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {reason}" for reason, count in self.reasons.items())
        return f"0/{sum(self.reasons.values())} nodes fit: {counts or Reason.NO_NODES}"


class Engine:
    """Holds only caches and the learned mix. The state is in the book that each call is given."""

    def __init__(self, around: Surroundings | None = None, pipeline: Pipeline = DEFAULT) -> None:
        self.around = around or Surroundings()
        self.pipeline = pipeline

    def scene(self, book: Book, request: Request) -> Scene:
        return Scene(book, request, self.around)

    def place(self, book: Book, request: Request, pipeline: Pipeline | None = None) -> Placement | Refusal:
        """The best host for `request`. Nothing is held: put `Placement.claim` in the book to do that."""
        pipeline, scene = pipeline or self.pipeline, self.scene(book, request)
        hosts, filters = existing(scene), list(screens(scene, pipeline))
        screened = hosts
        for screen in filters:
            screened = screened & screen.allowed
        room = list(room_screens(scene))
        allowed = screened
        for screen in room:
            allowed = allowed & screen.allowed
        objections: Counter[Reason] = Counter()
        if candidates := int(np.count_nonzero(allowed)):
            total, parts = weigh(scene, pipeline, allowed)
            for row in _best_first(total, candidates):
                account = book.at(row)
                outcome = next(checks(scene, pipeline, account), None)
                fitted = outcome or fit(scene, account, scene.ranking.favourites(row))
                if not isinstance(fitted, Objection):
                    scores = {name: float(part[row]) for name, part in parts.items()}
                    return Placement(request, account.host, *fitted, scene.window, candidates, scores)
                objections[fitted.reason] += 1
        return Refusal(_tally(hosts, filters + room, objections), screened.copy())


def warm_up() -> None:
    """Compile the kernel, or load it from Numba's cache, so that no decision has to wait for that."""
    ledger = Ledger()
    ledger.put_host(Host("host", {CPU: 1}))
    Engine().place(ledger, Request())


def existing(scene: Scene) -> Mask:
    kind = scene.request.host_kind
    return scene.hosts_where(("exists", kind), lambda account: account.known and account.host.kind == kind)


def screens(scene: Scene, pipeline: Pipeline) -> Iterator[Screen]:
    for step in pipeline.filters:
        if step.screens:
            yield from step.screens(scene)


def checks(scene: Scene, pipeline: Pipeline, account: Account) -> Iterator[Objection]:
    for step in pipeline.filters:
        if step.check and (objection := step.check(scene, account)):
            yield objection


def weigh(scene: Scene, pipeline: Pipeline, allowed: Mask) -> tuple[Scores, dict[str, Scores]]:
    parts = {}
    for step in pipeline.weighers:
        if step.multiplier and (scores := step.weigh(scene, allowed)) is not None:
            parts[step.name] = scores if step.multiplier == 1 else scores * step.multiplier
    first, *rest = parts.values() or [np.zeros(len(allowed))]
    return np.where(allowed, sum(rest, first), -math.inf), parts


def _best_first(total: Scores, candidates: int) -> Iterator[int]:
    yield int(total.argmax())
    yield from np.argsort(-total, kind="stable")[1:candidates].tolist()


def _tally(hosts: Mask, steps: list[Screen], counts: Counter[Reason]) -> dict[Reason, int]:
    for allowed, reason, _ in steps:
        refused = hosts & ~allowed
        if number := int(np.count_nonzero(refused)):
            counts.update({reason: number} if isinstance(reason, Reason) else reason(refused))
            hosts = hosts & allowed
    return {reason: count for reason, count in counts.most_common() if count}
