"""Asks the controller a question through a Query object, for a user who may not read the whole cluster."""

import asyncio
import contextlib
import secrets
from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

from moorage import clock
from moorage.api.k8s.pods import PODS, Pod
from moorage.api.meta import SYSTEM_NAMESPACE, Kind, ObjectMeta
from moorage.api.v1alpha1.queries import LARGEST_ARGUMENTS, QUERIES, Query, QueryPhase, QuerySpec
from moorage.backoff import Backoff
from moorage.errors import InputError, MoorageError, quoted
from moorage.kube.client import Client
from moorage.kube.errors import ForbiddenError, KubeError, NotFoundError

S = TypeVar("S")

_PATIENCE_SECONDS = 25
_LOOK_BACKOFF = Backoff(0.02, 0.5)


class NoAnswerError(MoorageError):
    """The controller is down, busy or too old, or this user may not ask it."""


async def ask(
    client: Client,
    namespace: str,
    topic: str,
    arguments: Mapping[str, Any],
    shape: type[S],
    *,
    seconds: float = _PATIENCE_SECONDS,
) -> S:
    """The answer covers that one namespace, or for Moorage's own namespace the whole fleet."""
    created = await _create(client, namespace, topic, arguments)
    try:
        status = (await _answered(client, created, seconds)).status
    finally:
        # The controller deletes it in the end.
        with contextlib.suppress(KubeError):
            await client.delete(QUERIES, created)
    if status.phase is QueryPhase.INVALID:
        raise InputError(status.message)
    if status.phase is QueryPhase.FAILED:
        raise MoorageError(status.message)
    try:
        return msgspec.json.decode(status.answer, type=shape)
    except msgspec.DecodeError as error:
        raise MoorageError(f"the answer cannot be read. Use the controller's version: {error}") from error


async def pods_instead(client: Client, namespace: str, unanswered: NoAnswerError) -> list[Pod]:
    """What is left to go by. Raises `unanswered` again for a user who may not list them either."""
    try:
        return await client.list(PODS, namespace)
    except ForbiddenError:
        raise unanswered from None


async def may_read_the_fleet(client: Client, kind: Kind[Any] = PODS) -> bool:
    """Whether this user may list a kind across the whole cluster. Any user may ask the API server that."""
    review = {"spec": {"resourceAttributes": {"verb": "list", "group": kind.group, "resource": kind.plural}}}
    answer = await client.call("POST", "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews", review)
    return bool(msgspec.json.decode(answer)["status"]["allowed"])


async def _create(client: Client, namespace: str, topic: str, arguments: Mapping[str, Any]) -> Query:
    encoded = msgspec.json.encode(arguments).decode()
    if len(encoded) > LARGEST_ARGUMENTS:
        raise InputError(f"the question has {len(encoded)} characters, and the most is {LARGEST_ARGUMENTS}")
    meta = ObjectMeta(name=f"{topic}-{secrets.token_hex(6)}", namespace=namespace)
    try:
        return await client.create(QUERIES, Query(meta, QuerySpec(topic, encoded)))
    except ForbiddenError as error:
        if error.code == 401:
            raise
        if namespace == SYSTEM_NAMESPACE:
            raise NoAnswerError("you may not ask Moorage about the whole fleet. Leave out -A.") from error
        raise NoAnswerError(
            f"you may not ask Moorage about the namespace {quoted(namespace, 63)}: that takes the role edit "
            "there. Name your own with -n."
        ) from error
    except NotFoundError as error:
        if error.reason:
            raise InputError(f"there is no namespace {quoted(namespace, 63)}") from error
        raise NoAnswerError("the cluster has no kind Query: Moorage is not installed, or is older") from error


async def _answered(client: Client, query: Query, seconds: float) -> Query:
    meta = query.metadata
    deadline = clock.monotonic() + seconds
    looks = 0
    while clock.monotonic() < deadline:
        looks += 1
        await asyncio.sleep(_LOOK_BACKOFF.jittered(looks))
        latest = await client.get(QUERIES, meta.name, meta.namespace)
        if latest is None:
            raise NoAnswerError(f"the Query {query.key} was deleted before it was answered")
        if latest.status.phase:
            return latest
    raise NoAnswerError(f"Moorage's controller did not answer in {seconds:g} s. It may be down.")
