"""Loads providers, and keeps each one's latest listing and prices. One poll serves every claim."""

import asyncio
import math
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable, Collection, Sequence
from contextlib import asynccontextmanager
from importlib.metadata import entry_points
from pathlib import Path

import structlog

from moorage import clock
from moorage.burst.catalog import Price, load_catalog
from moorage.burst.decisions.environment import redact
from moorage.burst.decisions.offers import Market, Skip
from moorage.burst.decisions.steps import ObservedCloud
from moorage.burst.identity import Installation
from moorage.burst.provider import Capabilities, CloudError, Fault, Listing, Provider, Setup, State
from moorage.burst.settings import BurstSettings
from moorage.errors import InputError, MoorageError

log = structlog.get_logger()

ENTRY_POINTS = "moorage.providers"
LONGEST_MESSAGE = 400
_CALL_SECONDS = 120
_POLLS_PER_CHORE = 6
_FAILURES_BEFORE_UNREACHABLE = 3
_KEY_WORDS = ("KEY", "SECRET", "TOKEN", "PASSWORD")


def catalog_folder(configured: str) -> Path | None:
    folder = configured or os.environ.get("MOORAGE_CATALOG_DIR") or os.environ.get("NEBULA_CATALOG_DIR")
    return Path(folder) if folder else None


def load_provider(name: str, installation: Installation, settings: BurstSettings) -> Provider:
    if settings.allowed_providers is not None and name not in settings.allowed_providers:
        raise InputError("it is not in burst.allowedProviders")
    known = entry_points(group=ENTRY_POINTS)
    if name not in known.names:
        raise InputError(f"there is no such provider. Use one of: {', '.join(sorted(known.names))}.")
    try:
        provider: Provider = known[name].load()(
            Setup(installation, os.environ, settings.providers.get(name, {}))
        )
    except ImportError as error:
        raise InputError(f'its SDK is missing ({error}). Run: pip install "moorage[{name}]"') from error
    return provider


class Cloud:
    def __init__(self, name: str, installation: Installation, settings: BurstSettings) -> None:
        self.name, self.observed = name, ObservedCloud()
        self.provider: Provider | None = None
        self.prices: Sequence[Price] = ()
        self.known = False
        """Whether the first listing has been tried. Until then, nothing is decided about this provider."""
        self.fresh = False
        """Whether the latest listing succeeded."""
        self.deletions = 0
        self.errors: Counter[str] = Counter()
        self._installation, self._settings = installation, settings
        self._unregistered = self._bad_catalog = self._unreachable = ""
        self._failures = 0
        self._deleted: dict[str, float] = {}

    @property
    def market(self) -> Market:
        problems = (
            (Skip.PROVIDER_UNREGISTERED, self._unregistered),
            (Skip.CATALOG_INVALID, self._bad_catalog),
            (Skip.PROVIDER_UNREACHABLE, self._unreachable),
        )
        problem = next((pair for pair in problems if pair[1]), None)
        return Market(self.provider, self.prices, problem, self.observed.unlisted)

    @asynccontextmanager
    async def calling(
        self, seconds: float | None = _CALL_SECONDS, confidential: Collection[str] = ()
    ) -> AsyncIterator[Provider]:
        """Whatever goes wrong inside comes out as a CloudError whose message holds no secret."""
        try:
            if self.provider is None:
                raise CloudError(Fault.UNAVAILABLE, f"{self.name}: {self._unregistered or 'it is loading'}")
            async with asyncio.timeout(seconds):
                yield self.provider
        except Exception as cause:
            text = (
                "no answer in time" if isinstance(cause, TimeoutError) else f"{type(cause).__name__}: {cause}"
            )
            error = cause if isinstance(cause, CloudError) else CloudError(Fault.UNKNOWN, text)
            keys = [value for name, value in os.environ.items() if any(word in name for word in _KEY_WORDS)]
            error.args = (" ".join(redact(str(error), [*confidential, *keys]).split())[:LONGEST_MESSAGE],)
            self.errors[error.fault] += 1
            raise error from None

    def note_deleted(self, instance_id: str) -> None:
        """A listing that was under way may still show it."""
        self._deleted[instance_id] = clock.now()
        self.deletions += 1

    def is_deleted(self, instance_id: str) -> bool:
        return self._deleted.get(instance_id, -math.inf) >= self.observed.began

    async def load(self) -> Provider | None:
        try:
            self.provider = await asyncio.to_thread(
                load_provider, self.name, self._installation, self._settings
            )
        except Exception as error:
            self._unregistered = str(error) if isinstance(error, MoorageError) else type(error).__name__
            self.known = True
            log.warning("provider is skipped", provider=self.name, reason=self._unregistered)
        return self.provider

    async def run(
        self, regions: Callable[["Cloud"], Collection[str]], polled: Callable[["Cloud"], None]
    ) -> None:
        provider = await self.load()
        if provider is None:
            polled(self)
            return
        seconds, priced = self._settings.poll_seconds or provider.capabilities.poll_seconds, False
        try:
            while True:
                for poll in range(_POLLS_PER_CHORE):
                    self.fresh = listed = await self.refresh_listing(regions(self))
                    if not poll or (listed and not priced):
                        priced = await self.refresh_prices()
                    self.known = True
                    polled(self)
                    if listed and poll == _POLLS_PER_CHORE - 1:
                        await self._tidy()
                    await asyncio.sleep(seconds)
        finally:
            await provider.close()

    async def refresh_listing(self, regions: Collection[str]) -> bool:
        began = clock.now()
        try:
            async with self.calling() as provider:
                listing = await provider.instances(regions)
        except CloudError as error:
            log.warning("listing failed", provider=self.name, error=str(error))
            self._failures += error.fault is not Fault.THROTTLED
            if self.observed.began == -math.inf or self._failures >= _FAILURES_BEFORE_UNREACHABLE:
                self._unreachable = f"{error.fault}: {error}"
            return False
        self._failures, self._unreachable = 0, ""
        self.observed = self._observed(began, listing, provider.capabilities)
        self._deleted = {key: when for key, when in self._deleted.items() if when >= began}
        return True

    def _observed(self, began: float, listing: Listing, able: Capabilities) -> ObservedCloud:
        ours = [instance for instance in listing.instances if self._installation.claim_of(instance.name)]
        # Of two instances with one name, the one that is furthest on is kept.
        ours.sort(key=lambda instance: (instance.state is not State.GONE, instance.state is State.RUNNING))
        by_id = {instance.id: instance for instance in ours}
        by_name = {instance.name: instance for instance in ours}
        return ObservedCloud(began, by_id, by_name, listing.unlisted, able.lists_gone_seconds)

    async def refresh_prices(self) -> bool:
        """Returns whether there is no need to try again soon."""
        try:
            catalog = await asyncio.to_thread(
                load_catalog, self.name, catalog_folder(self._settings.catalog_dir)
            )
        except InputError as error:
            # Instances must still be followed and deleted, so a bad catalog stops only new ones.
            self._bad_catalog, self.prices = str(error), ()
            return True
        self._bad_catalog = ""
        try:
            async with self.calling() as provider:
                self.prices = await provider.prices(catalog)
        except CloudError as error:
            log.warning("prices cannot be refreshed", provider=self.name, error=str(error))
            known, self.prices = bool(self.prices), self.prices or catalog
            return known
        return True

    async def _tidy(self) -> None:
        try:
            async with self.calling() as provider:
                await provider.tidy()
        except CloudError as error:
            log.warning("leftovers cannot be removed yet", provider=self.name, error=str(error))
