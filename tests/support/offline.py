"""A controller's caches and its dashboard, fed with manifests instead of by an API server."""

import contextlib
import itertools
import time

import msgspec

from moorage.api.meta import moment
from moorage.api.v1alpha1.topologies import TOPOLOGIES
from moorage.controller.components import all_components
from moorage.dashboard.routes import PATH, dashboard_routes
from moorage.dashboard.sign_in import SignIn
from moorage.dashboard.view import Viewer
from moorage.http.server import application, listening
from moorage.kube.authentication import AccessError, Action, User
from moorage.ledger.amounts import Amounts, Share
from moorage.ledger.claims import Claim, Owner, Preemptibility
from moorage.placement.reservations.offers import SlotTerms
from moorage.runtime.runtime import Runtime
from moorage.runtime.settings import Settings
from moorage.scheduling.reports.forecast import queue_waiting_pods

TOKEN = "let-me-in"


class Tokens:
    """TOKEN is an administrator's. `account:NAMESPACE` and `person:NAMESPACE` may list pods there."""

    def __init__(self):
        self.reviews = []

    async def authenticate(self, token):
        kind, _, namespace = token.partition(":")
        names = {TOKEN: "admin", "account": f"system:serviceaccount:{namespace}:a", "person": "ann"}
        if kind not in names:
            raise AccessError(401, "the token is not valid")
        return User(names[kind], groups=(namespace,))

    async def authorize(self, user, action):
        self.reviews.append(action)
        if user.username != "admin" and action != Action("list", "", "pods", user.groups[0]):
            raise AccessError(403, f"{user.username} may not {action}")


class Offline:
    def __init__(self):
        self.runtime = runtime = Runtime(None, Settings())
        runtime.components = [component(runtime) for component in all_components()]
        self.viewer, self._versions = Viewer(runtime), itertools.count(1)
        self.tokens = Tokens()
        self._informers = {kind.name: informer for kind, informer in runtime.informers.items()}
        self._informers["Topology"] = runtime.informers[TOPOLOGIES]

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

    def queue_waiting_pods(self):
        """As a leader has them. Nothing is placed."""
        queue_waiting_pods(self.runtime)

    def remove(self, kind, key):
        self._informers[kind].forget(key)

    @contextlib.asynccontextmanager
    async def serving(self, port=0):
        """The page's address, without a token."""
        app = application(dashboard_routes(self.viewer, SignIn(self.runtime, self.tokens)))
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


def node_claim(pod_key, pool, **status):
    namespace, name = pod_key.split("/")
    spec = {"podRef": {"namespace": namespace, "name": name, "uid": pod_key}, "poolRef": pool}
    return {"kind": "NodeClaim", "metadata": {"name": name}, "spec": spec, "status": status}
