import json
from datetime import datetime

import msgspec
import pytest

from moorage.api.k8s.nodes import Node
from moorage.api.v1alpha1.rollouts import (
    POLICIES,
    ROLLOUTS,
    BatchState,
    Exponential,
    Fixed,
    InterruptionBudget,
    Linear,
    MaintenanceWindow,
)
from moorage.api.v1alpha1.routing import HANDOVER
from moorage.disruption.drain import drain_of
from moorage.disruption.settings import MaintenanceSettings
from moorage.disruption.windows import opens_at
from moorage.errors import InputError
from moorage.maintenance.commands import edits
from moorage.maintenance.commands.convert import checked
from moorage.maintenance.decisions import node_state
from moorage.maintenance.decisions.batches import Compartment, ceiling_of, compartments_of
from moorage.maintenance.decisions.node_state import Stage, StageState
from moorage.maintenance.decisions.node_status import ObstacleKind, node_status_of
from moorage.maintenance.decisions.packages import config_hash, version_order
from moorage.maintenance.decisions.planner import Fleet, plan_all
from moorage.maintenance.decisions.results import Seen, record
from moorage.maintenance.decisions.rollout import Rollout, check_rollout
from moorage.maintenance.decisions.stage_jobs import (
    RunnerOptions,
    StageJob,
    data_manifest,
    job_manifest,
    job_name,
)
from moorage.maintenance.decisions.stages import StageWait, begin, begin_interrupt, needs_of, startable
from tests.support.builders import pod
from tests.support.fleet import typed_pod
from tests.support.rollouts import REBOOT, package, policy, pool, rollout

NODE = msgspec.convert(pool("r")[0], Node)


def made(packages, name="r", its_policy=None, **spec):
    stored = checked(rollout(name, packages, pool="r", **spec), ROLLOUTS)
    return Rollout(stored, its_policy and checked(its_policy, POLICIES), MaintenanceSettings().taint)


def with_config(data, **fields):
    return made({"aa": package(configMap=data, **fields)})


def job(kind=None, failed=0):
    conditions = (
        [{"type": kind, "status": "True", "lastTransitionTime": "1970-01-01T00:16:40Z"}] if kind else []
    )
    return msgspec.convert({"metadata": {}, "status": {"conditions": conditions, "failed": failed}}, StageJob)


def recorded(spec, entries, its_job, now=1000, on=NODE):
    return record(spec, entries, Seen(on, lambda _: its_job, now, 180))


def started(spec, entries, run="1"):
    return begin(spec, entries, startable(spec, entries, needs_of(spec, entries)), run)


def advanced(spec, stages, entries=None):
    entries = entries or {}
    for _ in range(stages):
        entries = recorded(spec, started(spec, entries), job("Complete"))
    return entries


def test_a_config_run_counts_for_the_data_that_it_mounted_and_no_other():
    a, b = with_config({"k": "A"}), with_config({"k": "B"})
    running = started(a, advanced(a, 1))

    assert needs_of(a, recorded(a, running, job("Complete"))) == {"aa": StageWait.DONE}
    assert needs_of(b, recorded(b, running, job("Complete"))) == {"aa": Stage.CONFIG}
    assert needs_of(b, running) == {"aa": Stage.CONFIG}
    assert needs_of(made({"aa": package(configMap={"k": "A"})}, priority=9), running) == {
        "aa": StageWait.RUNNING
    }


def test_an_edit_that_is_reverted_mid_run_still_reruns_config_and_owes_its_interrupt():
    a, b = (with_config({"k": text}, configInterrupts={"k": REBOOT}) for text in "AB")
    half_applied = started(b, advanced(a, 2))

    assert needs_of(a, half_applied) == {"aa": Stage.CONFIG}
    assert needs_of(a, advanced(a, 1, half_applied)) == {"aa": StageWait.OWES_INTERRUPT}


def test_an_edit_leaves_a_healthy_apply_alone_and_a_lost_job_is_remade_only_from_current_data():
    a, b = with_config({"k": "A"}), with_config({"k": "B"})
    applying = started(a, {})

    assert needs_of(b, recorded(b, applying, job())) == {"aa": StageWait.RUNNING}
    assert needs_of(b, recorded(b, applying, job(failed=2))) == {"aa": Stage.APPLY}
    assert needs_of(a, recorded(a, applying, None)) == {"aa": StageWait.RUNNING}
    assert needs_of(b, recorded(b, applying, None)) == {"aa": Stage.APPLY}


def test_recording_twice_changes_nothing_and_restarts_count_failed_pods():
    spec = with_config({})
    once = recorded(spec, started(spec, {}), job("Complete", failed=2))

    assert (once["aa|1.0.0"].restarts, recorded(spec, once, job("Failed"))) == (2, once)


