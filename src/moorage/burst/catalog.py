"""Price catalogs: one CSV file per provider, built in and replaceable."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from moorage.api.v1alpha1.pools import ListedOffer, Tier
from moorage.errors import InputError, quoted
from moorage.tables import Row, read_table

BUILT_IN = Path(__file__).with_name("catalogs")
CPU, MEMORY = "cpu", "memory"
"""Accelerator types that are none: the price of one vCPU, and of one GiB."""
MOST_ROWS = 5000
LIVE = "live"
"""The date of a price that the provider itself has given."""

_REQUIRED = ("accelerator_type", "capacity_type", "price_per_hour", "available")
_OPTIONAL = ("accelerator_id", "gpu_count", "memory_gib", "vcpus", "ram_gib", "region", "updated")
_TIERS = {"ondemand": Tier.ON_DEMAND, "spot": Tier.SPOT}
_TRUTH = dict.fromkeys(("true", "yes", "y", "1"), True) | dict.fromkeys(("false", "no", "n", "0"), False)


@dataclass(frozen=True)
class Price:
    accelerator_type: str
    accelerator_id: str
    tier: Tier
    hourly_usd: float
    gpu_count: int = 0
    """0: any count, and the price is for one. Otherwise exactly this many, and the price is for all."""
    most_gpus: int = 0
    memory_mib: int = 0
    vcpus: int = 0
    ram_mib: int = 0
    """The size of the machine, as is `vcpus`. 0 where the provider sizes it to the pod."""
    region: str = ""
    available: bool = True
    sold_out_in: frozenset[str] = frozenset()
    """Regions with no stock now; "" stands for all of them."""
    updated: str = ""

    def listed(self, provider: str) -> ListedOffer:
        return ListedOffer(
            provider,
            self.tier,
            self.accelerator_type,
            self.accelerator_id,
            self.hourly_usd,
            self.gpu_count,
            self.memory_mib,
            self.region,
            self.available and "" not in self.sold_out_in,
            self.updated,
        )


def folded(name: str) -> str:
    """`a100_80gb` and `A100-80GB` are one type."""
    return re.sub(r"[\W_]+", "", name).casefold()


def load_catalog(provider: str, folder: Path | None = None) -> list[Price]:
    """The provider's file in `folder`, or else the built-in one, or else nothing."""
    if folder and not folder.is_dir():
        raise InputError(f"the catalog folder {folder} does not exist")
    built_in = BUILT_IN / f"{provider}.csv"
    known = read_catalog(built_in) if built_in.exists() else []
    own = folder / built_in.name if folder else None
    return read_catalog(own, known) if own and own.exists() else known


def read_catalog(path: Path, known: list[Price] | None = None) -> list[Price]:
    """A row that leaves out its card's memory takes it from a `known` row of the same type."""
    memory_mib = {folded(price.accelerator_type): price.memory_mib for price in reversed(known or [])}
    rows: Iterator[Row] = read_table(path, _REQUIRED, _OPTIONAL)
    prices = [_price(row, memory_mib) for row in itertools.islice(rows, MOST_ROWS + 1)]
    if len(prices) > MOST_ROWS:
        raise InputError(f"{path}: a catalog may have at most {MOST_ROWS} rows")
    return prices


def _price(row: Row, memory_mib: dict[str, int]) -> Price:
    def count(column: str) -> int:
        return row.integer(column, 1, 100_000) if row.optional(column) else 0

    name, tier, available = row.text("accelerator_type"), row.text("capacity_type"), row.text("available")
    if folded(tier) not in _TIERS:
        raise row.error("capacity_type", f"{quoted(tier)} is neither OnDemand nor Spot")
    if available.casefold() not in _TRUTH:
        raise row.error("available", f"{quoted(available)} is neither true nor false")
    row.cells["price_per_hour"] = row.text("price_per_hour").strip("$ \u00a0")
    hourly_usd = float(row.number("price_per_hour"))
    if not 0 < hourly_usd < 1e6:
        raise row.error(
            "price_per_hour", "a price must be above 0, since the budget counts by it, and below 1e6"
        )
    return Price(
        accelerator_type=folded(name) if folded(name) in (CPU, MEMORY) else name,
        accelerator_id=row.optional("accelerator_id") or name,
        tier=_TIERS[folded(tier)],
        hourly_usd=hourly_usd,
        gpu_count=count("gpu_count"),
        memory_mib=count("memory_gib") * 1024 or memory_mib.get(folded(name), 0),
        vcpus=count("vcpus"),
        ram_mib=count("ram_gib") * 1024,
        region=row.optional("region"),
        available=_TRUTH[available.casefold()],
        updated=row.optional("updated"),
    )
