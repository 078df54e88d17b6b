"""Classes RunPod's refusals. A 400 tells a shortage from a broken rule by its text alone.

In order of precedence: a rate limit; a 5xx, which proves nothing unless it names a shortage; words about the
image, since "image not available" must not read as a shortage; the account; the card; the rest.
"""

import re

import msgspec

from moorage.burst.provider import Fault

_IMAGE = re.compile(r"\b(registry|registries|image|pull|manifest)")
_BALANCE = re.compile(r"balance is too low|add funds|insufficient (funds|balance)")
_SHORTAGE = re.compile(
    r"no longer any instances|no instances? (currently )?available|out of capacity|no capacity|sold out"
    r"|does not have the resources"
)
_DISK_CAP = re.compile(r"disk must be less than")
_NAMED_CARD = re.compile(r"invalid gpu|unknown gpu|gpu type")


class _Problem(msgspec.Struct):
    title: str = ""
    detail: str = ""
    errors: list[str] | None = None
    error: str = ""
    message: str = ""


def problem_text(body: bytes) -> str:
    """Empty for anything but RunPod's own JSON, such as a gateway's page."""
    try:
        problem = msgspec.json.decode(body, type=_Problem)
    except (msgspec.DecodeError, ValueError):
        return ""
    words = problem.detail or problem.error or problem.message or problem.title
    return "; ".join(filter(None, (words, *(problem.errors or ()))))


def classify(status: int, text: str) -> Fault:
    text = text.lower()
    shortage = Fault.DENIED if "disk space" in text else Fault.NO_CAPACITY
    if status == 429:
        return Fault.THROTTLED
    if status in (400, 500) and _DISK_CAP.search(text):
        return Fault.REJECTED
    if not 400 <= status < 500 or status == 408:
        return (
            shortage
            if status == 500 and _SHORTAGE.search(text) and not _IMAGE.search(text)
            else Fault.UNKNOWN
        )
    if _IMAGE.search(text):
        return Fault.IMAGE_PULL
    if status == 422:
        # It may quote the request, and one pod's words must not block the provider for all.
        return Fault.UNSUPPORTED_ACCELERATOR if _NAMED_CARD.search(text) else Fault.INVALID_REQUEST
    if status == 401:
        return Fault.AUTH
    if status == 402 or _BALANCE.search(text):
        return Fault.BILLING
    if _SHORTAGE.search(text):
        return shortage
    if status == 403:
        return Fault.DENIED
    if _NAMED_CARD.search(text) or "unsupported" in text:
        return Fault.UNSUPPORTED_ACCELERATOR
    # A shortage has no code, and its words change.
    return Fault.UNEXPLAINED if status == 400 else Fault.REJECTED
