"""Serves a Store at the API server's paths, as a Transport."""

import asyncio
import contextlib
import functools
import re
from collections import deque

import msgspec

from moorage import install
from moorage.kube.client import APPLY, STRATEGIC
from moorage.kube.errors import status_error
from moorage.runtime.settings import Settings
from tests.simulation.patches import selects
from tests.simulation.store import BUILT_IN, CLAIMS, Refusal, Resource, Store

_PATH = re.compile(
    r"/apis?/(?P<api_version>v1|[^/]+/[^/]+)(?:/namespaces/(?P<namespace>[^/]+)(?=/))?"
    r"(?:/(?P<plural>[^/]+))?(?:/(?P<name>[^/]+))?(?:/(?P<subresource>[^/]+))?"
)
_KAI_GROUPS = Resource("scheduling.run.ai/v2alpha2", "PodGroup", "podgroups", True, True, {"type": "object"})
_MOST_KEPT_WRITES = 2000


@functools.cache
def resources():
    found = [*BUILT_IN, _KAI_GROUPS]
    for manifest in install.manifests(Settings(overrides=["scheduling.podGroupDefinition=true"])):
        if manifest["kind"] == "CustomResourceDefinition":
            spec = manifest["spec"]
            (version,) = spec["versions"]
            found.append(
                Resource(
                    f"{spec['group']}/{version['name']}",
                    spec["names"]["kind"],
                    spec["names"]["plural"],
                    spec["scope"] == "Namespaced",
                    "status" in version.get("subresources", {}),
                    version["schema"]["openAPIV3Schema"],
                )
            )
    return {(resource.api_version, resource.plural): resource for resource in found}


class ApiServer:
    namespace = "default"

    def __init__(self):
        self.store = Store()
        self._kept = deque(maxlen=_MOST_KEPT_WRITES)
        self._watches = {}
        self.store.listeners.append(self._on_write)

    def compact(self):
        """Forget the history, so that a watch cannot be resumed."""
        self._kept.clear()

    async def send(self, request):
        await asyncio.sleep(0)
        return self.answer(request)

    def answer(self, request, *, fenced=False):
        """`fenced` is for a request from Moorage's own account."""
        with self._refusing(request):
            return msgspec.json.encode(self._answer(request, fenced))

    @contextlib.asynccontextmanager
    async def stream(self, request):
        with self._refusing(request):
            resource, namespace, _, _ = self._locate(request.path)
        since = int(request.params["resourceVersion"])
        oldest = self._kept[0].revision if self._kept else self.store.revision + 1
        writes = asyncio.Queue()
        if since + 1 < oldest:
            writes.put_nowait(Refusal(410, "Expired", "too old resource version"))
        for write in self._kept:
            if write.revision > since and write.resource is resource:
                writes.put_nowait(write)
        watches = self._watches.setdefault((resource.api_version, resource.plural), [])
        watches.append(writes)
        seconds = float(request.params.get("timeoutSeconds", 1800))
        end = asyncio.get_running_loop().call_later(seconds, lambda: writes.put_nowait(self.store.revision))
        try:
            yield self._events(writes, namespace, request.params)
        finally:
            end.cancel()
            watches.remove(writes)

    async def _events(self, writes, namespace, params):
        def is_watched(item):
            return item and namespace in ("", item["metadata"].get("namespace")) and selects(params, item)

        def event(kind, item):
            return msgspec.json.encode({"type": kind, "object": item})

        while True:
            write = await writes.get()
            if isinstance(write, Refusal):
                yield event("ERROR", write.status)
                return
            if isinstance(write, int):
                yield event("BOOKMARK", {"metadata": {"resourceVersion": str(write)}})
                return
            if is_watched(write.new):
                yield event("MODIFIED" if is_watched(write.old) else "ADDED", write.new)
            elif is_watched(write.old):
                meta = write.old["metadata"] | {"resourceVersion": str(write.revision)}
                yield event("DELETED", write.old | {"metadata": meta})

    def _on_write(self, write):
        self._kept.append(write)
        for writes in self._watches.get((write.resource.api_version, write.resource.plural), ()):
            writes.put_nowait(write)

    @contextlib.contextmanager
    def _refusing(self, request):
        try:
            yield
        except Refusal as refusal:
            body = msgspec.json.encode(refusal.status)
            raise status_error(body, f"{request.method} {request.path}") from None

    def _locate(self, path):
        parts = _PATH.fullmatch(path).groupdict("")
        resource = resources().get((parts["api_version"], parts["plural"]))
        if resource is None:
            raise Refusal(404, "", "the server could not find the requested resource")
        return resource, parts["namespace"], parts["name"], parts["subresource"]

    def _discover(self, api_version):
        served = (resource for resource in resources().values() if resource.api_version == api_version)
        return {"resources": [{"name": r.plural, "kind": r.kind, "namespaced": r.namespaced} for r in served]}

    def _answer(self, request, fenced):
        store = self.store
        parts = _PATH.fullmatch(request.path)
        if not parts["plural"]:
            return self._discover(parts["api_version"])
        resource, namespace, name, subresource = self._locate(request.path)
        key = f"{namespace}/{name}" if namespace else name
        params = request.params or {}
        body = msgspec.json.decode(msgspec.json.encode(request.body))
        if request.method == "PATCH" and request.content_type == APPLY and key not in store.items(resource):
            request = request._replace(method="POST")
        manager = params.get("fieldManager", "")
        if resource is CLAIMS and subresource == "status" and manager.startswith("moorage-leader-"):
            store.check_epoch(manager)
        match request.method, subresource:
            case "GET", _ if name:
                return store.get(resource, key)
            case "GET", _:
                items = store.list(resource, namespace, params)
                return {"metadata": {"resourceVersion": str(store.revision)}, "items": items}
            case "POST", "binding":
                return store.bind(key, body, dry_run="dryRun" in params)
            case "POST", "eviction":
                return store.evict(key, body.get("deleteOptions", {}))
            case "POST", "":
                body["metadata"] |= {"namespace": namespace} if namespace else {}
                return store.create(resource, body, fenced=fenced)
            case "PUT", _:
                return store.update(resource, key, body, subresource)
            case "PATCH", _:
                return store.patch(
                    resource, key, body, subresource, strategic=request.content_type == STRATEGIC
                )
            case "DELETE", "":
                return store.delete(resource, key, body or {})
        raise NotImplementedError(f"{request.method} {request.path}")
