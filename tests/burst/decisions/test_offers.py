from collections import Counter

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moorage.api.v1alpha1.pools import Block, PoolSpec, Scope, Tier
from moorage.burst.catalog import Price, load_catalog
from moorage.burst.decisions.blocks import blocking, instant, merged
from moorage.burst.decisions.offers import Market, PoolUsage, Skip, choose, label
from moorage.burst.provider import Capabilities, Provider
from moorage.burst.workload import Readiness, Workload


class Seller(Provider):
    capabilities = Capabilities(tiers=tuple(Tier))
    create = instances = get = delete = None

    def __init__(self):
        pass

    def regions(self, declared):
        return list(declared) or [""]


MARKETS = {name: Market(Seller(), load_catalog(name)) for name in ("aws", "modal", "runpod")}
ALL = [{"name": name} for name in MARKETS]


def choice(wish, providers=ALL, blocks=(), usage=PoolUsage(), markets=MARKETS, **spec):  # noqa: B008
    pool = msgspec.convert({"providers": providers, **spec}, PoolSpec)
    return choose(Workload("image", **({"gpus": 1} | wish)), pool, markets, blocks, usage, 100)


@pytest.mark.parametrize(
    ("wish", "spec", "offer", "price"),
    [
        ({"accelerator": "l4"}, {}, "aws OnDemand l4:1 (g6.xlarge)", 0.805),
        ({"accelerator": "L4"}, {"strategy": "LowestPrice"}, "runpod OnDemand l4:1 (NVIDIA L4)", 0.49),
        ({"accelerator": "l4"}, {"capacityTypes": ["Spot", "OnDemand"]}, "aws Spot l4:1 (g6.xlarge)", 0.282),
        ({"accelerator": "h100", "gpus": 2}, {}, "modal OnDemand h100:2 (H100!)", 7.9),
        ({"accelerator": "h100", "gpus": 8}, {}, "aws OnDemand h100:8 (p5.48xlarge)", 55.04),
        ({"accelerator": "l4", "vcpus": 8}, {}, "aws OnDemand l4:1 (g6.2xlarge)", 0.978),
        ({"accelerator": "l4", "vcpus": 80}, {}, "modal OnDemand l4:1 (L4)", 0.8),
        ({"accelerator": "t4", "gpus": 4}, {}, "aws OnDemand t4:4 (g4dn.12xlarge)", 3.912),
        ({"accelerator": "a10g", "gpus": 8}, {}, "aws OnDemand a10g:8 (g5.48xlarge)", 16.288),
        ({"accelerator": "l40s"}, {}, "aws OnDemand l40s:1 (g6e.xlarge)", 1.861),
        ({"accelerator": "h200", "gpus": 8}, {}, "aws OnDemand h200:8 (p5en.48xlarge)", 63.296),
        ({"accelerator": "b200", "gpus": 8}, {}, "aws OnDemand b200:8 (p6-b200.48xlarge)", 113.933),
        ({"accelerator": "l4"}, {"budget": {"maxHourlyUSD": 0.8}}, "modal OnDemand l4:1 (L4)", 0.8),
        ({"gpu_memory_mib": 20000}, {}, "aws OnDemand l4:1 (g6.xlarge)", 0.805),
        (
            {"gpu_memory_mib": 60000},
            {"strategy": "LowestPrice"},
            "runpod OnDemand a100-80gb:1 (NVIDIA A100-SXM4-80GB)",
            1.59,
        ),
        (
            {"use_models": ("NVIDIA H100",), "avoid_models": ("PCIe",)},
            {"providers": ALL[2:]},
            "runpod OnDemand h100:1 (NVIDIA H100 NVL)",
            3.19,
        ),
        ({"gpus": 0, "vcpus": 2}, {}, "modal OnDemand cpu (cpu)", 0.142),
    ],
)
def test_the_first_offer_that_survives_wins(wish, spec, offer, price):
    found = choice(wish, **spec).offer
    assert (label(found.scope), found.hourly_usd) == (offer, price)


