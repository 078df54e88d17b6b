"""Which offer a pod gets, and why each one before it was skipped.

Tiers go in the pool's order, and price never crosses one. Within a tier the strategy decides, and ties go to
the order of the pool's lists. A pod that names no card tries each provider's cheapest first.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from moorage.api.models import is_model
from moorage.api.v1alpha1.node_claims import Skipped
from moorage.api.v1alpha1.pools import Block, EgressMode, PoolProvider, PoolSpec, PoolStrategy, Scope, Tier
from moorage.api.v1alpha1.routing import WITHOUT
from moorage.burst.catalog import CPU, MEMORY, Price, folded
from moorage.burst.decisions.blocks import blocking, expiry
from moorage.burst.decisions.budgets import PoolUsage, why_not_rent
from moorage.burst.decisions.volumes import require_unshared, with_storage
from moorage.burst.provider import Provider
from moorage.burst.workload import Workload
from moorage.errors import InputError

_MOST_FOR_SIZE = 2
"""Times the price of the cheapest machine that has the pod's cards and is large enough."""


class Skip(StrEnum):
    PROVIDER_UNREGISTERED = "provider_unregistered"
    PROVIDER_UNREACHABLE = "provider_unreachable"
    CATALOG_INVALID = "catalog_invalid"
    CAPACITY_TYPE_UNSUPPORTED = "capacity_type_unsupported"
    EGRESS_POLICY_UNSUPPORTED = "egress_policy_unsupported"
    FIELD_UNSUPPORTED = "field_unsupported"
    ACCELERATOR_UNSUPPORTED = "accelerator_unsupported"
    TOO_SMALL = "too_small"
    SOLD_OUT = "sold_out"
    BLOCKED = "blocked"
    REJECTED = "rejected"
    OVER_BUDGET = "over_budget"


@dataclass(frozen=True)
class Market:
    """What is known of one provider. Only its pure methods are called here."""

    provider: Provider | None
    prices: Sequence[Price] = ()
    problem: tuple[Skip, str] | None = None
    unlisted: frozenset[str] = frozenset()


class Offer(NamedTuple):
    scope: Scope
    hourly_usd: float


class Choice(NamedTuple):
    offer: Offer | None
    skipped: list[Skipped]
    retry_at: float = math.inf
    """When the first of the blocks in the way ends."""


def label(scope: Scope) -> str:
    card = f"{scope.accelerator} ({scope.accelerator_id})" if scope.accelerator else ""
    return " ".join(filter(None, (scope.provider, scope.capacity_type, scope.region, card)))


def choose(
    workload: Workload,
    pool: PoolSpec,
    markets: Mapping[str, Market],
    blocks: Sequence[Block],
    usage: PoolUsage,
    now: float,
    team: str = "",
) -> Choice:
    skipped: list[Skipped] = []
    retry_at = math.inf
    for tier in pool.capacity_types:
        offers = []
        for entry in _providers(pool, usage):
            for found in _offers(workload, pool, entry, markets[entry.name], tier):
                if isinstance(found, Offer):
                    offers.append(found)
                elif found not in skipped:
                    skipped.append(found)
        if pool.strategy is PoolStrategy.LOWEST_PRICE:
            offers.sort(key=lambda offer: offer.hourly_usd)
        for offer in offers:
            if block := blocking(blocks, offer.scope, now):
                retry_at = min(retry_at, expiry(block))
                until = f", until {block.until:%H:%M:%S} UTC" if block.until else ""
                reason = Skip.BLOCKED if block.until else Skip.REJECTED
                skipped.append(Skipped(label(offer.scope), reason, f"{block.reason}{until}"))
            elif message := why_not_rent(pool, usage, team, offer.hourly_usd, now):
                skipped.append(Skipped(label(offer.scope), Skip.OVER_BUDGET, message))
            else:
                return Choice(offer, skipped)
    return Choice(None, skipped, retry_at)


def _providers(pool: PoolSpec, usage: PoolUsage) -> Sequence[PoolProvider]:
    if pool.strategy is not PoolStrategy.WEIGHTED:
        return pool.providers
    weights = sum(entry.weight or 1 for entry in pool.providers)
    total = sum(usage.by_provider.get(entry.name, 0) for entry in pool.providers) + 1
    return sorted(
        pool.providers, key=lambda e: usage.by_provider.get(e.name, 0) * weights - (e.weight or 1) * total
    )


def cannot_serve(pool: PoolSpec, name: str, provider: Provider, tier: Tier) -> Skipped | None:
    """Why the provider is of no use to the pool in this tier, whatever the pod."""
    if tier not in provider.capabilities.tiers:
        return Skipped(f"{name} {tier}", Skip.CAPACITY_TYPE_UNSUPPORTED, f"it has no {tier} tier")
    if pool.egress.mode is not EgressMode.OPEN and not provider.capabilities.egress_policy:
        return Skipped(name, Skip.EGRESS_POLICY_UNSUPPORTED, f"it cannot enforce egress {pool.egress.mode}")
    return None


def for_provider(workload: Workload, pool: PoolSpec, name: str, provider: Provider) -> Workload:
    """The workload with this provider's storage. Raises InputError for what the provider cannot honour."""
    if workload.mounts and not provider.capabilities.volumes:
        volume = workload.mounts[0].volume
        raise InputError(
            f'it mounts no volumes. If the pod can do without, annotate it {WITHOUT}: "volumes/{volume}".'
        )
    workload = with_storage(workload, pool, name)
    if provider.capabilities.mounts_whole_source:
        require_unshared(workload, pool)
    if objection := provider.objection(workload):
        raise InputError(objection)
    return workload


