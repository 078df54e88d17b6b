"""Nova's filters, weighers and holds, failover slots, and pipelines."""

import math
from importlib.metadata import EntryPoint, EntryPoints

import msgspec
import numpy as np
import pytest

from moorage.api.meta import moment
from moorage.api.v1alpha1.flavors import ProjectQuota
from moorage.api.v1alpha1.pipelines import PipelineSpec
from moorage.api.v1alpha1.reservations import Cover, ReservationSpec
from moorage.commitments.decisions import pipelines
from moorage.commitments.decisions.nova.failover import Pass, shares_safely, users
from moorage.commitments.state import Server
from moorage.errors import InputError
from moorage.placement.framework.steps import Filter, StepError, Weigher
from moorage.placement.model.pausable import finish
from moorage.placement.model.reasons import Reason
from tests.support.builders import node
from tests.support.promises import World, commitment, custom, flavor_group, hypervisor, vm_commitment, wrapped

BOTH = ["good", "other"]
X86 = {"capabilities": {"cpuArch": "x86_64"}}


@pytest.fixture
def world():
    return World().add(flavor_group())


def define(world, name, domain="nova", **spec):
    spec = msgspec.convert({"schedulingDomain": domain, **spec}, PipelineSpec)
    world.engine.pipelines[name] = pipelines.compile_pipeline(name, spec)
    return {"pipeline": name}


def step(name, **params):
    kinds = {bool: "boolValue", list: "stringListValue", dict: "floatMapValue"}
    return {
        "name": name,
        "params": [{"key": key, kinds[type(value)]: value} for key, value in params.items()],
    }


def group(policy, **fields):
    return {"instance_group": wrapped(policy=policy, **fields)}


@pytest.mark.parametrize(
    ("good", "other", "asked"),
    [
        ({}, {"conditions": [{"type": "Ready", "status": "False"}]}, {}),
        ({}, {"conditions": [{"type": "HypervisorDisabled", "status": "True"}]}, {}),
        ({}, {"zone": "az-b"}, {}),
        ({}, {}, {"ignore_hosts": ["other"]}),
        ({}, {}, {"force_hosts": ["good"]}),
        (X86, {}, {"specs": {"capabilities:cpu_arch": "x86_64"}}),
        ({}, {"domainCapabilities": {"hypervisorType": "ch"}}, {}),
        ({"spec": {"customTraits": ["T"]}}, {}, {"specs": {"trait:T": "required"}}),
        ({}, {"traits": ["T"]}, {"specs": {"trait:T": "forbidden"}}),
        ({"traits": ["COMPUTE_ACCELERATORS"]}, {}, {"specs": {"accel:device_profile": "x"}}),
        ({}, {}, group("affinity", hosts=["good"])),
        (
            {"vms": ["m1"]},
            {"vms": ["m2", "m3"]},
            group("anti-affinity", members=["m1", "m2", "m3"], _rules={"max_server_per_host": "2"}),
        ),
        ({}, {"used": (63, 0)}, {}),
        ({"used": (0, 248)}, {"used": (0, 249)}, {"num_instances": 2}),
        ({"gib": 4, "effectiveCapacity": {"cpu": 8, "memory": "8Gi"}}, {"capacity": {}}, {}),
        ({}, {"capacity": {"cpu": "lots"}}, {}),
        ({"spec": {"allowedProjects": ["p1"]}}, {"spec": {"allowedProjects": ["p2"]}}, {}),
        ({}, {"aggregates": [{"metadata": {"filter_tenant_id_2": "p2, p3"}}]}, {}),
        (X86, {}, {"intent": "live_migrate", "hints": {"source_host": "good"}}),
        ({"aggregates": [{"uuid": "b"}]}, {}, {"requested_destination": wrapped(aggregates=["a,b"])}),
        ({}, {}, {"requested_destination": wrapped(host="good")}),
    ],
)
def test_each_filter_keeps_the_one_host_that_suits(world, good, other, asked):
    world.add(hypervisor("good", **good), hypervisor("other", **other))

    assert world.ask("vm", BOTH, **asked) == ["good"]


