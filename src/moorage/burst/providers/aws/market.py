"""The GPU machines that a region offers, and what they cost there. The catalog fills what cannot be read."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from moorage import clock
from moorage.api.v1alpha1.pools import Tier
from moorage.burst.catalog import LIVE, Price, folded
from moorage.burst.providers.aws.launch import filters

_SPOT_HEADROOM = 1.25
"""A spot machine is capped at the price that the budget counts, and is ended if the market passes it."""
_PRODUCTS = {
    "instanceFamily": "GPU instance",
    "operatingSystem": "Linux",
    "tenancy": "Shared",
    "preInstalledSw": "NA",
    "capacitystatus": "Used",
    "marketoption": "OnDemand",
}


@dataclass
class RegionMarket:
    """Prices are USD per hour, by instance type."""

    shapes: Sequence[Price] = ()
    on_demand: Mapping[str, float] = field(default_factory=dict)
    spot: Mapping[str, float] = field(default_factory=dict)


class _Dimension(msgspec.Struct, rename="camel"):
    unit: str
    price_per_unit: dict[str, str]


class _Term(msgspec.Struct, rename="camel"):
    price_dimensions: dict[str, _Dimension]


class _Terms(msgspec.Struct, rename="pascal"):
    on_demand: dict[str, _Term] = {}


class _Product(msgspec.Struct):
    attributes: dict[str, str]


class _Listed(msgspec.Struct):
    product: _Product
    terms: _Terms


def read_shapes(ec2: Any) -> list[Price]:
    """Those with whole NVIDIA cards that the x86 image can boot. They have no price yet."""
    query = [{"Name": "instance-type", "Values": ["g*", "p*"]}]
    shapes = []
    for kind in (
        ec2.get_paginator("describe_instance_types").paginate(Filters=query).search("InstanceTypes[]")
    ):
        card = (kind.get("GpuInfo", {}).get("Gpus") or [{}])[0]
        is_x86 = "x86_64" in kind["ProcessorInfo"]["SupportedArchitectures"]
        if is_x86 and card.get("Manufacturer") == "NVIDIA" and card.get("Count"):
            memory_mib = card["MemoryInfo"]["SizeInMiB"]
            shape = Price(
                accelerator_type=f"A100-{memory_mib // 1024}GB" if card["Name"] == "A100" else card["Name"],
                accelerator_id=kind["InstanceType"],
                tier=Tier.ON_DEMAND,
                hourly_usd=0,
                gpu_count=card["Count"],
                memory_mib=memory_mib,
                vcpus=kind["VCpuInfo"]["DefaultVCpus"],
                ram_mib=kind["MemoryInfo"]["SizeInMiB"],
            )
            shapes.append(shape)
    return shapes


def read_on_demand(pricing: Any, region: str) -> dict[str, float]:
    wanted = _PRODUCTS | {"regionCode": region}
    query = [{"Type": "TERM_MATCH", "Field": name, "Value": value} for name, value in wanted.items()]
    pages = pricing.get_paginator("get_products").paginate(ServiceCode="AmazonEC2", Filters=query)
    prices = {}
    for text in pages.search("PriceList[]"):
        listed = msgspec.json.decode(text, type=_Listed)
        rates = (rate for term in listed.terms.on_demand.values() for rate in term.price_dimensions.values())
        usd = max((float(r.price_per_unit.get("USD", 0)) for r in rates if r.unit == "Hrs"), default=0)
        if usd > 0:
            prices[listed.product.attributes["instanceType"]] = usd
    return prices


def read_spot(ec2: Any, shapes: Sequence[Price]) -> dict[str, float]:
    """The price in the dearest zone, since EC2 chooses the zone."""
    pages = ec2.get_paginator("describe_spot_price_history").paginate(
        InstanceTypes=[shape.accelerator_id for shape in shapes],
        Filters=filters({"product-description": "Linux/UNIX"}),
        StartTime=clock.utc_now(),
    )
    prices: dict[str, float] = {}
    for entry in pages.search("SpotPriceHistory[]"):
        prices[entry["InstanceType"]] = max(prices.get(entry["InstanceType"], 0), float(entry["SpotPrice"]))
    return prices


def live_prices(catalog: Sequence[Price], markets: Mapping[str, RegionMarket]) -> list[Price]:
    """Cheapest first, so that a pod gets the smallest machine that it fits."""
    offered = {region: {s.accelerator_id for s in m.shapes} for region, m in markets.items() if m.shapes}
    prices = [price for region, market in markets.items() for price in _in_region(catalog, region, market)]
    replaced = {(price.accelerator_id, price.tier, price.region) for price in prices}
    for row in catalog:
        if (row.accelerator_id, row.tier, row.region) not in replaced:
            lacking = (region for region, types in offered.items() if row.accelerator_id not in types)
            prices.append(dataclasses.replace(row, sold_out_in=frozenset(lacking)))
    return sorted(prices, key=lambda price: price.hourly_usd)


def _in_region(catalog: Sequence[Price], region: str, market: RegionMarket) -> Iterator[Price]:
    switched_off = {
        (r.accelerator_id, r.tier) for r in catalog if not r.available and r.region in ("", region)
    }
    # EC2 gives what is left of a card's memory after ECC, and pods are matched by its nominal size.
    nominal_mib = {folded(row.accelerator_type): row.memory_mib for row in catalog}
    for shape in market.shapes:
        name = shape.accelerator_id
        on_demand = market.on_demand.get(name, 0)
        spot = market.spot.get(name, 0) * _SPOT_HEADROOM
        for tier, usd in ((Tier.ON_DEMAND, on_demand), (Tier.SPOT, min(spot, on_demand or spot))):
            if usd > 0:
                yield dataclasses.replace(
                    shape,
                    tier=tier,
                    hourly_usd=round(usd, 4),
                    memory_mib=nominal_mib.get(folded(shape.accelerator_type)) or shape.memory_mib,
                    region=region,
                    available=(name, tier) not in switched_off,
                    updated=LIVE,
                )
