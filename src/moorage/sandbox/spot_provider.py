"""A provider for the simulated cloud's spot market. RunPod has none, so it is RunPod with that tier alone."""

import dataclasses
from collections.abc import Sequence

from moorage.api.v1alpha1.pools import Tier
from moorage.burst.catalog import Price, load_catalog
from moorage.burst.provider import Setup
from moorage.burst.providers.runpod.provider import RunPod
from moorage.errors import InputError


class SandboxSpot(RunPod):
    capabilities = dataclasses.replace(RunPod.capabilities, tiers=(Tier.SPOT,))

    def __init__(self, setup: Setup) -> None:
        # Without it, this would rent from the real RunPod.
        if "url" not in setup.options:
            raise InputError("it exists only in the sandbox")
        super().__init__(setup)

    async def prices(self, catalog: Sequence[Price]) -> Sequence[Price]:
        live = await super().prices(load_catalog("runpod"))
        return [dataclasses.replace(price, tier=Tier.SPOT) for price in live]