def test_filters_with_params_and_those_that_refuse_every_host(world):
    world.add(hypervisor("good", traits=["CUSTOM_EXTERNAL_CUSTOMER_EXCLUSIVE"]), hypervisor("other"))
    customers = define(world, "c", filters=[step("filter_external_customer", domainNamePrefixes=["ext"])])
    excluding = define(world, "e", filters=[step("filter_exclude_hosts", excludedHosts=["other"])])
    enforcing = define(world, "q", filters=[step("filter_quota_enforcement", enforce=True)])
    quota = custom("ProjectQuota", "q", projectID="p1", quota={"hw_version_g1_ram": {"az-a": 8}})

    assert world.ask("vm", BOTH, hints={"domain_name": ["ext-1"]}, body=customers) == ["good"]
    assert world.ask("vm", BOTH, hints={"domain_name": "own"}, body=customers) == BOTH
    assert world.ask("vm", BOTH, body=excluding) == ["good"]
    assert world.ask("vm", BOTH, image=wrapped(properties=wrapped(img_hv_type="vmware"))) == []
    world.state.quotas["q"] = msgspec.convert(quota, ProjectQuota)
    assert world.ask("vm", BOTH, body=enforcing) == BOTH
    assert world.ask("second", BOTH, body=enforcing) == []
    assert world.ask("second", BOTH) != []


def test_a_score_is_the_start_plus_each_multiplier_times_tanh_and_ties_go_by_name(world):
    world.add(hypervisor("full", gib=32, used=(0, 16)), *(hypervisor(name, gib=32) for name in ("z", "y")))
    spread = define(world, "spread", weighers=[{"name": "kvm_binpack", "multiplier": -1}])

    assert world.ask("vm", ["full", "z", "y"], body=spread) == ["y", "z", "full"]
    assert world.decisions["vm-vm"].aggregated_out_weights == {"y": -0.2449, "z": -0.2449, "full": -0.6351}
    assert world.ask("vm", {"full": 2.0, "z": 0.0}, body=spread) == ["full", "z"]
    assert world.decisions["vm-vm"].normalized_in_weights["full"] == round(math.tanh(2), 4)
    assert world.ask("vm", {"y": 30.0, "z": 40.0}, body=define(world, "bare")) == ["z", "y"]


def test_the_built_in_pipelines_spread_pack_and_follow_groups_and_slots(world):
    world.add(hypervisor("busy", used=(8, 64), vms=["friend"]), hypervisor("idle"))
    hosts = ["busy", "idle"]

    assert world.ask("vm", hosts)[0] == "idle"
    assert world.ask("vm", hosts, specs={"trait:CUSTOM_HANA_EXCLUSIVE_HOST": "required"}) == []
    assert world.ask("vm", hosts, body={"pipeline": "kvm-hana-bin-packing"})[0] == "busy"
    assert world.ask("vm", hosts, **group("soft-affinity", members=["friend"]))[0] == "busy"
    assert world.book(vm_commitment("x", 8)) == [("idle", "8Gi")]
    world.add(hypervisor("idle", used=(16, 128)))
    assert (world.ask("vm", hosts)[0], world.ask("theirs", hosts, project="p2")[0]) == ("idle", "busy")


def test_an_answer_holds_its_room_until_it_expires_and_a_slot_unlocks_once_for_its_owner(world):
    world.add(hypervisor("h", gib=16))
    world.book(vm_commitment("x", 8))

    assert world.ask("a", ["h"], project="p2") == ["h"]
    assert world.ask("a", ["h"], project="p2") == ["h"]
    assert world.ask("b", ["h"], project="p2") == []
    assert (
        world.ask("own", ["h"]) == ["h"] and world.state.slots["vm-own"].in_flight_reservation.slot == "x-0"
    )
    assert world.ask("own-too", ["h"]) == []
    world.ledger.advance(302)
    assert world.ask("b", ["h"], project="p2") == ["h"]


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"body": {"weights": {}}}, "hosts and weights"),
        ({"specs": {"capabilities:hypervisor_type": "xen"}}, "pipeline is empty"),
        ({"body": {"options": {"read_only": True}}}, "options.read_only"),
        ({"instance_uuid": "../x"}, "instance_uuid"),
    ],
)
def test_a_bad_question_is_refused_by_field(world, asked, message):
    with pytest.raises(InputError, match=message):
        world.ask("vm", ["h"], **asked)


def broken(_):
    return Filter("anything", check=lambda cycle_state, host_state: 1 / 0)


def by_name(params):
    return Weigher(
        "anything",
        lambda cycle_state, _: cycle_state.hosts_where("b", lambda a: a.host.name == "b").astype(np.float64),
    )


