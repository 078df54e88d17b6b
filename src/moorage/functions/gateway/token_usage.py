"""Adds up the tokens of each team, key and model, and stores them as TokenRecords.

A replica writes only records of its own, and each write holds its totals. So a write whose reply was lost is
just made again, and nothing is counted twice.
"""

import asyncio
import contextlib
from datetime import date, timedelta

import structlog

from moorage import clock
from moorage.api.meta import ObjectMeta
from moorage.api.v1alpha1.language_models import TOKEN_RECORDS, TokenCount, TokenRecord, TokenRecordSpec
from moorage.functions.decisions.tokens import Tokens
from moorage.functions.gateway.auth import Authenticator
from moorage.functions.gateway.call import Call
from moorage.functions.gateway.call_log import CallLog
from moorage.kube.client import Client
from moorage.kube.errors import KubeError, NotFoundError

log = structlog.get_logger()
_SAVE_SECONDS = 5
_COUNTS_IN_A_RECORD = 500
_DAY_SECONDS = 86_400
_EPOCH = date(1970, 1, 1)


class TokenUsage:
    def __init__(
        self, client: Client, authenticator: Authenticator, call_log: CallLog, replica: str, keep_days: int
    ) -> None:
        self._client = client
        self._authenticator = authenticator
        self._call_log = call_log
        self._replica = replica
        self._keep_days = keep_days
        self._day = 0
        self._counts: dict[tuple[str, str, str], tuple[TokenCount, TokenRecord]] = {}
        """Today's, each with the record that it is in."""
        self._unsaved: dict[str, TokenRecord] = {}
        self._serial = 0
        self._pruned_on = 0

    def count(self, call: Call, model: str, tokens: Tokens, first_output_at: float | None) -> None:
        if call.reservation:
            call.reservation.settle(tokens.input + tokens.output)
        now = clock.now()
        self._call_log.metered(call, model, tokens, first_output_at, now)
        team = call.caller.account or self._authenticator.account(call.version.metadata.namespace)
        count, record = self._count_for(team, call.caller.subject, model, now)
        count.calls += 1
        count.input_tokens += tokens.input
        count.cached_tokens += tokens.cached
        count.output_tokens += tokens.output
        count.estimated_calls += tokens.is_estimate
        self._unsaved[record.metadata.name] = record

    def _count_for(self, team: str, key: str, model: str, now: float) -> tuple[TokenCount, TokenRecord]:
        today = int(now // _DAY_SECONDS)
        if today != self._day:
            self._day = today
            self._counts = {}
        if known := self._counts.get((team, key, model)):
            return known
        if len(self._counts) % _COUNTS_IN_A_RECORD:
            _, record = next(reversed(self._counts.values()))
        else:
            self._serial += 1
            day = _EPOCH + timedelta(today)
            record = TokenRecord(ObjectMeta(f"{day}-{self._replica}-{self._serial}"), TokenRecordSpec(day))
        count = TokenCount(team, key, model)
        record.spec.counts += (count,)
        self._counts[team, key, model] = (count, record)
        return count, record

    async def keep_saving(self) -> None:
        try:
            while True:
                await asyncio.sleep(_SAVE_SECONDS)
                try:
                    await self.save()
                    await self._prune()
                except KubeError as error:
                    log.warning("token usage cannot be stored yet", error=str(error))
        finally:
            with contextlib.suppress(KubeError, TimeoutError):
                async with asyncio.timeout(_SAVE_SECONDS):
                    await self.save()

    async def save(self) -> None:
        for name in list(self._unsaved):
            record = self._unsaved.pop(name)
            try:
                await self._write(record)
            except BaseException:
                self._unsaved[name] = record
                raise

    async def _write(self, record: TokenRecord) -> None:
        try:
            await self._client.patch(TOKEN_RECORDS, record, {"spec": record.spec})
        except NotFoundError:
            await self._client.create(TOKEN_RECORDS, record)

    async def _prune(self) -> None:
        """Once on each day on which this replica counts any."""
        if self._pruned_on == self._day:
            return
        oldest = _EPOCH + timedelta(max(self._day - self._keep_days + 1, 0))
        for record in await self._client.list(TOKEN_RECORDS):
            if record.spec.day < oldest:
                await self._client.delete(TOKEN_RECORDS, record)
        self._pruned_on = self._day
