"""Answers each namespace's Queries one at a time, oldest first, and deletes those that were left behind.

A namespace is one key of the work queue, so a flood of questions from one delays no other.
"""

import asyncio
import contextlib
from typing import Any

import msgspec
from prometheus_client import Counter

from moorage import clock
from moorage.api.fields import seconds
from moorage.api.meta import SYSTEM_NAMESPACE, revision
from moorage.api.v1alpha1.queries import KEPT_SECONDS, LARGEST_ANSWER, QUERIES, Query, QueryPhase, QueryStatus
from moorage.containment import Source, Subject, report
from moorage.errors import InputError, MoorageError, quoted
from moorage.kube.errors import NotFoundError
from moorage.kube.informer import Informer
from moorage.kube.reconciler import Reconciler, Requeue, write_status
from moorage.runtime.audience import Audience
from moorage.runtime.runtime import Runtime

MOST_WRITES_A_SECOND = 10
"""For one namespace."""
_NAMESPACES_AT_ONCE = 8
_MOST_UNANSWERED = 32
_ANSWER_SECONDS = 20


class QueryController:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        # It is not a shared informer, since a standby and a command's snapshot have no use for it.
        self._queries = Informer(runtime.client, QUERIES, optional=True)
        self._by_namespace: dict[str, dict[str, Query]] = {}
        self._topics = {name: topic for one in runtime.components for name, topic in one.topics().items()}
        self._work = Reconciler("query", self._reconcile, workers=_NAMESPACES_AT_ONCE)
        self._answered = Counter("moorage_queries", "Queries answered.", ["phase"], registry=runtime.metrics)

    async def run(self) -> None:
        self._queries.subscribe(self._on_query)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._queries.run())
            await self._work.run()

    def _on_query(self, old: Query | None, new: Query | None) -> None:
        query = new or old
        assert query is not None
        namespace = query.metadata.namespace
        stored = self._by_namespace.setdefault(namespace, {})
        stored.pop(query.key, None)
        if new and not new.metadata.deletion_timestamp:
            stored[new.key] = new
        if stored:
            self._work.queue.add(namespace)
        else:
            del self._by_namespace[namespace]

    async def _reconcile(self, namespace: str) -> Requeue | None:
        """Makes one write at most, and then rests, which bounds the namespace's rate of writes."""
        stored = sorted(self._by_namespace.get(namespace, {}).values(), key=revision)
        if not stored:
            return None
        unanswered = [query for query in stored if not query.status.phase and not _is_stale(query)]
        oldest = min(stored, key=_expiry)
        if unanswered:
            await self._answer(unanswered[0], is_flooded=len(unanswered) > _MOST_UNANSWERED)
        elif _is_stale(oldest):
            await self._runtime.client.delete(QUERIES, oldest)
            self._queries.record_gone(oldest)
        else:
            return Requeue(_expiry(oldest))
        await asyncio.sleep(1 / MOST_WRITES_A_SECOND)
        return Requeue(clock.now())

    async def _answer(self, query: Query, *, is_flooded: bool) -> None:
        if is_flooded:
            why = f"more than {_MOST_UNANSWERED} questions from this namespace wait. Try again later."
            status = QueryStatus(QueryPhase.FAILED, message=why)
        else:
            status = await self._status(query)
        self._answered.labels(status.phase).inc()
        # The asker may have given up.
        with contextlib.suppress(NotFoundError):
            self._queries.record(await write_status(self._runtime.client, QUERIES, query, status))

    async def _status(self, query: Query) -> QueryStatus:
        audience = self._audience(query.metadata.namespace)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return QueryStatus(QueryPhase.ANSWERED, await self._encoded_answer(query, audience))
        except msgspec.ValidationError as error:
            return QueryStatus(QueryPhase.INVALID, message=f"spec.arguments: {error}")
        except MoorageError as error:
            phase = QueryPhase.INVALID if isinstance(error, InputError) else QueryPhase.FAILED
            return QueryStatus(phase, message=str(error))
        except TimeoutError:
            return QueryStatus(QueryPhase.FAILED, message=f"the answer took more than {_ANSWER_SECONDS} s")
        except Exception as error:
            report(Source.RECONCILE, Subject(QUERIES.name, query.key), error)
            return QueryStatus(QueryPhase.FAILED, message="the controller failed. Its log says why.")

    def _audience(self, namespace: str) -> Audience:
        """Whoever may ask in Moorage's own namespace is an administrator."""
        if namespace == SYSTEM_NAMESPACE:
            return Audience.everyone()
        return Audience.of_namespace(self._runtime, namespace)

    async def _encoded_answer(self, query: Query, audience: Audience) -> str:
        topic = self._topics.get(query.spec.topic)
        if topic is None:
            raise MoorageError(
                f"the controller answers nothing about {quoted(query.spec.topic)}: "
                "that part of Moorage is switched off, or is older than this command"
            )
        try:
            arguments = msgspec.json.decode(query.spec.arguments or "{}", type=dict[str, Any])
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"spec.arguments is not a JSON object: {error}") from error
        answer = msgspec.json.encode(await topic(audience, arguments))
        if len(answer) > LARGEST_ANSWER:
            raise InputError(f"the answer is over {LARGEST_ANSWER // 1000} kB. Ask for less.")
        return answer.decode()


def _expiry(query: Query) -> float:
    return seconds(query.metadata.creation_timestamp, 0) + KEPT_SECONDS


def _is_stale(query: Query) -> bool:
    return _expiry(query) <= clock.now()
