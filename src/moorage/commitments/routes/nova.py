"""Nova's route, and the loops that list its VMs and keep their failover slots."""

import asyncio
import contextlib
import itertools
import random

import msgspec
import structlog
from aiohttp import web
from prometheus_client import Counter

from moorage import clock
from moorage.api.fields import seconds
from moorage.api.meta import GROUP
from moorage.api.v1alpha1.reservations import RESERVATIONS
from moorage.commitments.controllers.batches import Batches, settle_on
from moorage.commitments.controllers.store import Store
from moorage.commitments.decisions.nova.answer import Answer, answer
from moorage.commitments.decisions.nova.failover import Pass
from moorage.commitments.decisions.nova.wire import Question
from moorage.commitments.openstack import OpenStack
from moorage.commitments.routes.authentication import MOST_WAITING, OpenStackAuthenticator, UrlPassword
from moorage.errors import MoorageError
from moorage.http.server import json_response
from moorage.kube.authentication import Action
from moorage.runtime.runtime import Runtime

log = structlog.get_logger()

_MISSED_LISTINGS = 5
_STATUSES = (200, 400, 401, 403, 429, 500, 503)


class NovaService:
    def __init__(self, runtime: Runtime, store: Store, batches: Batches, openstack: OpenStack | None) -> None:
        self._runtime, self._store, self._batches, self._openstack = runtime, store, batches, openstack
        self._state, self._settings = store.state, store.state.settings
        self._dice = random.Random()
        self._listed_at: float | None = None
        self._holding: set[asyncio.Task[None]] = set()
        secret_name = self._settings.nova.secret_ref
        self.password = UrlPassword(runtime.client, secret_name) if secret_name else None
        self._replies = Counter(
            "moorage_nova_replies", "Replies to Nova's scheduler.", ("status",), registry=runtime.metrics
        )
        # A series that appears at 1 shows no increase, so each starts at 0.
        for status in _STATUSES:
            self._replies.labels(status)

    def routes(self, authenticator: OpenStackAuthenticator) -> list[web.RouteDef]:
        action = Action("create", GROUP, RESERVATIONS.plural) if self._settings.nova.authenticate else None
        guarded = authenticator.guard(self._schedule, action, password=self.password)

        async def counted(request: web.Request) -> web.StreamResponse:
            """Nova only logs a refusal, and boots the VM as if there were no commitments."""
            response = await guarded(request)
            self._replies.labels(response.status).inc()
            return response

        return [web.post("/scheduler/nova/external", counted)]

    def require_inventory(self) -> None:
        """Raises MoorageError if Nova is configured and its list of VMs is missing or stale."""
        nova, listed_at = self._settings.nova, self._listed_at
        if nova.url and (
            not listed_at or clock.now() - listed_at > _MISSED_LISTINGS * nova.inventory_seconds
        ):
            raise MoorageError("the list of VMs from commitments.nova.url is missing or stale")

    async def _schedule(self, request: web.Request, request_id: str) -> web.Response:
        question = msgspec.json.decode(await request.read(), type=Question)
        if question.checked_options().read_only:
            self._runtime.advance_ledger()
            return json_response({"hosts": answer(self._state, question, self._dice).hosts})
        hosts = await self._answer_in_time(question, request_id)
        theirs = question.context and question.context.request_id
        log.info("VM scheduled", vm=question.spec.data.instance_uuid, hosts=hosts[:3], nova_request_id=theirs)
        return json_response({"hosts": hosts})

    async def _answer_in_time(self, question: Question, request_id: str) -> list[str]:
        """The hold is stored first, unless that would take so long that Nova gives up. Then it follows."""
        if len(self._holding) >= MOST_WAITING:
            raise MoorageError(f"{MOST_WAITING} holds are waiting to be stored already")
        decided: Answer | None = None
        assumed = contextlib.ExitStack()

        def decide() -> Answer:
            """The room is held from here on, lock or no lock, so the next call cannot be given it too."""
            nonlocal decided
            if decided is None:
                # If this fails Nova gets an error, and nothing is to be held later.
                decided = Answer([], {}, {})
                decided = self._decide(question)
                assumed.enter_context(self._store.assuming(decided.holds))
            return decided

        async def hold() -> None:
            with assumed:
                async with self._batches.exclusive():
                    _, holds, decisions = decide()
                    for name, spec in holds.items():
                        await self._store.write(self._store.reservations, name, spec, request_id)
                    self._store.decisions |= decisions

        holding = asyncio.create_task(hold())
        self._holding.add(holding)
        holding.add_done_callback(self._on_held)
        await asyncio.wait([holding], timeout=self._settings.nova.answer_seconds)
        if holding.done():
            holding.result()
        else:
            log.warning("VM is answered before its hold is stored", vm=question.spec.data.instance_uuid)
        return decide().hosts

    def _decide(self, question: Question) -> Answer:
        """A VM has one hold, which cannot be replaced while it is being stored."""
        self._runtime.advance_ledger()
        decided = answer(self._state, question, self._dice)
        for name, wanted in decided.holds.items():
            if not self._store.unsettled(name):
                continue
            held = self._state.slots.get(name)
            if held and (held.target_host, held.resources) == (wanted.target_host, wanted.resources):
                return Answer(decided.hosts, {}, {})
            raise MoorageError(f"an earlier change to the hold {name} has not been stored yet")
        return decided

    def _on_held(self, holding: asyncio.Task[None]) -> None:
        self._holding.discard(holding)
        if not holding.cancelled() and (error := holding.exception()):
            log.info("no hold is stored", error=str(error))

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            if self._openstack and self._settings.nova.url:
                group.create_task(self._list_forever(self._openstack, self._settings.nova.url))
            if self._settings.failover.enabled:
                group.create_task(self._cover_forever())

    async def _list_forever(self, openstack: OpenStack, url: str) -> None:
        while True:
            try:
                self._state.inventory = await openstack.servers(url)
                self._listed_at = clock.now()
            except MoorageError as error:
                log.warning("VMs cannot be listed", error=str(error))
            await asyncio.sleep(self._settings.nova.inventory_seconds)

    async def _cover_forever(self) -> None:
        for turn in itertools.count():
            await asyncio.sleep(self._settings.failover.interval_seconds)
            try:
                self.require_inventory()
                async with self._batches.exclusive():
                    await self._cover(turn)
            except MoorageError as error:
                log.warning("failover pass failed", error=str(error))

    async def _cover(self, turn: int) -> None:
        store, now = self._store, self._state.now
        stale = now - self._settings.failover.revalidation_seconds
        unproven = [
            name
            for name, slot in store.reservations.items.items()
            if (report := slot.status.failover_reservation)
            and seconds(report.acknowledged_at, 0) < max(seconds(report.last_changed, 0), stale)
        ]
        done = await settle_on(lambda: Pass(self._state).run(turn, unproven))
        with store.assuming(done.draft.changed):
            for name, slot in done.draft.changed.items():
                await store.write(store.reservations, name, slot, "")
        for name in done.acknowledged:
            store.acknowledged[name] = now
            await store.report_slot(name)
