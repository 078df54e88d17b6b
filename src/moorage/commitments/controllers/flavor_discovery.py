"""Keeps a FlavorGroup for each group that Nova's flavors name."""

import asyncio

import structlog

from moorage.commitments.controllers.batches import Batches, new_request_id
from moorage.commitments.controllers.store import Store
from moorage.commitments.decisions.nova.flavor_groups import discovered_groups, is_discovered
from moorage.commitments.openstack import OpenStack
from moorage.errors import MoorageError
from moorage.kube.errors import RefusedError

log = structlog.get_logger()


class FlavorDiscovery:
    def __init__(self, store: Store, batches: Batches, openstack: OpenStack | None) -> None:
        self._store, self._batches, self._openstack = store, batches, openstack
        self._settings = store.state.settings.nova
        self._has_run = False

    def require_done(self) -> None:
        """Raises MoorageError while groups may be missing. Limes would delete their resources."""
        if self._settings.discover_flavors and not self._has_run:
            raise MoorageError("the flavors from commitments.nova.url have not been read yet")

    async def run(self) -> None:
        if not (self._openstack and self._settings.url and self._settings.discover_flavors):
            return
        self._has_run = any(map(is_discovered, self._store.groups.items.values()))
        while True:
            try:
                await self._discover(self._openstack, self._settings.url)
                self._has_run = True
            except MoorageError as error:
                log.warning("flavors cannot be listed", error=str(error))
            await asyncio.sleep(self._settings.inventory_seconds)

    async def _discover(self, openstack: OpenStack, url: str) -> None:
        store, flavors = self._store, await openstack.flavors(url)
        async with self._batches.exclusive():
            for name, spec in discovered_groups(flavors, store.groups.items).items():
                try:
                    await store.write(store.groups, name, spec, new_request_id())
                except RefusedError as error:
                    log.warning("flavor group cannot be stored", group=name, error=str(error))
