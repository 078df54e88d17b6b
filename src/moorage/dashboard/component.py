"""The dashboard component. While nobody looks, it only takes the samples for its charts."""

import asyncio
from collections.abc import Sequence
from functools import cached_property

from aiohttp import web

from moorage.dashboard.routes import dashboard_routes
from moorage.dashboard.settings import DashboardSettings
from moorage.dashboard.sign_in import VIEW, SignIn
from moorage.dashboard.view import Viewer
from moorage.kube.authentication import REVIEWS, Access
from moorage.runtime.component import Component, Rule
from moorage.runtime.manifest_builders import account
from moorage.runtime.pacing import pace
from moorage.runtime.template import Template

ACCOUNT = "moorage-dashboard"
"""No process runs as it. Its tokens open the dashboard, and nothing else."""


class DashboardComponent(Component):
    name = "dashboard"
    section = DashboardSettings
    writes = tuple(Rule(group, (resource,), ("create",)) for group, resource in REVIEWS)

    @classmethod
    def manifests(cls) -> Sequence[Template]:
        return account(ACCOUNT, [Rule(VIEW.group, (VIEW.resource,), (VIEW.verb,))])

    @cached_property
    def viewer(self) -> Viewer:
        """It follows the pods and the ledger, which is of no use to a command or while it is switched off."""
        return Viewer(self.runtime)

    def routes(self) -> Sequence[web.AbstractRouteDef]:
        return dashboard_routes(self.viewer, SignIn(self.runtime, Access(self.runtime.client)))

    async def lead(self) -> None:
        settings = self.runtime.settings.section(self.name, DashboardSettings)
        while True:
            await pace(self.viewer.samples.take())
            await asyncio.sleep(settings.sample_seconds)


COMPONENT = DashboardComponent