def test_weighted_keeps_each_provider_at_its_share():
    providers, counts = [{"name": "aws", "weight": 1}, {"name": "runpod", "weight": 3}], Counter()
    for _ in range(40):
        counts[
            choice(
                {"accelerator": "l4"}, providers, usage=PoolUsage(0, counts), strategy="Weighted"
            ).offer.scope.provider
        ] += 1
        assert abs(counts["aws"] - counts.total() / 4) < 1


def test_each_skipped_offer_has_its_reason_and_the_earliest_block_says_when_to_try_again():
    rows = [
        Price("L4", "l4", Tier.ON_DEMAND, 1, sold_out_in=frozenset("a")),
        Price("L4", "l4", Tier.ON_DEMAND, 9, region="d"),
    ]
    markets = {
        "x": Market(Seller(), rows, unlisted=frozenset("e")),
        "y": Market(None, problem=(Skip.PROVIDER_UNREGISTERED, "no key")),
    }
    blocks = [
        Block(Scope("x", Tier.ON_DEMAND, region, "l4:1", "l4"), "NoCapacity", instant(end))
        for region, end in (("b", 130), ("c", 120))
    ]
    providers = [{"name": "y"}, {"name": "x", "regions": list("abcde")}]

    found = choice(
        {"accelerator": "l4"},
        providers,
        blocks,
        PoolUsage(2),
        markets,
        budget={"maxHourlyUSD": 10},
        capacityTypes=["OnDemand"],
    )

    reasons = "provider_unregistered sold_out provider_unreachable blocked blocked over_budget"
    assert (found.offer, [skip.reason for skip in found.skipped], found.retry_at) == (
        None,
        reasons.split(),
        120,
    )
    assert {skip.reason for skip in choice({}, egress={"mode": "Blocked"}).skipped} == {
        "egress_policy_unsupported"
    }
    assert {skip.reason for skip in choice({"readiness": Readiness(port=1)}).skipped} == {"field_unsupported"}


def test_a_block_covers_its_own_scope_or_its_whole_provider_and_is_never_shortened():
    offer, anywhere = Scope("x", Tier.SPOT, "a", "l4:1", "l4"), Scope("x", Tier.SPOT, "", "l4:1", "l4")
    long, short, whole = (
        Block(offer, "", instant(50)),
        Block(offer, "", instant(20)),
        Block(Scope("x"), "", instant(30)),
    )

    assert merged([long, short, whole], 0) == merged([short, long, whole], 0) == (long, whole)
    assert merged([long, whole], 30) == (long,)
    assert [blocking([whole, long], scope, 0) for scope in (offer, anywhere, Scope("y"))] == [
        long,
        whole,
        None,
    ]
    assert blocking([Block(anywhere, "", instant(9))], offer, 0) is blocking([long], offer, 50) is None


@given(st.lists(st.tuples(st.integers(1, 8), st.integers(0, 90000)), max_size=15), st.floats(0, 30))
def test_no_sequence_of_choices_passes_the_budget_or_gives_too_small_a_card(wishes, budget):
    spent = 0
    for gpus, mib in wishes:
        wish = {"gpus": gpus, "gpu_memory_mib": mib}
        if offer := choice(wish, usage=PoolUsage(spent), budget={"maxHourlyUSD": budget}).offer:
            spent += offer.hourly_usd
            rows = MARKETS[offer.scope.provider].prices
            assert all(
                row.memory_mib >= mib for row in rows if row.accelerator_id == offer.scope.accelerator_id
            )
    assert spent <= budget + 1e-5


def test_a_shortage_leads_to_a_larger_machine_only_up_to_twice_the_price():
    blocks = []
    while offer := choice({"accelerator": "t4"}, ALL[:1], blocks, capacityTypes=["OnDemand"]).offer:
        blocks.append(Block(offer.scope, "NoCapacity"))

    assert [block.scope.accelerator_id for block in blocks] == ["g4dn.xlarge", "g4dn.2xlarge"]