def test_the_hash_ignores_order_and_tells_where_a_key_ends():
    assert config_hash({"a": "1", "b": "2"}) == config_hash({"b": "2", "a": "1"})
    assert config_hash({"ab": "c"}) != config_hash({"a": "bc"})


def test_a_job_uses_the_folders_that_are_set_and_says_which_of_the_hosts_variables_it_overrides():
    spec = made({"aa": package(env=[{"name": "HOME", "value": "/mine"}])})
    (entry,) = started(spec, {}).values()

    manifest = job_manifest(spec, NODE, entry, 0, RunnerOptions("agent", [], 3, "/etc/pkg", "/etc/logs"))

    unpack, apply, _ = manifest["spec"]["template"]["spec"]["initContainers"]
    env = {variable["name"]: variable["value"] for variable in apply["env"]}
    assert unpack["command"][-1].startswith(f"/root/etc/pkg/{spec.name}/")
    assert (env["SKYHOOK_LOG_DIR"], env["MOORAGE_PACKAGE_SETS"]) == (f"/etc/logs/{spec.name}", "HOME")
    assert "/var/l" not in str(manifest)


def test_a_job_mounts_the_immutable_data_that_it_is_stamped_with_and_each_run_has_its_own_name():
    spec = made({"a" * 43: package(configMap={"k": "A"})}, name="r" * 53)
    (entry,), (again,) = started(spec, {}).values(), started(spec, {}, run="2").values()

    manifest, data = (
        job_manifest(spec, NODE, entry, 0, RunnerOptions("agent", [], 3)),
        data_manifest(spec, *spec.packages.values()),
    )

    assert (
        manifest["spec"]["template"]["spec"]["volumes"][-1]["configMap"]["name"] == data["metadata"]["name"]
    )
    assert data["immutable"]
    assert data["metadata"]["name"].endswith(manifest["metadata"]["annotations"]["moorage.dev/config-hash"])
    assert len({job_name(spec, NODE, entry), job_name(spec, NODE, again)}) == 2
    assert len(manifest["metadata"]["name"]) <= 63


def test_a_version_that_another_has_overwritten_is_not_taken_for_done():
    one, two = (made({"aa": package(version)}) for version in ("1.0.0", "2.0.0"))
    failed_upgrade = recorded(two, started(two, advanced(one, 2)), job("Failed"))

    assert needs_of(one, failed_upgrade) == {"aa": Stage.APPLY}
    assert needs_of(two, advanced(one, 2, advanced(two, 2))) == {"aa": Stage.UPGRADE}
    assert sorted(["1.10", "v1.9.0", "1.10.0-rc.2", "1.10.0-rc.10"], key=version_order) == [
        "v1.9.0",
        "1.10.0-rc.2",
        "1.10.0-rc.10",
        "1.10",
    ]


def test_serial_runs_one_package_at_a_time():
    spec = made({"aa": package(), "bb": package()}, serial=True)

    assert startable(spec, {}, needs_of(spec, {})) == {"aa": Stage.APPLY}
    assert started(spec, running := started(spec, {})) == running


@pytest.mark.parametrize(
    ("its_job", "now", "boot_id", "expected"),
    [
        (job("Complete"), 1100, "first", StageState.IN_PROGRESS),
        (job("Complete"), 4600, "first", StageState.ERRORING),
        (job("Failed"), 1100, "first", StageState.IN_PROGRESS),
        (job("Failed"), 1180, "first", StageState.ERRORING),
        (job("Failed"), 1180, "second", StageState.COMPLETE),
        (None, 1001, "second", StageState.COMPLETE),
    ],
)
def test_only_a_new_boot_id_completes_a_reboot(its_job, now, boot_id, expected):
    spec = made({"aa": package(interrupt={"type": "noop"}), "bb": package(interrupt=REBOOT)})
    entries = advanced(spec, 2)
    entries = begin_interrupt(spec, entries, needs_of(spec, entries), "run", "first", 1000)
    manifest = pool("r")[0]
    manifest["status"]["nodeInfo"] = {"bootID": boot_id}

    after = recorded(spec, entries, its_job, now, msgspec.convert(manifest, Node))

    assert after["bb|1.0.0"].state is expected
    assert after["aa|1.0.0"].state is (expected if expected is StageState.COMPLETE else StageState.SKIPPED)


@pytest.mark.parametrize(
    ("stage", "need"),
    [(None, Stage.APPLY), (Stage.CONFIG, Stage.CONFIG), (Stage.INTERRUPT, StageWait.OWES_INTERRUPT)],
)
def test_rerun_starts_a_package_again_from_the_stage_given(stage, need):
    spec = made({"aa": package(interrupt=REBOOT)})

    def annotated(notes):
        return msgspec.convert(pool("r", annotations=notes)[0], Node)

    done = annotated({node_state.STATE + "r": node_state.encode(advanced(made({"aa": package()}), 2))})

    assert node_status_of(spec, done).done
    assert node_status_of(spec, annotated(edits.rerun(done, "r", "aa", stage))).needs == {"aa": need}


