import json
from pathlib import Path

import msgspec
import pytest

from moorage.api.conversion import convert_all
from moorage.commitments.commands.convert import CONVERTERS
from moorage.commitments.settings import LiquidSettings
from moorage.documents import read_documents
from moorage.errors import InputError

SAMPLE = Path(__file__).parents[1] / "support" / "cortex.yaml"


def converted(tmp_path, text):
    (file := tmp_path / "in.yaml").write_text(text)
    return list(convert_all(read_documents(file), CONVERTERS))


def test_cortex_objects_are_rewritten_and_others_pass_through():
    promise, slot, pipeline, namespace = convert_all(read_documents(SAMPLE), CONVERTERS)

    assert (promise["kind"], list(promise["metadata"])) == ("Commitment", ["name"])
    assert (promise["spec"]["start"], promise["spec"]["allowRejection"]) == ("2026-01-01T00:00:00Z", False)
    assert (slot["spec"]["commitment"], slot["spec"]["targetHost"]) == (promise["metadata"]["name"], "h2")
    assert (pipeline["apiVersion"], namespace["apiVersion"]) == ("moorage.dev/v1alpha1", "v1")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "kvm_binpack",
            "vmware_binpack",
            r'Pipeline "packed": spec.weighers\[0\]: there is no step "vmware_binpack"',
        ),
        ("filter-weigher", "detector", "descheduling"),
        ("amount: 8Gi", "amount: -8Gi", "spec.amount"),
        ("state: confirmed", "colour: red", 'the field "colour"'),
        ("state: confirmed", "amount: 1", 'repeats the key "amount"'),
        ("2099", "2020", "spec.endTime"),
        ("kind: Pipeline", "kind: Knowledge", "has no counterpart"),
        ("kind: Namespace", "", "document 4 has no kind"),
        ("{name: default}", "&a {name: x, again: *a}", "at most 64 deep"),
        ("{name: default}", "[", "in.yaml: "),
    ],
)
def test_what_cannot_be_carried_over_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        converted(tmp_path, SAMPLE.read_text().replace(old, new))


def test_cortexs_switches_are_carried_over_and_those_that_it_leaves_out_are_off(tmp_path):
    api = {"enableReportUsage": True, "flavorGroupResourceConfig": {"g1": {"ram": {"ramUnitGiB": 8}}}}
    config = {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "cortex"}}
    assert converted(tmp_path, json.dumps(config)) == [config]

    config["data"] = {"conf.json": json.dumps({"committedResourceAPI": api})}
    passed, note = converted(tmp_path, json.dumps(config))
    liquid = msgspec.json.decode(note.partition("commitments.liquid=")[2], type=LiquidSettings)

    assert passed == config
    assert (liquid.report_usage, liquid.change_commitments, liquid.quota) == (True, False, False)
    assert (liquid.of("g1").ram_unit_gib, liquid.of("other").ram.handles_commitments) == (8, False)
