"""The webhook's HTTPS port. Every replica serves it, from its own caches."""

import asyncio
from typing import Any

import msgspec
from aiohttp import web

from moorage.api.k8s.pods import PODS
from moorage.errors import InputError
from moorage.http.server import application, json_response, listening, parse_address
from moorage.kube.errors import KubeError
from moorage.runtime.runtime import Runtime
from moorage.scheduling.controllers.webhook_certificate import WebhookCertificate
from moorage.scheduling.controllers.webhook_enforcement import PROBE_ANSWER, PROBE_KIND, keep_enforced
from moorage.scheduling.decisions.admission import Admission, admit, json_patch
from moorage.scheduling.decisions.creators import with_creator
from moorage.scheduling.routes.evictions import why_eviction_waits
from moorage.scheduling.settings import SchedulingSettings
from moorage.scheduling.webhook_manifests import WEBHOOK_PATH


class _User(msgspec.Struct):
    username: str = ""


class _Request(msgspec.Struct):
    uid: str
    object: dict[str, Any]
    namespace: str = ""
    name: str = ""
    sub_resource: str = msgspec.field(name="subResource", default="")
    dry_run: bool = msgspec.field(name="dryRun", default=False)
    old_object: dict[str, Any] | None = msgspec.field(name="oldObject", default=None)
    user: _User = msgspec.field(name="userInfo", default_factory=_User)


class _Review(msgspec.Struct):
    request: _Request


class Webhook:
    def __init__(self, runtime: Runtime, settings: SchedulingSettings) -> None:
        self._runtime, self._settings = runtime, settings
        self._address = parse_address(settings.webhook.listen, "scheduling.webhook.listen")
        self.identity = WebhookCertificate(runtime, settings.webhook)
        self._names_users = runtime.settings.sections.get("history", {}).get("enabled") is True

    async def serve(self) -> None:
        app = application([web.post(WEBHOOK_PATH, self._review)])
        async with listening(app, *self._address, self.identity.tls):
            await asyncio.gather(self.identity.keep(), keep_enforced(self._runtime.unguarded_client))

    async def _review(self, request: web.Request) -> web.Response:
        asked = msgspec.json.decode(await request.read(), type=_Review).request
        try:
            is_eviction = asked.sub_resource == "eviction"
            answer = (
                await self._review_eviction(asked) if is_eviction else {"allowed": True, **self._admit(asked)}
            )
        except InputError as error:
            answer = {"allowed": False, "status": {"code": 403, "message": str(error)}}
        review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
        return json_response(review | {"response": {"uid": asked.uid, **answer}})

    async def _review_eviction(self, asked: _Request) -> dict[str, Any]:
        options = asked.object.get("deleteOptions")
        dry_run = asked.dry_run or (isinstance(options, dict) and bool(options.get("dryRun")))
        try:
            why = await why_eviction_waits(self._runtime, f"{asked.namespace}/{asked.name}", dry_run=dry_run)
        except KubeError as error:
            why = f"its function could not be given notice: {error}"
        refusal = {"code": 429, "reason": "TooManyRequests", "message": why}
        return {"allowed": False, "status": refusal} if why else {"allowed": True}

    def _admit(self, asked: _Request) -> dict[str, Any]:
        """The answer's patch and warnings. Raises InputError to refuse."""
        item = asked.object
        kind = item.get("kind", PODS.name)
        if kind == PROBE_KIND:
            raise InputError(PROBE_ANSWER)
        if isinstance(meta := item.setdefault("metadata", {}), dict):
            meta.setdefault("namespace", asked.namespace)
        admission = self._admit_pod(item) if kind == PODS.name else Admission(item)
        admitted = admission.pod
        if self._names_users and asked.user.username:
            admitted = with_creator(admitted, asked.old_object, asked.user.username)
        answer: dict[str, Any] = {"warnings": [admission.warning]} if admission.warning else {}
        if patch := list(json_patch(item, admitted)):
            # msgspec writes bytes as base64, which is what the field takes.
            answer |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(patch)}
        return answer

    def _admit_pod(self, pod: dict[str, Any]) -> Admission:
        runtime = self._runtime
        has_dra = runtime.devices.claims.is_served
        return admit(pod, self._settings, runtime.engine, runtime.ledger, has_dra=has_dra)
