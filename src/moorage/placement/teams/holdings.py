"""What counts against a team's quota and share: its pods that are staying, and its idle booked cards."""

from collections.abc import Iterable

from moorage.ledger.allowances import summed
from moorage.ledger.claims import Claim
from moorage.ledger.ledger import Ledger
from moorage.ledger.tally import TeamTotals, by_model


def gpus_of(ledger: Ledger, claim: Claim) -> dict[str, int]:
    host_state = ledger.host_state(claim.host)
    return by_model(host_state.host, claim.amounts) if host_state else {}


class Holdings:
    """Millionths of a GPU by model, as one plan sees them. `going` are claims that count for nothing."""

    def __init__(self, ledger: Ledger, going: Iterable[Claim] = ()) -> None:
        self.going: set[str] = set()
        self._ledger = ledger
        self._gone = TeamTotals(ledger.teams, ledger.teams.line_of)
        self._known: dict[str, dict[str, int]] = {}
        self.leave_out(going)

    def of(self, team: str) -> dict[str, int]:
        """With the teams below it."""
        if team not in self._known:
            ledger = self._ledger
            self._known[team] = summed(
                (ledger.held_by(team), ledger.bookings.idle(team)),
                less=(ledger.tally.terminating.of(team), self._gone.of(team)),
            )
        return self._known[team]

    def total(self, team: str) -> int:
        return sum(self.of(team).values())

    def borrowed(self, team: str) -> int:
        return self._ledger.teams.tree.quota(team).borrowed(self.of(team))

    def unused_quota(self, team: str) -> int:
        quota = self._ledger.teams.tree.quota(team)
        return quota.total - quota.covered(self.of(team))

    def leave_out(self, claims: Iterable[Claim]) -> None:
        for claim in claims:
            if claim.pod_info and not claim.pod_info.terminating and claim.id not in self.going:
                self.going.add(claim.id)
                self._gone.add(claim.pod_info.namespace, gpus_of(self._ledger, claim))
                self._known.clear()
