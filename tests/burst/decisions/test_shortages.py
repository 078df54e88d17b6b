from moorage.api.v1alpha1.pools import Block, Scope, Tier
from moorage.burst.decisions.blocks import instant
from moorage.burst.decisions.shortages import Shortages

OFFER = Scope("runpod", Tier.ON_DEMAND, "", "l4:1", "NVIDIA L4")
BLOCK = Block(OFFER, "Unexplained", instant(30))


def refused(*namespaces):
    shortages = Shortages(())
    for number, namespace in enumerate(namespaces):
        shortages.note_unexplained(BLOCK, f"claim-{number}", namespace)
    return shortages


def test_the_bad_pods_of_one_job_block_an_offer_only_for_their_own_namespace():
    shortages = refused(*["vision"] * 10)
    shortages.begin(OFFER, "probe", "vision")

    assert not shortages.seems_short(OFFER)
    assert (shortages.blocks("vision"), shortages.probes("vision")) == ([BLOCK], [OFFER])
    assert (shortages.blocks("speech"), shortages.probes("speech")) == ([], [])


def test_refusals_to_three_namespaces_are_a_shortage_until_the_offer_is_rented():
    shortages = refused("vision", "vision", "vision", "speech", "text")
    assert shortages.seems_short(OFFER)

    shortages.answered(OFFER, "another", rented=True)
    assert not shortages.seems_short(OFFER)
    assert shortages.blocks("vision") == []
