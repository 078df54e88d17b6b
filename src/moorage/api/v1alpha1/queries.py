"""The Query kind: one question to the controller from somebody who has rights in one namespace.

It is an ordinary custom resource, and not an aggregated API. So RBAC alone decides who may ask, any
kubeconfig will do, and a controller that is down holds up neither discovery nor a namespace's deletion.
"""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind, rule
from moorage.api.meta import API, Kind, Object, Wire

LARGEST_ARGUMENTS = 8192
LARGEST_ANSWER = 900_000
"""Bytes. etcd takes an object of up to 1.5 MiB, and the answer is escaped once more inside it."""
KEPT_SECONDS = 60


class QueryPhase(StrEnum):
    ANSWERED = "Answered"
    INVALID = "Invalid"
    FAILED = "Failed"


class QuerySpec(Wire):
    topic: Annotated[str, Meta(max_length=63, description="What is asked about, such as queue.")]
    arguments: Annotated[
        str, Meta(max_length=LARGEST_ARGUMENTS, description="The topic's arguments, as a JSON object.")
    ] = ""


class QueryStatus(Wire):
    phase: Annotated[QueryPhase | None, Meta(description="Absent until the controller has answered.")] = None
    answer: Annotated[str, Meta(description="As JSON. Its shape is the command line's own.")] = ""
    message: Annotated[str, Meta(description="Why there is no answer.")] = ""


class Query(Object):
    """A question from the command line. The controller answers in its status, and soon deletes it."""

    spec: Annotated[QuerySpec, rule("self == oldSelf", "a Query cannot change: make another")]
    status: QueryStatus = msgspec.field(default_factory=QueryStatus)


QUERIES = Kind(API, "Query", "queries", Query, namespaced=True)
QUERY_DEFINITION = CustomKind(QUERIES, (Column("Topic", ".spec.topic"), Column("Phase", ".status.phase")))
