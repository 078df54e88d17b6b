"""Closing a node: a block in the ledger first, which moves its slots off, and then a cordon.

Functions take the two together as notice to replace their instances, which therefore never take the room that
a slot needs.
"""

from collections.abc import Iterator, Mapping

from moorage.api.k8s.nodes import CORDON, NODES, Node
from moorage.api.k8s.pods import Pod
from moorage.api.v1alpha1.faults import FAULTS
from moorage.api.v1alpha1.reservations import RESERVATIONS
from moorage.api.v1alpha1.rollouts import ROLLOUTS
from moorage.ledger.amounts import Amounts
from moorage.ledger.claims import Claim, HostBlock, Owner, Window
from moorage.ledger.host_state import HostState
from moorage.ledger.ledger import Ledger
from moorage.placement.reservations.offers import SlotTerms

DRAIN = f"{NODES.name}Drain"
"""The kind of owner of the claims of `moorage drain`."""

_DRAINERS = (ROLLOUTS.name, FAULTS.name, DRAIN)


def block_claim(claim_id: str, owner: Owner, node: str, block: HostBlock, window: Window) -> Claim:
    return Claim(claim_id, owner, node, Amounts(), window, running=False, block=block)


def is_being_drained(host_state: HostState) -> bool:
    blocks = (claim.block for claim in host_state.claims.values() if claim.owner.kind in _DRAINERS)
    return CORDON in host_state.host.taints and any(block and not block.cards_only for block in blocks)


def card_count(ledger: Ledger, node: str) -> int:
    host_state = ledger.host_state(node)
    return len(host_state.host.cards) if host_state else 0


def commitments_on(ledger: Ledger, node: str, window: Window) -> list[str]:
    """Those with a slot on the node in what is left of `window`."""
    host_state = ledger.host_state(node)
    if host_state is None or not host_state.has_holds:
        return []
    window = window.within(Window(ledger.now))
    # A slot that has moved leaves a block behind until the move is stored. A crash could still undo it.
    slots = (
        c
        for c in host_state.claims.values()
        if (c.slot_group and c.window.overlaps(window)) or (c.block and c.owner.kind == RESERVATIONS.name)
    )
    return sorted({(isinstance(c.terms, SlotTerms) and c.terms.commitment) or c.owner.name for c in slots})


def describe_shortage(short: Mapping[str, int]) -> str:
    listed = ", ".join(f"{commitment} by {units}" for commitment, units in sorted(short.items()))
    return f"its drain would leave commitments short: {listed}"


def pods_on(ledger: Ledger, pods: Mapping[str, Pod], node: str) -> Iterator[Pod]:
    """Those being bound to it too."""
    host_state = ledger.host_state(node)
    for claim in host_state.claims.values() if host_state else ():
        pod = pods.get(claim.pod_key)
        if pod and claim.running and claim.owner.kind == "Pod":
            yield pod


def next_cordon(node: Node, *, is_wanted: bool, is_ours: bool) -> tuple[bool, bool]:
    """Whether the node should be cordoned, and whether that cordon is ours. Another's is left as it is."""
    if is_wanted:
        return True, is_ours or not node.spec.unschedulable
    return node.spec.unschedulable and not is_ours, False
