"""Gets one call to one instance, through the queue's owner, at most once.

A call is routed again only when it is certain that no container has seen it: no connection could be made, or
the other replica said that it does not own the queue.
"""

import asyncio
import math
import random
from typing import TypeVar

import aiohttp
from multidict import CIMultiDict

from moorage import clock
from moorage.api.v1alpha1.functions import Function, FunctionVersion, Phase
from moorage.api.v1alpha1.language_models import Balancing
from moorage.functions.decisions.traffic import TrafficSplit, call_shares, takes_calls
from moorage.functions.gateway.auth import Authenticator
from moorage.functions.gateway.call import Call
from moorage.functions.gateway.carriers import Carrier, MisdirectedError
from moorage.functions.gateway.headers import ACCEPTED, MISDIRECTED, PEER, PINNED, WAIT
from moorage.functions.gateway.models import prompt_of, serves, unknown_model
from moorage.functions.gateway.owners import Owners
from moorage.functions.gateway.problems import ProblemError
from moorage.functions.gateway.queue import CallQueue, Worker
from moorage.functions.settings import FunctionSettings
from moorage.functions.state import FunctionsState
from moorage.http.connection_pool import NotSentError

R = TypeVar("R")

_Shares = tuple[list[FunctionVersion], list[int] | None]

_MOST_REFUSALS = 5
_RETRY_SECONDS = 10


