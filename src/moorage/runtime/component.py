"""The interface of a component.

Each component's folder has a `component.py` that names its subclass `COMPONENT`.
"""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import msgspec
from aiohttp import web

from moorage.api.conversion import Converter, JointConverter
from moorage.api.crd import CustomKind
from moorage.api.k8s.pods import Pod
from moorage.api.meta import Kind
from moorage.kube.client import Client
from moorage.runtime.audience import Audience
from moorage.runtime.dashboard_rows import DashboardRow
from moorage.runtime.explanations import Explanation
from moorage.runtime.settings import ComponentSection
from moorage.runtime.template import Template

if TYPE_CHECKING:
    from moorage.runtime.runtime import Runtime

Topic = Callable[[Audience, dict[str, Any]], Awaitable[object]]
"""Answers a Query, given who asks and its arguments. A MoorageError that it raises reaches the asker."""


class Rule(NamedTuple):
    """An RBAC rule. `own_namespace` grants it in Moorage's namespace alone."""

    group: str
    resources: tuple[str, ...]
    verbs: tuple[str, ...]
    names: tuple[str, ...] = ()
    own_namespace: bool = False


def reading(*kinds: Kind[Any]) -> tuple[Rule, ...]:
    return tuple(Rule(kind.group, (kind.plural,), ("get", "list", "watch")) for kind in kinds)


class Finding(msgspec.Struct):
    """Something that `audit` found wrong."""

    subject: str
    problem: str


class Component:
    """A component is built even when it is switched off, and by `status` and `explain`, since its claims
    count.

    So the constructor only subscribes to informers and feeds the ledger: it starts and writes nothing.
    """

    name: ClassVar[str]
    section: ClassVar[type[ComponentSection]] = ComponentSection
    kinds: ClassVar[tuple[CustomKind, ...]] = ()
    reads: ClassVar[tuple[Rule, ...]] = ()
    """What the constructor's informers need; always granted."""
    writes: ClassVar[tuple[Rule, ...]] = ()
    """Granted only while the component is switched on."""
    for_viewers: ClassVar[tuple[Kind[Any], ...]] = ()
    """The kinds that Kubernetes' roles view, edit and admin may read in their namespace."""
    for_editors: ClassVar[tuple[Kind[Any], ...]] = ()
    """Those that edit and admin may read and write."""
    converters: ClassVar[tuple[Converter | JointConverter, ...]] = ()
    """The upstream kinds that `moorage convert` rewrites for this component."""

    def __init__(self, runtime: "Runtime") -> None:
        self.runtime = runtime

    @classmethod
    def manifests(cls) -> Sequence[Template]:
        """What the install has while the component is switched on, such as another process: see
        `runtime.manifest_builders`.
        """
        return ()

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        """Routes on the controller's HTTP port. They run on the leader, behind `http.server`'s guards."""
        return ()

    @property
    def ready(self) -> bool:
        """Whether this replica may be sent requests."""
        return True

    async def serve(self) -> None:
        """Runs on every replica, once the caches are loaded."""

    async def take_over(self) -> None:
        """Runs once the lease is won, before the caches catch up and before any component leads."""

    async def lead(self) -> None:
        """Runs on the leader until it is cancelled."""

    def topics(self) -> Mapping[str, Topic]:
        """The Queries that it answers on the leader. An answer holds only what its audience may see."""
        return {}

    async def explanation(self, pod: Pod) -> Explanation | None:
        """For the component that places pods: see `explain_now`."""
        return None

    def explain(self, pod: Pod) -> list[str]:
        """Sentences for `moorage explain`, from the caches alone."""
        return []

    def reword_fix(self, pod: Pod, fix: str) -> str:
        """For a pod that this component made: `explain`'s advice, in the fields that its author wrote."""
        return fix

    def dashboard_rows(self) -> Iterable[DashboardRow]:
        """Rows for the dashboard, from the caches alone. Other work may run between two rows."""
        return ()

    def card_metrics(self) -> Iterable[str]:
        """Prometheus lines for each card and container, on the leader. A scrape can leave them out."""
        return ()

    @classmethod
    async def audit(cls, client: Client) -> list[Finding]:
        """Check the component's promises from a fresh listing, without the ledger."""
        return []
