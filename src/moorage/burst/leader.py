"""Runs bursting on the leader."""

import asyncio
from collections.abc import Collection, Sequence

from moorage.api.k8s.nodes import NAMESPACES
from moorage.burst.clouds import Cloud
from moorage.burst.controllers.claims import ClaimController
from moorage.burst.controllers.homecoming import HomecomingController
from moorage.burst.controllers.orphans import OrphanController
from moorage.burst.controllers.pods import PodController
from moorage.burst.controllers.pools import PoolController
from moorage.burst.controllers.sandboxes import SandboxController
from moorage.burst.identity import Installation, digest
from moorage.burst.reports.metrics import BurstCollector
from moorage.burst.routes.kubelet.server import Kubelet
from moorage.burst.settings import BurstSettings
from moorage.burst.state import BurstState
from moorage.runtime.runtime import Runtime


async def run_burst(runtime: Runtime, settings: BurstSettings, scheduler_names: Sequence[str]) -> None:
    cluster = runtime.informer(NAMESPACES).items["kube-system"].metadata.uid
    state = BurstState(
        runtime, settings, Installation(settings.installation_id or digest(cluster, length=10))
    )
    orphan_controller, kubelet, named = OrphanController(state), Kubelet(state), dict[str, set[str]]()
    claims, pods = ClaimController(state), PodController(state, scheduler_names)
    sandboxes = SandboxController(runtime, scheduler_names[0])
    homecoming = HomecomingController(state)
    runtime.metrics.register(BurstCollector(state, orphan_controller))

    def regions(cloud: Cloud) -> Collection[str]:
        """Those that a pool or a claim names or has named, since an instance may still turn up there."""
        found, provider = named.setdefault(cloud.name, set()), cloud.provider
        entries = (entry for pool in state.pools.items.values() for entry in pool.spec.providers)
        found.update(
            r for e in entries if provider and e.name == cloud.name for r in provider.regions(e.regions)
        )
        attempts = (
            a for claim in state.claims.values() for a in (claim.status.attempt, *claim.status.history)
        )
        found.update(a.offer.region for a in attempts if a and a.offer.provider == cloud.name)
        return sorted(found)

    async with kubelet.serving() as address, asyncio.TaskGroup() as group:
        pools = PoolController(state, orphan_controller, address)

        def polled(cloud: Cloud) -> None:
            if cloud.fresh:
                orphan_controller.work.queue.add(cloud.name)
            claims.wake_all()
            pools.wake_all()
            homecoming.wake()

        for part in (
            claims.work,
            pods.work,
            pools.work,
            pools.node_work,
            orphan_controller.work,
            homecoming.work,
            sandboxes.work,
            sandboxes.set_work,
        ):
            group.create_task(part.run())
        group.create_task(kubelet.trust_clients())
        while True:
            cloud = await state.unstarted.get()
            group.create_task(cloud.run(regions, polled))