@pytest.mark.parametrize(
    "text",
    [
        "",
        "[]",
        "null",
        '{"aa|1": {}}',
        '{"x": {"name": "aa", "version": "1", "image": "i", "stage": "apply", "state": "complete"}}',
    ],
)
def test_unreadable_state_is_never_empty(text):
    node_status = node_status_of(
        with_config({}), msgspec.convert(pool("r", annotations={node_state.STATE + "r": text})[0], Node)
    )

    assert (node_status.obstacle.block, node_status.workable, node_status.done) == (
        ObstacleKind.MALFORMED,
        False,
        False,
    )


@pytest.mark.parametrize(
    ("strategy", "ceiling", "failing", "sizes"),
    [
        (Exponential(), 15, (), [1, 2, 4, 8]),
        (Exponential(), 4, (), [1, 2, 4, 4, 4]),
        (Linear(delta=2), 15, (), [1, 3, 5, 6]),
        (Fixed(initial_batch=9), 6, (), [6, 6, 3]),
        (None, 8, (0,), [8, 7]),
        (Exponential(), 15, (1,), [1, 2, 1, 2, 4, 5]),
        (Linear(failure_threshold=2), 15, (0, 1), [1, 1]),
        (Fixed(initial_batch=5, failure_threshold=1), 15, (1,), [5, 5, 5]),
    ],
)
def test_batch_sizes_follow_the_strategy_and_stop_only_below_the_safety_limit(
    strategy, ceiling, failing, sizes
):
    compartment, batch, seen = Compartment("c", strategy, list(range(15)), ceiling), BatchState(), []
    while sum(seen) < 15 and not batch.should_stop:
        seen.append(size := min(compartment.size(batch), 15 - sum(seen)))
        batch = compartment.scored(batch, size, size - (len(seen) - 1 in failing), sum(seen), 0)

    assert seen == sizes


def test_a_ceiling_is_never_0_while_there_are_nodes():
    budgets = (
        InterruptionBudget(count=0),
        InterruptionBudget(percent=1),
        InterruptionBudget(percent=39),
        None,
    )

    assert [ceiling_of(budget, 10) for budget in budgets] == [1, 1, 3, 10]
    assert ceiling_of(InterruptionBudget(count=3), 0) == 0


def test_a_node_in_several_compartments_takes_the_safest():
    def compartment(name, count, strategy=None):
        return {"name": name, "selector": {}, "budget": {"count": count}} | (
            {"strategy": {strategy: {}}} if strategy else {}
        )

    options = [
        compartment("none", 1),
        compartment("wide", 9, "linear"),
        compartment("z", 2, "linear"),
        compartment("fast", 1, "exponential"),
    ]
    spec = made({}, its_policy=policy("p", {"count": 1}, compartments=options))

    assert [c.name for c in compartments_of(spec, {"n": NODE}) if c.nodes] == ["z"]


@pytest.mark.parametrize(
    ("cap", "granted"), [({}, 4), ({"max_nodes": 3}, 3), ({"max_gpus": 17}, 2), ({"max_gpus": 7}, 0)]
)
def test_one_cap_covers_all_rollouts_and_the_emptiest_nodes_go_first(cap, granted):
    nodes = {f"{name}-{i}": msgspec.convert(pool(name, 2)[i], Node) for name in "ab" for i in range(2)}
    specs = [
        Rollout(checked(rollout(name, {"aa": package()}), ROLLOUTS), None, MaintenanceSettings().taint)
        for name in "ab"
    ]
    fleet = Fleet(nodes, lambda _: 8, lambda name: (name.endswith("0"),), lambda _: {}, 0, **cap)

    plans = plan_all(
        {spec: {name: node_status_of(spec, n) for name, n in nodes.items()} for spec in specs}, fleet
    )

    assert [name for plan in plans for name in plan.grants] == ["a-1", "a-0", "b-1", "b-0"][:granted]


@pytest.mark.parametrize(
    ("now", "opens"),
    [
        ("2027-01-08T12:00Z", "2027-01-09T22:00Z"),
        ("2027-01-10T01:59Z", "2027-01-10T01:59Z"),
        ("2027-06-27T01:00Z", "2027-07-03T21:00Z"),
    ],
)
def test_no_turn_begins_outside_a_window(now, opens):
    now, opens = (datetime.fromisoformat(text).timestamp() for text in (now, opens))
    window = {"start": "23:00", "duration": "4h", "days": ["Sat"], "timeZone": "Europe/Berlin"}
    spec = made({"aa": package()}, maintenanceWindows=[window])

    (plan,) = plan_all(
        {spec: {"n": node_status_of(spec, NODE)}},
        Fleet({"n": NODE}, lambda _: 0, lambda _: (), lambda _: {}, now),
    )

    assert opens_at([msgspec.convert(window, MaintenanceWindow)], now) == opens
    assert bool(plan.grants) == (now == opens)


