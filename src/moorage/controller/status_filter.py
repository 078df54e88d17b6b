"""Which cards and waiting pods `moorage status` is asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from moorage.api.models import is_model
from moorage.errors import InputError, quoted, some
from moorage.ledger.card_states import LENDABLE, CardState
from moorage.ledger.claims import Claim
from moorage.ledger.hosts import Card, Host
from moorage.ledger.ledger import Ledger
from moorage.ledger.teams import Teams
from moorage.runtime.card_statistics import CardCount
from moorage.runtime.holders import team_of

_STATES = (*CardState, LENDABLE)


@dataclass(frozen=True)
class StatusFilter:
    """A card must pass every part that is given. A waiting pod has only a team and a namespace."""

    nodes: Sequence[str] = ()
    """Names, or patterns such as `h100-*`."""
    model: str = ""
    state: str = ""
    team: str = ""
    """With the teams below it."""
    namespace: str = ""

    def check(self, ledger: Ledger) -> None:
        """A typing mistake must not pass for an empty list."""
        if self.state and self.state not in _STATES:
            raise InputError(f"--state: {quoted(self.state)} is not one of: {', '.join(_STATES)}")
        hosts = [host_state.host for host_state in ledger.host_states()]
        for pattern in self.nodes:
            if not any(fnmatchcase(host.name, pattern) for host in hosts):
                raise InputError(f"--node: no node is named {quoted(pattern)}")
        models = sorted({card.model for host in hosts for card in host.cards})
        if self.model and not any(is_model(model, self.model) for model in models):
            known = some(models, 8) or "no cards"
            raise InputError(f"--model: no card is a {quoted(self.model)}. The fleet has {known}.")
        if self.team and self.team not in ledger.teams and not self.team.startswith("namespace/"):
            raise InputError(f"--team: there is no Team {quoted(self.team)}. For a namespace, use -n.")

    def takes_node(self, name: str) -> bool:
        return not self.nodes or any(fnmatchcase(name, pattern) for pattern in self.nodes)

    def takes_node_without_cards(self, host: Host) -> bool:
        """One whose cards cannot be read is listed as broken, as on the dashboard."""
        if self.model or self.team or self.namespace:
            return False
        if self.state == CardState.BROKEN:
            return bool(host.card_fault)
        return not self.state

    def takes_card(self, card: Card, count: CardCount) -> bool:
        return is_model(card.model, self.model) and (not self.state or self.state in count.states)

    def takes_holders(self, teams: Teams, claims: Sequence[Claim]) -> bool:
        if not (self.team or self.namespace):
            return True
        return any(self._takes_claim(teams, claim) for claim in claims)

    def takes_namespace(self, teams: Teams, namespace: str) -> bool:
        return self.namespace in ("", namespace) and self._takes_team(teams, teams.payer(namespace))

    def _takes_claim(self, teams: Teams, claim: Claim) -> bool:
        return self.namespace in ("", claim.owner.namespace) and self._takes_team(
            teams, team_of(teams, claim)
        )

    def _takes_team(self, teams: Teams, team: str) -> bool:
        return not self.team or self.team in teams.tree.line(team)


EVERYTHING = StatusFilter()
