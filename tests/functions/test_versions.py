"""Which version a name means, which takes a call, and how each is listed."""

import time

import pytest

from moorage.api.meta import ObjectMeta, moment
from moorage.api.v1alpha1.functions import (
    Function,
    FunctionSpec,
    FunctionStatus,
    FunctionVersion,
    Killed,
    Phase,
    Scale,
    Template,
    TrafficShare,
    VersionSpec,
)
from moorage.errors import InputError, MoorageError
from moorage.functions.commands.listing import rows
from moorage.functions.commands.lookup import Found, select
from moorage.functions.controllers.edits import new_deployment
from moorage.functions.decisions.pods import check_limits
from moorage.functions.decisions.traffic import APPLIED, TrafficSplit, call_shares


def version(name, state="active", namespace="a"):
    notes = {APPLIED: "1"} if state == "applied" else {}
    spec = VersionSpec(f"id-{namespace}", "echo", Template(image="i"))
    made = FunctionVersion(ObjectMeta(name, namespace, f"id-{name}", annotations=notes), spec)
    if state not in ("undeployed", "applied"):
        spec.deployment = new_deployment([Scale(int(state == "starting"))])
    if state == "killed":
        spec.killed = Killed(moment(time.time()), "leak")
    if state == "error":
        made.status.phase, made.status.deployment_id = Phase.ERROR, spec.deployment.id
    return made


def split(traffic, versions, kept=()):
    spec = FunctionSpec(traffic=tuple(TrafficShare(*share) for share in traffic.items()))
    return TrafficSplit(
        Function(ObjectMeta("f"), spec, FunctionStatus(latest_version="new", traffic=kept)), versions
    )


def takers(found):
    return [one.metadata.name for one in found.takers()[0]]


@pytest.mark.parametrize(
    ("phase", "queues"), [(Phase.DEPLOYING, True), (Phase.DEGRADED, True), (Phase.ERROR, False)]
)
def test_calls_queue_for_a_version_with_no_instance_yet_unless_another_can_answer(phase, queues):
    function, empty, able = Function(ObjectMeta("f"), FunctionSpec()), version("empty"), version("able")
    empty.status.phase, empty.status.deployment_id = phase, empty.spec.deployment.id
    assert call_shares(function, [empty])[0] == ([empty] if queues else [])
    assert call_shares(function, [empty, able])[0] == [able]


@pytest.mark.parametrize(
    ("state", "expected"),
    [("active", ["old"]), ("starting", ["new"]), ("applied", ["new"]), ("killed", []), ("undeployed", [])],
)
def test_a_version_with_no_weight_stands_in_only_for_one_that_is_on_its_way(state, expected):
    found = split({"id-old": 1}, [version("old", state), version("new")])
    assert (takers(found), "old" in found.complaint) == (expected, state != "active")


def test_calls_go_on_while_the_latest_version_has_not_reached_the_cache():
    assert takers(split({"latest": 1}, [version("old")])) == ["old"]


def test_a_typo_in_traffic_keeps_the_last_good_split():
    versions = [version("old"), version("new")]
    kept = split({"old": 9, "latest": 1}, versions).kept()
    found = split({"odl": 9, "latest": 1}, versions, kept)
    assert (found.unknown, found.takers(), found.kept()) == (["odl"], (versions, [9, 1]), kept)


def test_a_bare_name_reaches_another_namespace_only_for_reading():
    theirs, ours = version("theirs", namespace="b"), version("ours")
    with pytest.raises(MoorageError, match=r"no scheduled function found.*Did you mean b/echo"):
        select(Found([theirs], []), "a", "echo").require_scheduled("echo")
    assert select(Found([theirs], []), "a", "echo", reading=True).versions == [theirs]
    assert select(Found([theirs], []), "a", "id-b").versions == [theirs]
    assert select(Found([theirs, ours], []), "a", "echo", reading=True).versions == [ours]
    with pytest.raises(InputError, match="a/echo, b/echo"):
        select(Found([theirs, ours], []), "c", "echo", reading=True)


@pytest.mark.parametrize(
    ("wanted", "cause"), [("bad", 'no version "bad", only v'), ("", r"killed at .*leak")]
)
def test_no_match_names_its_cause(wanted, cause):
    with pytest.raises(MoorageError, match=cause):
        select(Found([version("v", "killed")], []), "a", "echo", wanted).require_scheduled("echo")


@pytest.mark.parametrize(
    ("state", "draining", "phase"),
    [
        ("error", False, "FAILED"),
        ("active", False, "IDLE"),
        ("starting", False, "DEPLOYING"),
        ("active", True, "DRAINING"),
        ("killed", True, "INACTIVE"),
    ],
)
def test_the_phase_of_a_version_with_no_instance(state, draining, phase):
    (row,) = rows(Found([version("v", state)], []), draining=draining)
    assert (row.phase, row.version_name) == (phase, "v")


@pytest.mark.parametrize(
    ("limit", "amount", "cause"),
    [
        ("nvidia.com/gpumem", "8GB", r'gpumem.*"8GB" is not a number of MiB'),
        ("nvidia.com/gpumem", "8Gi", "Write 8192"),
        ("nvidia.com/gpu", "0.5", "whole number"),
        ("cpu", "-1", "below zero"),
    ],
)
def test_a_limit_that_no_pod_could_have_is_refused_by_name(limit, amount, cause):
    with pytest.raises(InputError, match=cause):
        check_limits(Template(resources={limit: amount}))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("invoke f --key=k --gateway=127.0.0.1:1", "begin it with http://"),
        ("deploy f --idle-timeout=5", '--idle-timeout: "5" is not a duration'),
        ("key create --expires-in=30days", "is not a duration"),
    ],
)
def test_a_bad_flag_is_refused_before_any_request(moorage, tmp_path, words, cause):
    code, _, err = moorage("function", *words.split(), f"--kubeconfig={tmp_path}/none")
    assert (code, cause in err) == (2, True)
