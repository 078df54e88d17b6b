import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moorage.api import hami
from moorage.ledger.claims import Owner
from moorage.placement.model.placement import Placement
from moorage.placement.model.reasons import Rejection
from moorage.placement.model.requests import NodePolicy
from moorage.placement.packing import kernel
from moorage.placement.packing.packer import MOST_CACHED_SHAPES, Packer
from moorage.placement.plugins.host_fit import fit
from moorage.placement.sources.pods import pod_request
from tests.support.builders import node, pod
from tests.support.fleet import Fleet, typed_pod
from tests.support.plain_kernel import PlainPacker
from tests.support.randomised import gpu_node, gpu_pod


def prefer(kind, weight, **term):
    return {kind: {"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": weight, **term}]}}


def test_a_share_fills_a_gap_and_leaves_whole_cards_whole(fleet):
    fleet.add(
        node("empty"), node("used"), pod("h", mib=8000, on="used", holding="GPU-used-0,NVIDIA,8000,0:;")
    )
    fleet.engine.listers.packer.observe(pod_request(typed_pod(pod("seen", cards=1))))

    assert fleet.where(pod("p", mib=8000)) == "used"


def test_a_cpu_pod_keeps_off_the_cpu_that_cards_need(fleet):
    fleet.add(node("lean", 4, cpu=32), node("rich", 4, cpu=96))
    fleet.engine.listers.packer.observe(pod_request(typed_pod(pod("seen", cards=1, cpu=8))))

    assert fleet.where(pod("p", cpu=16)) == "rich"


def test_a_flexible_pod_leaves_a_scarce_model_alone(fleet):
    fleet.add(node("scarce", 1, model="NVIDIA H100"), node("plenty", 8))
    picky = pod("seen", cards=1, annotations={hami.USE_MODELS: "H100"})
    fleet.engine.listers.packer.observe(pod_request(typed_pod(picky)))

    assert fleet.where(pod("p", cards=1)) == "plenty"


def test_a_preferred_node_outweighs_packing(fleet):
    fleet.add(node("n2"), node("n1"), pod("h", mib=8000, on="n2", holding="GPU-n2-0,NVIDIA,8000,0:;"))
    term = {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": ["n1"]}]}
    binpack = {hami.NODE_POLICY: "binpack"}

    assert fleet.where(pod("plain", mib=1000, annotations=binpack)) == "n2"
    assert (
        fleet.where(
            pod("p", mib=1000, annotations=binpack, affinity=prefer("nodeAffinity", 100, preference=term))
        )
        == "n1"
    )


def test_a_soft_taint_is_avoided_while_there_is_a_choice(fleet):
    fleet.add(node("tainted", taints=[{"key": "old", "effect": "PreferNoSchedule"}]), node("clean"))

    assert [fleet.where(pod(name, cards=1)) for name in "pq"] == ["clean", "tainted"]


def test_wishes_to_be_near_or_apart_count_from_both_sides(fleet):
    term = {"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"app": "db"}}}
    near, apart = (prefer(kind, 10, podAffinityTerm=term) for kind in ("podAffinity", "podAntiAffinity"))
    fleet.add(node("a"), node("b"), node("c"), pod("db", labels={"app": "db"}, on="c"))
    assert fleet.where(pod("friend", affinity=near)) == "c"

    fleet.ledger.release("default/friend")
    fleet.add(pod("shy", affinity=apart, on="a"))
    assert fleet.where(pod("db-2", labels={"app": "db"})) == "b"


def test_a_soft_spread_takes_turns(fleet):
    fleet.add(node("a"), node("b"))
    spread = {"maxSkew": 1, "topologyKey": "kubernetes.io/hostname", "whenUnsatisfiable": "ScheduleAnyway"}
    options = {
        "labels": {"app": "x"},
        "topologySpreadConstraints": [spread | {"labelSelector": {"matchLabels": {"app": "x"}}}],
    }

    assert sorted(fleet.where(pod(f"p{i}", cpu=1, **options)) for i in range(4)) == ["a", "a", "b", "b"]


def test_the_score_cache_is_bounded(fleet):
    fleet.add(node("a"))
    for millicores in range(1, 2 * MOST_CACHED_SHAPES):
        fleet.engine.place(fleet.ledger, pod_request(typed_pod(pod("p", cpu=f"{millicores}m"))))

    assert len(fleet.engine.listers.packer.rankings) == MOST_CACHED_SHAPES


@pytest.mark.slow
@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from(NodePolicy))
def test_the_kernel_agrees_with_plain_python_and_never_hides_a_host_that_fits(seed, policy):
    chance, fleet, oracle = random.Random(seed), Fleet(), PlainPacker(policy)
    packer = fleet.engine.listers.packer = Packer(policy)
    ledger = fleet.ledger
    fleet.add(*(gpu_node(chance, f"n{i}") for i in range(6)))
    for index in range(40):
        request = pod_request(typed_pod(gpu_pod(chance, "p")))
        packer.observe(request)
        oracle.observe(request)
        ours, theirs = (side.rank(ledger, ledger.generations, request) for side in (packer, oracle))
        assert ours.verdicts.tolist() == theirs.verdicts.tolist()
        assert ours.scores.tolist() == theirs.scores.tolist()
        assert ours.choices.tolist() == theirs.choices.tolist()

        cycle_state = fleet.engine.cycle_state(ledger, request)
        fitting = [
            host_state.row
            for host_state in ledger.host_states()
            if not isinstance(fit(cycle_state, host_state), Rejection)
        ]
        assert all(ours.verdicts[row] == kernel.FITS for row in fitting)
        outcome = fleet.engine.place(ledger, request)
        assert isinstance(outcome, Placement) == bool(fitting)
        if fitting:
            ledger.put(outcome.claim(str(index), Owner("Pod", "default", "p")))
