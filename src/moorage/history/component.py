"""The component that records history, and answers questions about it. While it is off it does nothing."""

import asyncio
import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import structlog

from moorage.api.k8s.jobs import JOBS
from moorage.api.meta import SYSTEM_NAMESPACE
from moorage.api.v1alpha1.creators import BUILT_IN_OWNERS, POLICY
from moorage.errors import InputError, MoorageError
from moorage.history.controllers.users import POLICY_BINDINGS
from moorage.history.decisions.questions import TOPICS, Answer, Question
from moorage.history.settings import URL_SECRET, URL_VARIABLE, HistorySettings
from moorage.runtime.audience import Audience
from moorage.runtime.component import Component, Topic
from moorage.runtime.manifest_builders import CONTROLLER, RBAC, manifest
from moorage.runtime.runtime import Runtime
from moorage.runtime.template import Setting, Template

if TYPE_CHECKING:
    from moorage.history.reports.topics import Answers
    from moorage.history.store.database import Database

log = structlog.get_logger()

_ROLE = "moorage-history"


class HistoryComponent(Component):
    name = "history"
    section = HistorySettings

    def __init__(self, runtime: Runtime) -> None:
        super().__init__(runtime)
        self._database: Database | None = None
        self._answers: Answers | None = None
        self._why_not = "history is starting. Try again in a moment."

    @classmethod
    def manifests(cls) -> Sequence[Template]:
        """A role of its own, since the settings name some of the kinds that it reads."""
        rules: list[Template] = [
            {"apiGroups": [group], "resources": list(names), "verbs": ["get"]}
            for group, names in BUILT_IN_OWNERS.items()
        ]
        rules += [
            {
                "apiGroups": Setting("history.ownerGroups"),
                "resources": Setting("history.ownerResources"),
                "verbs": ["get"],
            },
            {"apiGroups": [JOBS.group], "resources": [JOBS.plural], "verbs": ["list", "watch"]},
            {
                "apiGroups": [POLICY_BINDINGS.group],
                "resources": [POLICY_BINDINGS.plural],
                "resourceNames": [POLICY],
                "verbs": ["list", "watch"],
            },
        ]
        role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": _ROLE}
        subjects = [{"kind": "ServiceAccount", "name": CONTROLLER, "namespace": SYSTEM_NAMESPACE}]
        return [
            manifest(f"{RBAC}/v1", "ClusterRole", _ROLE, local=False, rules=rules),
            manifest(f"{RBAC}/v1", "ClusterRoleBinding", _ROLE, local=False, roleRef=role, subjects=subjects),
        ]

    def topics(self) -> Mapping[str, Topic]:
        return {topic: partial(self._answer, shape) for shape, (topic, _) in TOPICS.items()}

    async def serve(self) -> None:
        """A standby loads the libraries early, so that they delay no takeover."""
        await asyncio.to_thread(self._open)

    async def take_over(self) -> None:
        """Once it leads, loading them would take the CPU from a backlog of binds."""
        await asyncio.to_thread(self._open)

    async def lead(self) -> None:
        if self._database is None:
            log.error("history is not recorded", error=self._why_not)
            return
        from moorage.history.controllers.recorder import Recorder
        from moorage.history.reports.topics import Answers

        self._answers = Answers(self._database)
        settings = self.runtime.settings.section(self.name, HistorySettings)
        await Recorder(self.runtime, settings, self._database).run()

    def _open(self) -> None:
        """It imports SQLAlchemy and the driver, and does not connect."""
        from moorage.history.store.database import Database

        try:
            self._database = self._database or Database(_url())
        except InputError as error:
            self._why_not = str(error)

    async def _answer(self, shape: type[Question], audience: Audience, arguments: dict[str, Any]) -> Answer:
        if self._answers is None:
            raise MoorageError(self._why_not)
        return await self._answers.answer(shape, audience, arguments)


def _url() -> str:
    url = os.environ.get(URL_VARIABLE)
    if not url:
        raise InputError(
            f"history has no database. Put its URL in the key url of the Secret {URL_SECRET}, or in "
            f"{URL_VARIABLE}, and restart the controller."
        )
    return url


COMPONENT = HistoryComponent
