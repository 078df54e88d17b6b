"""Where a command gets its answers: from the database itself, or from the controller by a Query."""

from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec

from moorage.errors import InputError
from moorage.history.decisions.questions import (
    PAGE_SIZE,
    TOPICS,
    PodQuestion,
    Pods,
    Question,
    WorkloadQuestion,
    Workloads,
)

if TYPE_CHECKING:
    from moorage.kube.client import Client

Source = Callable[[Question], Awaitable[Any]]
"""Gives the answer that `TOPICS` names for the question."""


def database_source(url: str) -> Source:
    from moorage.history.store.answers import answer
    from moorage.history.store.database import Database

    database = Database(url)

    async def ask(question: Question) -> Any:
        return answer(database, _checked(question))

    return ask


def controller_source(client: "Client") -> Source:
    """A question about one namespace is put in that namespace, so that its users may ask it."""
    from moorage.api.meta import SYSTEM_NAMESPACE
    from moorage.kube import queries

    async def ask(question: Question) -> Any:
        topic, shape = TOPICS[type(question)]
        arguments = msgspec.to_builtins(_checked(question))
        return await queries.ask(client, question.namespace or SYSTEM_NAMESPACE, topic, arguments, shape)

    return ask


async def newest_workloads(source: Source, question: WorkloadQuestion, limit: int | None) -> Workloads:
    """Its `more` is set if the limit may have cut some off."""
    found = Workloads(items=[], through=0)
    # With a state, some of each page are left out.
    size = PAGE_SIZE if limit is None or question.states else min(limit + 1, PAGE_SIZE)
    while True:
        page: Workloads = await source(msgspec.structs.replace(question, limit=size, after=found.more))
        found.items += page.items
        found.through = page.through
        found.more = page.more
        if limit is not None and len(found.items) > limit:
            del found.items[limit:]
            found.more = (found.items[-1].submitted.timestamp(), found.items[-1].id)
            return found
        if page.more is None:
            return found


async def pod_pages(source: Source, question: PodQuestion) -> AsyncIterator[Pods]:
    while True:
        page: Pods = await source(question)
        yield page
        if page.more is None:
            return
        question = msgspec.structs.replace(question, after=page.more)


def _checked(question: Question) -> Question:
    """A struct that is made in code has not been held to its limits."""
    try:
        return msgspec.json.decode(msgspec.json.encode(question), type=type(question))
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        raise InputError(f"a filter cannot be used: {error}") from error