def test_other_packages_add_steps_and_one_that_fails_fails_the_decision(world, monkeypatch, contained):
    class Loaded(EntryPoint):
        def load(self):
            return globals()[self.value]

    def installed(group):
        return EntryPoints(Loaded(name, name, group) for name in ("broken", "by_name"))

    monkeypatch.setattr(pipelines, "entry_points", installed)
    world.add(hypervisor("h"), node("a", 2), node("b", 2))

    with pytest.raises(StepError, match="the step broken failed: ZeroDivisionError"):
        world.ask("vm", ["h"], body=define(world, "n", filters=[{"name": "broken"}]))
    define(world, "gpu-slots", "slots", weighers=[{"name": "by_name"}])
    assert world.book(commitment("x", 1)) == [("b", 1)]
    define(world, "pods", "pods", filters=[{"name": "broken"}])
    world.engine.pipeline = world.engine.pipelines["pods"]
    assert not world.run("p", cards=1) and world.refusals["default/p"].reason is Reason.PIPELINE_FAILED
    assert [failure.subject.key for failure in contained] == ["n", "pods"]
    contained.clear()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (
            {"filters": [{"name": "filter_correct_az"}, {"name": "nope"}]},
            r'spec.filters\[1\]: there is no step "nope"',
        ),
        ({"weighers": [{"name": "vmware_binpack"}]}, r"spec.weighers\[0\]: there is no step"),
        ({"filters": [{"name": "kvm_binpack"}]}, "is not a filter"),
        ({"filters": [step("filter_correct_az", typo=True)]}, "unknown field `typo`"),
        ({"weighers": [step("kvm_binpack", resourceWeights={"disk": 1.0})]}, "resourceWeights"),
    ],
)
def test_a_step_that_cannot_be_built_is_refused(world, spec, message):
    with pytest.raises(InputError, match=message):
        define(world, "x", **spec)


def cover(host, **vms):
    return ReservationSpec(target_host=host, failover_reservation=Cover("g1", vms))


@pytest.mark.parametrize(
    ("slots", "safe"),
    [
        ([cover("s1", vm="h", a="h1"), cover("s2", vm="h", b="h2")], True),
        ([cover("h", vm="h")], False),
        ([cover("s1", vm="h"), cover("s1", vm="h")], False),
        ([cover("s1", vm="h", a="h")], False),
        ([cover("s1", vm="h", a="s2"), cover("s2", vm="h")], False),
        ([cover("s1", vm="h", a="h1"), cover("s2", vm="h", b="h1")], False),
        ([cover("s1", vm="h", a="h1"), cover("s2", vm="h", a="h1")], False),
    ],
)
def test_the_rules_for_sharing_a_failover_slot(slots, safe):
    assert shares_safely("vm", slots) is safe


def test_failover_cover_is_shared_unlocks_only_for_evacuation_and_outlasts_an_empty_inventory():
    world = World(failover={"flavorFailoverRequirements": {"g1.*": 1, "*": 0}}).add(flavor_group())
    world.add(
        *(hypervisor(f"h{n}", gib=8, used=(2, 8), vms=[f"vm{n}"]) for n in (1, 2)), hypervisor("spare", gib=8)
    )
    flavor = world.state.groups()["g1"].flavors[-1]
    world.state.inventory = {
        f"vm{n}": Server(f"vm{n}", "p1", flavor, f"h{n}", "az-a", moment(0)) for n in (1, 2)
    }

    def a_pass():
        done = finish(Pass(world.state).run(0, [name for name in world.state.slots if "failover" in name]))
        for name, slot in done.draft.changed.items():
            world.state.put_slot(name, slot)
        return [
            (s.target_host, sorted(users(s))) for s in world.state.slots.values() if users(s)
        ], done.acknowledged

    assert a_pass() == ([("spare", ["vm1", "vm2"])], [])
    assert a_pass()[1] == list(world.state.slots)
    quiet = {"options": {"skip_inflight": True}}
    assert (
        world.ask("vm1", ["spare"], body=quiet)
        == world.ask("other", ["spare"], intent="evacuate", body=quiet)
        == []
    )
    assert world.ask("vm1", ["spare"], intent="evacuate", body=quiet) == ["spare"]

    world.state.inventory = {}
    assert a_pass()[0] == [("spare", ["vm1", "vm2"])]
    world.add(hypervisor("h1", gib=8))
    assert a_pass()[0] == [("spare", ["vm2"])]
    world.add(hypervisor("h2", gib=8))
    assert a_pass()[0] == [] and not world.state.slots
