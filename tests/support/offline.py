"""A controller's caches and its dashboard, fed with manifests instead of by an API server."""

import contextlib
import itertools
import time

import msgspec

from moorage.api.meta import moment
from moorage.controller.components import all_components
from moorage.dashboard.routes import PATH, dashboard_routes
from moorage.dashboard.view import Viewer
from moorage.http.server import application, listening
from moorage.kube.authentication import AccessError
from moorage.ledger.amounts import Amounts, Share
from moorage.ledger.claims import Claim, Owner, Preemptibility
from moorage.placement.reservations.offers import SlotTerms
from moorage.runtime.runtime import Runtime
from moorage.runtime.settings import Settings

TOKEN = "let-me-in"


class OneToken:
    async def check(self, token, action):
        if token != TOKEN:
            raise AccessError(401, "the token is not valid")


class Offline:
    def __init__(self):
        self.runtime = runtime = Runtime(None, Settings())
        runtime.components = [component(runtime) for component in all_components()]
        self.viewer, self._versions = Viewer(runtime), itertools.count(1)
        self._informers = {kind.name: informer for kind, informer in runtime.informers.items()}

    def add(self, *manifests):
        for manifest in manifests:
            meta = manifest["metadata"]
            stored = {
                "uid": f"{meta.get('namespace')}/{meta['name']}",
                "creationTimestamp": moment(time.time()),
            }
            stored |= {**meta, "resourceVersion": str(next(self._versions))}
            raw = msgspec.Raw(msgspec.json.encode(manifest | {"metadata": stored}))
            informer = self._informers[manifest["kind"]]
            informer.store(raw)
            assert not informer.unreadable

    def remove(self, kind, key):
        self._informers[kind].forget(key)

    @contextlib.asynccontextmanager
    async def serving(self, port=0):
        """The page's address, without a token."""
        app = application(dashboard_routes(self.viewer, OneToken()))
        async with listening(app, "127.0.0.1", port) as port:
            yield f"http://127.0.0.1:{port}{PATH}"


def holding(node, card, mib, cores=0):
    """A pod's allocation of one card."""
    return f"GPU-{node}-{card},NVIDIA,{mib},{cores}:;"


def slot(name, node, cards, team, *, lent=False, mib=16000):
    """The ledger's claim for whole cards that the commitment `name` holds now."""
    shares = {f"GPU-{node}-{card}": Share(mib, 100, 1) for card in cards}
    return Claim(
        f"{name}-{node}",
        Owner("Reservation", "", f"{name}-{node}"),
        node,
        Amounts({}, shares),
        running=False,
        preemptibility=Preemptibility.MOVABLE,
        lent=lent,
        team=team,
        slot_group=team,
        terms=SlotTerms(name, team),
    )


def refused(manifest, message, reason="Unschedulable"):
    condition = {"type": "PodScheduled", "status": "False", "reason": reason, "message": message}
    return manifest | {"status": {"conditions": [condition]}}