class Relay:
    def __init__(
        self, state: FunctionsState, authenticator: Authenticator, owners: Owners, settings: FunctionSettings
    ) -> None:
        self._state = state
        self._authenticator = authenticator
        self._owners = owners
        self._settings = settings
        self._shares: dict[tuple[str, str], _Shares] = {}
        """By function and model, until any function or version changes."""
        state.functions.subscribe(lambda old, new: self._shares.clear())
        state.versions.subscribe(lambda old, new: self._shares.clear())

    def choose(self, function: Function, pinned: FunctionVersion | None, model: str = "") -> FunctionVersion:
        if self._state.draining:
            raise ProblemError(503, "the cluster's functions are drained", 30)
        if pinned:
            takers, weights = [pinned] if takes_calls(pinned) and serves(pinned, model) else [], None
        else:
            takers, weights = self._takers(function, model)
        if not takers:
            raise self._nobody_takes(function, pinned, model)
        return takers[0] if len(takers) == 1 else random.choices(takers, weights)[0]

    def _takers(self, function: Function, model: str) -> _Shares:
        key = (function.metadata.uid, model)
        shares = self._shares.get(key)
        if shares is None:
            shares = self._find_takers(function, model)
            # A caller can make up any number of models that nobody serves.
            if shares[0]:
                self._shares[key] = shares
        return shares

    def _find_takers(self, function: Function, model: str) -> _Shares:
        versions = self._state.versions_of(function)
        takers, weights = call_shares(function, versions)
        if not model or not takers:
            return takers, weights
        kept = [index for index, version in enumerate(takers) if serves(version, model)]
        if kept:
            return [takers[index] for index in kept], weights and [weights[index] for index in kept]
        # Only the version that is on trial has a model that an edit has just added.
        return [one for one in versions if one.on_trial and takes_calls(one) and serves(one, model)], None

    def _nobody_takes(self, function: Function, pinned: FunctionVersion | None, model: str) -> ProblemError:
        versions = [pinned] if pinned else self._state.versions_of(function)
        failing = [version for version in versions if version.phase is Phase.ERROR and serves(version, model)]
        if failing:
            failure = failing[0].status.failure
            cause = f": {failure.message}" if failure else ""
            return ProblemError(503, f"the function's instances keep failing{cause}", _RETRY_SECONDS)
        if model and any(map(takes_calls, versions)):
            return unknown_model(model)
        states = (
            ", ".join(sorted({"KILLED" if v.spec.killed else v.phase for v in versions})) or "it has none"
        )
        if function.spec.traffic and not pinned:
            states = TrafficSplit(function, versions).complaint or states
        return ProblemError(404, f"no version of the function takes calls: {states}")

    async def send(self, call: Call, carrier: Carrier[R]) -> R:
        """The instance's place is held until the carrier returns."""
        refusals = 0
        while True:
            if call.version.spec.llm and call.prompt is None:
                call.prompt = prompt_of(call)
            current = self._current_version(call)
            still_takes = current is not None and self._takes(current, call)
            call.version = current or call.version
            if not still_takes:
                self._choose_again(call)
                continue
            queue = self._owners.queues.get(call.version.metadata.uid)
            try:
                if queue:
                    worker = self._admit(call, queue) or await self._wait(call, queue, first=refusals > 0)
                    if worker:
                        return await self._run(call, queue, worker, carrier)
                    continue
                if call.forwarded:
                    raise ProblemError(MISDIRECTED, "this replica does not own the queue")
                if owner := self._owners.owner(call.version.metadata.uid):
                    return await carrier.to_owner(call, owner.url, self._for_owner(call, owner.token))
            except MisdirectedError as error:
                call.accepted |= error.was_accepted
            except NotSentError:
                refusals += queue is not None
                if refusals >= _MOST_REFUSALS:
                    raise ProblemError(500, "the function's container cannot be reached") from None
            except aiohttp.ClientError as error:
                detail = f"the call was cut off, and may or may not have run ({type(error).__name__})"
                raise ProblemError(502, detail) from None
            if queue is None:
                await asyncio.sleep(0.05)

    def _current_version(self, call: Call) -> FunctionVersion | None:
        """The call's version as it is now. None if it was deleted."""
        version = self._state.versions.get(call.version.key)
        if version is None or version.metadata.uid != call.version.metadata.uid:
            return None
        return version

    def _takes(self, version: FunctionVersion, call: Call) -> bool:
        model = call.prompt.model if call.prompt else ""
        if not serves(version, model):
            return False
        if version is call.version and not (call.accepted or call.forwarded):
            # It took calls when it was chosen, and has not changed since.
            return True
        if not call.accepted:
            return takes_calls(version)
        if version.deployment is None:
            return False
        if call.pinned or version.status.ready_instances:
            return True
        # It would wait for an instance that may never start, although the calls now go to another version.
        takers, _ = self._takers(self._state.functions.get(call.function.key) or call.function, model)
        return not takers or any(taker.key == version.key for taker in takers)

    def _choose_again(self, call: Call) -> None:
        model = call.prompt.model if call.prompt else ""
        if call.forwarded:
            raise ProblemError(MISDIRECTED, "the version takes no calls")
        if call.pinned:
            if not serves(call.version, model):
                raise unknown_model(model)
            raise ProblemError(404, "the version was stopped before the call ran")
        call.function = self._state.functions.get(call.function.key) or call.function
        call.version = self.choose(call.function, None, model)

    def _admit(self, call: Call, queue: CallQueue) -> Worker | None:
        if not call.accepted:
            if len(queue.waiting) >= self._settings.queued_calls:
                raise ProblemError(429, f"the queue is full: {len(queue.waiting)} calls wait", 1)
            self._count(call, queue)
            call.accepted = True
        llm = call.version.spec.llm
        if llm and call.prompt and llm.balancing is Balancing.PREFIX and not call.blocks:
            call.blocks = call.prompt.blocks()
        return queue.take(call.blocks)

    def _count(self, call: Call, queue: CallQueue) -> None:
        spec = call.version.spec
        account = self._account(call)
        now = clock.monotonic()
        if spec.llm and call.prompt:
            call.reservation = queue.token_meter.reserve(spec.llm, call.prompt, call.caller.subject, now)
        if spec.rate_limit and (
            wait := queue.meter.admit(spec.rate_limit, account, call.caller.subject, now)
        ):
            raise ProblemError(429, "the function's rate limit is reached", wait)

    async def _wait(self, call: Call, queue: CallQueue, *, first: bool) -> Worker | None:
        turn = queue.join(call.id, call.blocks, first=first)
        if queue.demand > queue.reported:
            self._owners.work.queue.add_after(call.version.metadata.uid, 0.02)
        try:
            return await turn
        except asyncio.CancelledError:
            queue.leave(call.id, turn)
            raise

    def _account(self, call: Call) -> str:
        return call.caller.account or self._authenticator.account(call.version.metadata.namespace)

    async def _run(self, call: Call, queue: CallQueue, worker: Worker, carrier: Carrier[R]) -> R:
        try:
            headers = call.headers.copy()
            headers.extend(worker.headers)
            headers["NVCF-REQID"] = call.id
            headers["NVCF-SUB"] = call.caller.subject
            headers["NVCF-NCAID"] = self._account(call)
            headers["NVCF-POLL-SECONDS"] = str(max(math.ceil(call.deadline - clock.monotonic()), 0))
            if not worker.url:
                raise NotSentError
            return await carrier.to_instance(call, worker, headers)
        except NotSentError:
            queue.rest(worker, 0.5)
            raise
        finally:
            queue.release(worker)

    def _for_owner(self, call: Call, token: str) -> CIMultiDict[str]:
        headers = call.headers.copy()
        headers["Authorization"] = call.authorization
        headers[PEER] = token
        headers["NVCF-REQID"] = call.id
        headers["function-id"] = call.function.metadata.uid
        headers["function-version-id"] = call.version.metadata.uid
        headers[WAIT] = str(max(math.ceil(call.deadline - clock.monotonic()), 1))
        headers[PINNED] = str(call.pinned)
        if call.accepted:
            headers[ACCEPTED] = "true"
        return headers
