"""One decision: screen all hosts with arrays, rank those left, then check exactly, best first."""

import math
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from moorage.api import hami
from moorage.errors import quoted
from moorage.ledger.account import Account
from moorage.ledger.amounts import CPU, Amounts
from moorage.ledger.book import Book, Ledger
from moorage.ledger.claims import Claim, Owner, Tenure, Window
from moorage.ledger.hosts import Host
from moorage.placement import limits
from moorage.placement.cards import Grants
from moorage.placement.columns import Mask, Scores
from moorage.placement.kept import NOTHING_KEPT, Kept
from moorage.placement.pipeline import DEFAULT, Pipeline
from moorage.placement.reasons import Objection, Reason
from moorage.placement.requests import Request
from moorage.placement.room import fit, room_screens
from moorage.placement.scene import Scene, Screen, StepError, Surroundings


class Placement(NamedTuple):
    request: Request
    host: Host
    grants: Grants
    amounts: Amounts
    parent: str | None
    window: Window
    candidates: int
    """How many hosts passed the screens."""
    scores: dict[str, float]
    """What each weigher that had an opinion gave this host, times its multiplier."""
    leave_by: float = math.inf
    """When the next hold on the host starts, if the request is to end before that."""

    def claim(self, claim_id: str, owner: Owner, priority: int = 0) -> Claim:
        request = self.request
        safe = Tenure.SHELTERED if self.parent and request.running else Tenure.FIXED
        return Claim(
            id=claim_id,
            owner=owner,
            host=self.host.name,
            amounts=self.amounts,
            window=Window(end=self.window.end) if request.running else self.window,
            running=request.running,
            tenure=Tenure.EVICTABLE if request.evictable else safe,
            parent=self.parent,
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
    note: str = ""
    """Says it all, where the hosts' reasons do not."""

    @property
    def reason(self) -> Reason:
        return next(iter(self.reasons), Reason.NO_NODES)

    def __str__(self) -> str:
        counts = ", ".join(f"{count} {reason}" for reason, count in self.reasons.items())
        return self.note or f"0/{sum(self.reasons.values())} nodes fit: {counts or Reason.NO_NODES}"


def refusal(reason: Reason, note: str) -> Refusal:
    """One that is not about any host."""
    return Refusal({reason: 1}, np.zeros(0, np.bool_), note)


class Engine:
    """Holds only caches and the learned mix. The state is in the book that each call is given."""

    def __init__(self, around: Surroundings | None = None, pipeline: Pipeline = DEFAULT) -> None:
        self.around = around or Surroundings()
        self.pipeline = pipeline
        self.pipelines: dict[str, Pipeline] = {}
        """Those that slots and VMs ask for by name."""

    def scene(self, book: Book, request: Request, subject: object = None, kept: Kept = NOTHING_KEPT) -> Scene:
        return Scene(book, request, self.around, subject, kept)

    def named(self, name: str, domain: str) -> Pipeline:
        pipeline = self.pipelines.get(name)
        if pipeline is None or pipeline.domain != domain:
            raise StepError(
                f"there is no pipeline {quoted(name)} that is Ready in the scheduling domain {domain}. "
                "See: kubectl describe pipelines"
            )
        return pipeline

    def place(
        self, book: Book, request: Request, pipeline: Pipeline | None = None, kept: Kept = NOTHING_KEPT
    ) -> Placement | Refusal:
        """The best host for `request`. Nothing is held: put `Placement.claim` in the book to do that."""
        scene = self.scene(book, request, kept=kept)
        if barred := limits.everywhere(scene):
            return refusal(barred.reason, barred.problem)
        try:
            return self._place(scene, pipeline or self.pipeline)
        except StepError as error:
            return Refusal({Reason.PIPELINE_FAILED: 1}, scene.everywhere(True), str(error))

    def _place(self, scene: Scene, pipeline: Pipeline) -> Placement | Refusal:
        book, request = scene.book, scene.request
        hosts, filters = existing(scene), list(screens(scene, pipeline))
        screened = hosts
        for screen in filters:
            screened = screened & screen.allowed
        room = list(room_screens(scene))
        allowed = screened
        for screen in room:
            allowed = allowed & screen.allowed
        objections: list[Reason] = []
        if candidates := int(np.count_nonzero(allowed)):
            total, parts = weigh(scene, pipeline, allowed)
            for row in _best_first(total, candidates):
                account = book.at(row)
                outcome = next(checks(scene, pipeline, account), None)
                fitted = outcome or fit(scene, account, scene.ranking.favourites(row))
                if not isinstance(fitted, Objection):
                    scores = {name: float(part[row]) for name, part in parts.items()}
                    due = _next_start(account, scene.window.end) if request.seconds < math.inf else math.inf
                    return Placement(request, account.host, *fitted, scene.window, candidates, scores, due)
                objections.append(fitted.reason)
        return Refusal(_tally(hosts, filters + room, Counter(objections)), screened.copy())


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


def _next_start(account: Account, after: float) -> float:
    starts = (claim.window.start for claim in account.claims.values()) if account.has_holds else ()
    return min((start for start in starts if start >= after), default=math.inf)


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
