"""Who has a node's turn. Each turn is an empty claim in the ledger, so one cap counts them all."""

from collections.abc import Collection
from typing import NamedTuple

from moorage.api.v1alpha1.rollouts import InterruptionBudget, NodeBudget
from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import Claim, Owner
from moorage.ledger.ledger import Change, Ledger

# The ledger lists claims by team, and no Team can have this name.
_TURNS = "moorage.dev/turns"


def set_turn(ledger: Ledger, kind: str, node: str, holder: str) -> None:
    """Give the node's turn to the object of that kind and name, or with no name end that kind's turn."""
    claim_id = f"turn/{kind}/{node}"
    if holder:
        ledger.put(Claim(claim_id, Owner(kind, "", holder), node, Amounts(), running=False, team=_TURNS))
    else:
        ledger.release(claim_id)


def turns(ledger: Ledger) -> list[Claim]:
    return sorted(ledger.claims_of(_TURNS), key=lambda claim: claim.id)


def changed_turn(change: Change) -> Claim | None:
    claim = change.new or change.old
    return claim if claim and claim.team == _TURNS else None


def ceiling_of(budget: NodeBudget | InterruptionBudget | None, nodes: int) -> int:
    """How many of that many nodes may be out at once."""
    if budget and budget.count is not None:
        return max(budget.count, 1) if nodes else 0
    percent = 100 if budget is None or budget.percent is None else budget.percent
    return max(nodes * percent // 100, 1) if nodes else 0


class FleetCap(NamedTuple):
    """0 is no cap."""

    nodes: int = 0
    gpus: int = 0

    def is_exceeded_by(self, cards_by_node: Collection[int]) -> bool:
        too_many_nodes = 0 < self.nodes < len(cards_by_node)
        return too_many_nodes or 0 < self.gpus < sum(cards_by_node)
