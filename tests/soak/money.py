"""No budget is exceeded and no instance leaks: the cloud's record, held against the API server's history."""

import math

from tests.soak.stored import node_of
from tests.support.rentals import misrented, peak_hourly_usd


class Money:
    def __init__(self, world):
        self._world, self.budget = world, math.inf
        self._closed = {}
        """By instance name, when the history was seen to stop counting it."""
        self._claims, self._local = {}, {}

    def follow(self, event, old):
        item = event.item
        if event.kind == "nodepools" and item:
            self.budget = item["spec"]["budget"]["maxHourlyUSD"]
        elif event.kind == "nodeclaims":
            if name := _open_attempt(old):
                self._closed[name] = event.seen
            if name := _open_attempt(item):
                self._closed[name] = math.inf
            if item:
                self._claims[event.key] = item["spec"]["podRef"]["uid"]
        elif event.kind == "pods" and not node_of(old) and self._world.hardware.cards(node_of(item)):
            self._local[item["metadata"]["uid"]] = event.seen

    def overspent(self, rentals):
        if (peak := peak_hourly_usd(rentals)) > self.budget:
            yield "the pool", f"the cloud billed ${peak:.2f}/h, and the budget is ${self.budget:.2f}/h"

    def leaked(self, rentals, *, final):
        """Until the run is over and its whole history read, an instance may be alive, or not yet heard of."""
        for rental in rentals:
            closed, end = (
                self._closed.get(rental["name"].removesuffix("-once")),
                rental["deletedAt"] or math.inf,
            )
            if closed is None and final:
                yield rental["name"], "no claim ever recorded it"
            elif closed is not None and end > closed:
                yield rental["name"], "its claim gave it up for gone while it was billed"
        local = {claim: self._local[uid] for claim, uid in self._claims.items() if uid in self._local}
        for problem in misrented([r for r in rentals if final or r["deletedAt"]], local):
            yield tuple(problem.split(" ", 1))


def _open_attempt(claim):
    return claim and claim.get("status", {}).get("attempt", {}).get("instanceName")
