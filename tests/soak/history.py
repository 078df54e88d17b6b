"""The API server's history, read from the etcd that stores it.

Watches on the API server give no order between kinds, and cannot be resumed after it restarts. etcd numbers
every write to any key, so one watch gives the whole order, and a missing number proves a gap.
"""

import base64
import json
import ssl
import time
from collections import defaultdict
from typing import NamedTuple

import aiohttp

from tests.soak.hardware import Hardware

STORE_AS_JSON = "--storage-media-type=application/json"
_EVERY_KEY = {"key": "AA==", "range_end": "AA=="}
_DRA_KINDS = ("resourceclaims", "resourceslices")
_FOLLOWED = {"pods": "pods", "minions": "nodes", "jobs": "jobs", "leases": "leases", "events": "events"}
_FOLLOWED |= {kind: kind for kind in _DRA_KINDS}
_FOLLOWED_GROUPS = ("moorage.dev", "scheduling.x-k8s.io")


class GapError(Exception):
    pass


class Event(NamedTuple):
    revision: int
    seen: float
    """When it was read, which is never before it happened, and on a busy machine may be long after."""
    kind: str
    """The plural, or nothing for a write that only counts towards the numbering."""
    key: str
    item: dict | None
    """None for a deletion."""


class World:
    """Every followed object as of the last event, in `world[kind][key]`."""

    def __init__(self):
        self.revision, self._kinds = 1, defaultdict(dict)
        self.hardware = Hardware(self)

    def __getitem__(self, kind):
        return self._kinds[kind]

    def apply(self, event):
        """Returns the object as it was."""
        if event.revision not in (self.revision, self.revision + 1):
            raise GapError(f"the history has a gap: revision {event.revision} follows {self.revision}")
        self.revision, items = event.revision, self[event.kind]
        old = items.get(event.key)
        if event.item:
            items[event.key] = event.item
        elif old:
            del items[event.key]
        self.hardware.follow(event)
        return old


class History:
    def __init__(self, plane, session):
        flag = next(word for word in plane.etcd.command if word.startswith("--listen-client-urls="))
        self._url, self._session = flag.partition("=")[2], session
        self._tls = ssl.create_default_context(cafile=plane.pki / "ca.crt")
        self._tls.load_cert_chain(plane.pki / "server.crt", plane.pki / "server.key")

    def _post(self, path, body):
        timeout = aiohttp.ClientTimeout(total=None)
        return self._session.post(self._url + path, json=body, ssl=self._tls, timeout=timeout)

    async def latest_revision(self):
        async with self._post("/v3/kv/range", {"key": "AA=="}) as reply:
            return int((await reply.json())["header"]["revision"])

    async def events(self):
        """From the first write on. It ends only by raising GapError."""
        rest = b""
        async with self._post("/v3/watch", {"create_request": _EVERY_KEY | {"start_revision": 1}}) as reply:
            async for chunk in reply.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    result = json.loads(line).get("result")
                    if not result or result.get("canceled"):
                        raise GapError(f"the history has a gap: etcd said {line[:300]}")
                    for change in result.get("events", ()):
                        yield _event(change)
        raise GapError("the history has a gap: etcd ended the watch")


def _event(change):
    pair = change["kv"]
    _, _, head, tail = (*base64.b64decode(pair["key"]).decode().split("/", 3), "", "", "")[:4]
    kind, _, key = tail.partition("/") if head in _FOLLOWED_GROUPS else (_FOLLOWED.get(head, ""), "", tail)
    item = json.loads(base64.b64decode(pair["value"])) if kind and change.get("type") != "DELETE" else None
    if item:
        item["metadata"].pop("managedFields", None)
        if kind in _DRA_KINDS:
            # They are stored in a beta version, which has the same fields and is not served.
            item["apiVersion"] = "resource.k8s.io/v1"
    return Event(int(pair["mod_revision"]), time.time(), kind, key, item)