def _regions(workload: Workload, allowed: list[str]) -> list[str]:
    """Storage that has a region is mounted only there."""
    for mount in workload.claims:
        if region := mount.storage.region if mount.storage else "":
            # One candidate may stand for several regions, and "" for all.
            if not any(not names or region in names.split(",") for names in allowed):
                raise InputError(f"the claim {mount.claim} is in {region}, where this pod cannot be rented")
            allowed = [region]
    return allowed


def _offers(
    workload: Workload, pool: PoolSpec, entry: PoolProvider, market: Market, tier: Tier
) -> Iterator[Offer | Skipped]:
    provider, name = market.provider, entry.name
    if provider is None or market.problem:
        yield Skipped(name, *(market.problem or (Skip.PROVIDER_UNREGISTERED, "")))
        return
    if mismatch := cannot_serve(pool, name, provider, tier):
        yield mismatch
        return
    try:
        workload = for_provider(workload, pool, name, provider)
        regions = _regions(workload, provider.regions(entry.regions))
    except InputError as error:
        yield Skipped(name, Skip.FIELD_UNSUPPORTED, str(error))
        return
    if found := list(_priced(workload, entry, market, provider, tier, regions)):
        if not workload.accelerator:
            found.sort(key=lambda item: item.hourly_usd if isinstance(item, Offer) else 0)
        yield from found
    else:
        yield Skipped(f"{name} {tier}", Skip.ACCELERATOR_UNSUPPORTED, f"it offers no {_wanted(workload)}")


def _priced(
    workload: Workload,
    entry: PoolProvider,
    market: Market,
    provider: Provider,
    tier: Tier,
    regions: Sequence[str],
) -> Iterator[Offer | Skipped]:
    matching = [p for p in market.prices if p.tier is tier and _suits(p, workload)]
    for region in regions:
        # A row for the very region replaces the general row of the same id.
        local = {price.accelerator_id for price in matching if region and price.region == region}
        rows = [p for p in matching if p.region == (region if p.accelerator_id in local else "")]
        for price in _without_oversized([row for row in rows if row.available], workload, region):
            card = f"{price.accelerator_type.lower()}:{workload.gpus}" if workload.gpus else CPU
            scope = Scope(entry.name, tier, region, card, price.accelerator_id)
            if region in market.unlisted:
                yield Skipped(f"{entry.name} {region}", Skip.PROVIDER_UNREACHABLE, "it cannot be listed")
            elif _is_too_small(price, workload):
                size = f"it has {price.vcpus} vCPUs and {price.ram_mib} MiB"
                yield Skipped(label(scope), Skip.TOO_SMALL, size)
            elif not price.sold_out_in.isdisjoint(("", region)):
                yield Skipped(label(scope), Skip.SOLD_OUT, "its catalog shows no stock")
            else:
                yield Offer(scope, round(provider.quote(price, region, workload, market.prices), 6))


def _is_too_small(price: Price, workload: Workload) -> bool:
    return 0 < price.vcpus < workload.vcpus or 0 < price.ram_mib < workload.ram_mib


def _without_oversized(prices: list[Price], workload: Workload, region: str) -> list[Price]:
    """A shortage of one size must not rent the same cards in a machine that costs many times as much."""
    cheapest: dict[str, float] = {}
    for price in prices:
        is_machine = price.gpu_count and price.vcpus
        if is_machine and not _is_too_small(price, workload) and region not in price.sold_out_in:
            card = price.accelerator_type
            cheapest[card] = min(cheapest.get(card, math.inf), price.hourly_usd)
    return [p for p in prices if p.hourly_usd <= _MOST_FOR_SIZE * cheapest.get(p.accelerator_type, math.inf)]


def _suits(price: Price, workload: Workload) -> bool:
    if price.accelerator_type in (CPU, MEMORY) or not workload.gpus:
        return price.accelerator_type == CPU and not workload.gpus
    names = (folded(price.accelerator_type), folded(price.accelerator_id))

    def named(parts: Sequence[str]) -> bool:
        # HAMi's lists hold parts of a driver's model name, such as "NVIDIA A10".
        return any(folded(part) in f"nvidia{names[0]}" or folded(part) in names[1] for part in parts)

    return (
        price.gpu_count in (0, workload.gpus)
        and not 0 < price.most_gpus < workload.gpus
        and price.memory_mib >= workload.gpu_memory_mib
        and (not workload.accelerator or folded(workload.accelerator) in names)
        and any(
            is_model(f"NVIDIA {name}", workload.model)
            for name in (price.accelerator_type, price.accelerator_id)
        )
        and (not workload.use_models or named(workload.use_models))
        and not named(workload.avoid_models)
    )


def _wanted(workload: Workload) -> str:
    if not workload.gpus:
        return "instance without a GPU"
    model = workload.accelerator or workload.model or " or ".join(workload.use_models) or "card"
    memory = f" with {workload.gpu_memory_mib} MiB" if workload.gpu_memory_mib else ""
    return f"{workload.gpus} x {model}{memory}"
