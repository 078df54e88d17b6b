"""Whether a small pod could wait for ever behind smaller ones."""

from msgspec.structs import replace

from moorage.ledger.ledger import Ledger
from moorage.placement.engine.engine import Engine, most_copies
from moorage.placement.model.reasons import Refusal
from moorage.placement.model.requests import CardRequest, Request
from moorage.placement.packing.table import CapacityView

_LEAST_OF_A_CARD = (CardRequest(memory_mib=1),)


def has_too_little_room(engine: Engine, ledger: Ledger, request: Request, refusal: Refusal) -> bool:
    """Whether a host that could take the request when empty has room now, but only for less."""
    if not refusal.filtered.any():
        return False
    least = replace(request, resources=(), card_requests=_LEAST_OF_A_CARD if request.card_requests else ())
    hosts = refusal.filtered & (most_copies(engine.cycle_state(ledger, least), None) > 0)
    return bool(
        hosts.any() and most_copies(engine.cycle_state(ledger, request), CapacityView.EMPTY)[hosts].any()
    )
