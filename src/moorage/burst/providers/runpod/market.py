"""RunPod's live catalog, and its data centres."""

from collections.abc import Collection, Iterator, Sequence

from moorage.api.meta import Wire
from moorage.api.v1alpha1.pools import Tier
from moorage.burst.catalog import CPU, LIVE, Price, folded

DATA_CENTRES = (
    *(f"US-{site}" for site in ("CA-2", "DE-1", "GA-1", "GA-2", "IL-1", "KS-2", "KS-3", "NC-1")),
    *("US-TX-1", "US-TX-3", "US-TX-4", "US-WA-1", "CA-MTL-1", "CA-MTL-2", "CA-MTL-3"),
    *("EU-CZ-1", "EU-FR-1", "EU-NL-1", "EU-RO-1", "EU-SE-1", "EUR-IS-1", "EUR-IS-2", "EUR-IS-3", "EUR-NO-1"),
    *("AP-JP-1", "OC-AU-1"),
)
"""Used until the live catalog has been read."""
_GROUPS = {"us": ("US-",), "ca": ("CA-",), "eu": ("EU-", "EUR-"), "ap": ("AP-", "OC-", "SEA-")}


class Stock(Wire):
    id: str
    availability: str = ""


class ByCloud(Wire):
    secure: float | None = None


class Gpu(Wire):
    id: str
    name: str
    memory: int
    price: ByCloud
    max_count: ByCloud
    secure: bool = False
    manufacturer: str = "NVIDIA"
    availability: str = ""
    data_centers: tuple[Stock, ...] | None = None


class GpuListing(Wire):
    gpus: tuple[Gpu, ...]


class CpuPrice(Wire):
    secure_per_vcpu: float


class Range(Wire):
    max: int


class Cpu(Wire):
    id: str
    vcpu: Range
    ram_gb_per_vcpu: float
    price: CpuPrice


class Cpus(Wire):
    cpus: tuple[Cpu, ...]


def expand(declared: Sequence[str], known: Collection[str]) -> list[str]:
    groups = (
        [c for c in known if c.startswith(_GROUPS[r.lower()])] if r.lower() in _GROUPS else [r]
        for r in declared
    )
    return list(dict.fromkeys(centre for group in groups for centre in group)) if declared else [""]


def live_prices(catalog: Sequence[Price], gpus: Sequence[Gpu], cpus: Sequence[Cpu]) -> Iterator[Price]:
    """The file gives cards their type and their order, and can switch one off. RunPod gives the rest."""
    rows = {row.accelerator_id: row for row in reversed(catalog) if row.tier is Tier.ON_DEMAND}
    order = {row.accelerator_id: place for place, row in enumerate(catalog)}
    centres = {stock.id for gpu in gpus for stock in gpu.data_centers or ()}
    for gpu in sorted(gpus, key=lambda gpu: order.get(gpu.id, len(catalog))):
        if gpu.secure and gpu.price.secure and gpu.manufacturer == "NVIDIA":
            row = rows.get(gpu.id)
            stocked = {stock.id for stock in gpu.data_centers or () if stock.availability != "NONE"}
            sold_out = (
                {""} if gpu.availability == "NONE" else centres - stocked if gpu.data_centers else set()
            )
            yield Price(
                accelerator_type=row.accelerator_type if row else folded(gpu.name).upper(),
                accelerator_id=gpu.id,
                tier=Tier.ON_DEMAND,
                hourly_usd=gpu.price.secure,
                most_gpus=int(gpu.max_count.secure or 0),
                memory_mib=gpu.memory * 1024,
                available=row.available if row else True,
                sold_out_in=frozenset(sold_out),
                updated=LIVE,
            )
    for cpu in cpus:
        if cpu.price.secure_per_vcpu > 0 and cpu.ram_gb_per_vcpu > 0:
            ram_mib = int(cpu.vcpu.max * cpu.ram_gb_per_vcpu * 1024)
            price = cpu.price.secure_per_vcpu
            yield Price(CPU, cpu.id, Tier.ON_DEMAND, price, vcpus=cpu.vcpu.max, ram_mib=ram_mib, updated=LIVE)