def test_a_drain_leaves_a_pod_to_its_owner_only_for_as_long_as_the_pod_says():
    pods = [
        typed_pod(pod(name, annotations={HANDOVER: text}, on="n"))
        for name, text in (("a", "60"), ("b", "soon"))
    ]

    early, late = (drain_of(made({}).drain_rules(), pods, waited) for waited in (59, 60))

    assert (early.evict, list(early.staying), early.next_handover) == (pods[1:], ["default/a"], 60)
    assert late.evict == pods


def test_a_drain_spares_some_pods_and_is_blocked_by_others_as_its_options_say():
    owned = {
        "ownerReferences": [
            {"apiVersion": "v1", "kind": "ReplicaSet", "name": "o", "uid": "o", "controller": True}
        ]
    }
    pods = [
        typed_pod(pod("system", namespace="kube-system", on="n")),
        typed_pod(pod("static", annotations={"kubernetes.io/config.mirror": "x"}, on="n")),
        typed_pod(pod("bare", on="n")),
        typed_pod(pod("scratch", volumes=[{"name": "v", "emptyDir": {}}], on="n"), **owned),
    ]

    careful = drain_of(made({}, drain={"force": False, "deleteEmptyDirData": False}).drain_rules(), pods)

    assert [p.metadata.name for p in drain_of(made({}).drain_rules(), pods).evict] == ["bare", "scratch"]
    assert (careful.evict, list(careful.staying)) == ([], ["default/bare", "default/scratch"])


def test_the_shared_memory_of_a_function_does_not_hold_up_a_drain_that_keeps_local_data():
    instance = typed_pod(
        pod("a", volumes=[{"name": "moorage-shm", "emptyDir": {"medium": "Memory"}}], on="n")
    )

    drain = drain_of(made({}, drain={"deleteEmptyDirData": False}).drain_rules(), [instance])

    assert drain.evict == [instance]


@pytest.mark.parametrize(
    ("packages", "message"),
    [
        ({"aa": package(dependsOn={"bb": "1.0.0"}), "bb": package(dependsOn={"aa": "1.0.0"})}, "cycle"),
        ({"aa": package(image="registry:5000/p:2.0.0")}, 'the tag "2.0.0"'),
        ({"aa": package(name="other")}, "equal the package's key"),
        ({"aa": package(configMap={"a b": ""})}, "file name"),
        ({"aa": package(configMap={"a": ""}, configInterrupts={"b*": REBOOT})}, "matches no key"),
        (
            {"aa": package(resources={"cpuRequest": 2, "cpuLimit": 1, "memoryRequest": 1, "memoryLimit": 1})},
            "no limit below",
        ),
    ],
)
def test_what_the_schema_cannot_see_halts_the_rollout_by_name(packages, message):
    assert message in made(packages).problem
    assert not node_status_of(made(packages), NODE).done


def test_a_registry_port_is_not_a_tag():
    assert made({"aa": package(image="registry:5000/p")}).packages["aa"].image == "registry:5000/p:1.0.0"


def test_convert_rewrites_a_skyhook_and_refuses_a_field_that_it_would_lose(moorage, tmp_path):
    source = rollout("base", {"aa": package(interrupt=REBOOT)}) | {
        "apiVersion": "skyhook.nvidia.com/v1alpha1",
        "kind": "Skyhook",
    }
    source["metadata"]["annotations"] = {
        "skyhook.nvidia.com/pause": "true",
        "skyhook.nvidia.com/version": "v0.9",
    }
    (tmp_path / "s.json").write_text(json.dumps(source))

    (converted,) = json.loads(moorage("convert", tmp_path / "s.json", "-o", "json")[1])
    assert (converted["kind"], converted["spec"]) == ("NodeRollout", source["spec"])
    assert converted["metadata"]["annotations"] == {"moorage.dev/pause": "true"}
    assert "is stopped after 1h" in moorage("convert", tmp_path / "s.json")[2]

    source["spec"]["packages"]["aa"]["interupt"] = REBOOT
    (tmp_path / "s.json").write_text(json.dumps(source))
    code, _, err = moorage("convert", tmp_path / "s.json")
    assert (code, "spec.packages.aa.interupt" in err) == (2, True)


@pytest.mark.parametrize(
    ("fields", "saying"),
    [({"aa": package("latest")}, "such as 1.2.0"), ({"a": package()}, "2 to 43 lower-case letters")],
)
def test_a_bad_name_or_version_is_refused_in_words(fields, saying):
    with pytest.raises(InputError, match=saying):
        check_rollout(made(fields).stored)
