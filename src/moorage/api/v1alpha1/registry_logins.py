"""A login to a registry, which the functions and tasks of its namespace use without naming it."""

from enum import StrEnum
from typing import Annotated

import msgspec
from msgspec import Meta

from moorage.api.crd import Column, CustomKind
from moorage.api.fields import PlainStatus
from moorage.api.meta import API, Kind, Object, Wire
from moorage.api.v1alpha1.functions import Name, Tags

Hostname = Annotated[str, Meta(max_length=260, pattern="^[a-z0-9][-a-z0-9.]*(:[0-9]{1,5})?$")]
TOKEN_KEY = "token"


class ArtifactType(StrEnum):
    CONTAINER = "CONTAINER"
    MODEL = "MODEL"
    RESOURCE = "RESOURCE"


class RegistryLoginSpec(Wire):
    hostname: Hostname
    """The registry's host, with its port if it has one."""
    artifact_types: Annotated[tuple[ArtifactType, ...], Meta(min_length=1, max_length=3)]
    """What it is used for: images, models or other files."""
    secret_name: Annotated[
        Name, Meta(description="A pull Secret. For downloads, its key `token` is sent as a bearer token.")
    ]
    name: Annotated[str, Meta(max_length=128)] = ""
    """A name for people."""
    description: Annotated[str, Meta(max_length=256)] = ""
    """For people."""
    tags: Tags = ()
    """Free words, kept for NVCF's clients."""


class RegistryLogin(Object):
    """A login to a registry, which the functions and tasks of its namespace use without naming it."""

    spec: RegistryLoginSpec
    status: PlainStatus = msgspec.field(default_factory=PlainStatus)


def login_secret(login_name: str) -> str:
    """The Secret that the gateway writes for a login that it was given."""
    return f"moorage-registry-{login_name}"


REGISTRY_LOGINS = Kind(API, "RegistryLogin", "registrylogins", RegistryLogin, namespaced=True)
DEFINITION = CustomKind(
    REGISTRY_LOGINS, (Column("Hostname", ".spec.hostname"), Column("For", ".spec.artifactTypes"))
)
