"""The notes on a Node by which `moorage drain` asks for a drain, and follows it."""

from enum import StrEnum

import msgspec

from moorage.api.meta import GROUP, Object, Wire

DRAIN_REQUEST = f"{GROUP}/drain"
DRAIN_PROGRESS = f"{GROUP}/drain-progress"


class DrainRequest(StrEnum):
    PLAIN = "true"
    FORCE = "force"
    """Go on even if a commitment's slots have nowhere to move."""


class DrainProgress(Wire):
    began_at: int
    cordoned_at: int = 0
    owns_cordon: bool = False
    waits_for: str = ""
    done: bool = False


def drain_request_of(node: Object) -> DrainRequest | None:
    text = node.metadata.annotations.get(DRAIN_REQUEST)
    return next((request for request in DrainRequest if request == text), None)


def drain_progress_of(node: Object) -> DrainProgress | None:
    try:
        return msgspec.json.decode(node.metadata.annotations[DRAIN_PROGRESS], type=DrainProgress)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return None
