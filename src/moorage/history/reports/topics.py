"""The topics of a Query. An asker in a namespace is answered from that namespace's records alone."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import msgspec
import structlog

from moorage.errors import InputError, MoorageError, quoted
from moorage.history.decisions.questions import Answer, Question
from moorage.history.store.answers import answer
from moorage.history.store.database import Database, DatabaseError
from moorage.runtime.audience import Audience

log = structlog.get_logger()

_LONGEST_SECONDS = 20


class Answers:
    def __init__(self, database: Database) -> None:
        self._database = database
        # One, since each thread that runs Python takes time from the scheduler.
        self._thread = ThreadPoolExecutor(1, "history-reader")

    async def answer(self, shape: type[Question], audience: Audience, arguments: dict[str, Any]) -> Answer:
        try:
            question = msgspec.convert(arguments, shape)
        except msgspec.ValidationError as error:
            raise InputError(f"the question cannot be read: {error}") from error
        if not audience.is_everyone:
            if not question.namespace and len(audience.namespaces) == 1:
                (question.namespace,) = audience.namespaces
            if not audience.sees(question.namespace):
                raise InputError(f"ask about the namespace {quoted(question.namespace)} in that namespace")
        read = partial(answer, self._database, question, seconds=_LONGEST_SECONDS)
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, read)
        except DatabaseError as error:
            if audience.is_everyone:
                raise
            # Its message names the server and the account.
            log.warning("history cannot be read", error=str(error))
            raise MoorageError("history's database did not answer. Try later, or ask for less.") from error
