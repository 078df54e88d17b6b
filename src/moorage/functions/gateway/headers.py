"""Which headers pass through the gateway, and those that replicas say to each other."""

from collections.abc import Mapping
from functools import lru_cache

from multidict import CIMultiDict

PEER = "Moorage-Peer"
"""Between replicas: the receiver's token. In a reply: the problem is the gateway's, not a container's."""
WAIT = "Moorage-Wait"
ACCEPTED = "Moorage-Accepted"
"""Between replicas: the call was admitted and counted before its queue moved."""
PINNED = "Moorage-Pinned"
"""Between replicas: the caller named the version, so no other may answer."""
VERSION = "Moorage-Version"
MISDIRECTED = 421

_HOP = ("connection", "keep-alive", "proxy-authenticate", "proxy-authorization", "proxy-connection", "te")
_NOT_PASSED = frozenset((*_HOP, "trailer", "transfer-encoding", "upgrade"))
_NOT_SENT = {
    "authorization",
    "host",
    "content-length",
    "expect",
    "function-id",
    "function-version-id",
}
# Some servers read an underscore as a hyphen.
_RESERVED = ("nvcf-", "nvcf_", "moorage-", "moorage_", ":")


def passed(headers: Mapping[str, str], *, inward: bool = False) -> CIMultiDict[str]:
    passes = _passes_inward if inward else _passes_outward
    kept = CIMultiDict([header for header in headers.items() if passes(header[0])])
    named = headers.get("Connection", "keep-alive")
    if named != "keep-alive":
        for name in named.split(","):
            kept.popall(name.strip(), None)
    return kept


@lru_cache(maxsize=1024)
def _passes_outward(name: str) -> bool:
    return name.lower() not in _NOT_PASSED and not name.lower().startswith(_RESERVED)


@lru_cache(maxsize=1024)
def _passes_inward(name: str) -> bool:
    return _passes_outward(name) and name.lower() not in _NOT_SENT


def say_who_called(headers: CIMultiDict[str], address: str, host: str) -> None:
    """As any reverse proxy does. What a proxy in front of this one has said is kept."""
    earlier = headers.popall("X-Forwarded-For", None)
    headers["X-Forwarded-For"] = ", ".join((*earlier, address)) if earlier else address
    headers.setdefault("X-Forwarded-Host", host)
    headers.setdefault("X-Forwarded-Proto", "http")


def stamp(headers: CIMultiDict[str], call_id: str, status: int) -> None:
    headers["NVCF-REQID"] = call_id
    headers["NVCF-STATUS"] = "in-progress" if status == 202 else "fulfilled" if status < 400 else "errored"
