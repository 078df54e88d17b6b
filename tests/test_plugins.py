"""The plugins that the docs teach run as they are written, and so do those that each release taught."""

import re
import sys
import tomllib

import msgspec
import numpy as np
import pytest
import yaml

from moorage import plugins
from moorage.api.v1alpha1.pipelines import PipelineSpec
from moorage.api.v1alpha1.pools import Scope, Tier
from moorage.burst.catalog import load_catalog
from moorage.burst.clouds import load_provider
from moorage.burst.identity import Installation
from moorage.burst.provider import Order, State
from moorage.burst.settings import BurstSettings
from moorage.burst.workload import Workload
from moorage.commitments.decisions.pipelines import compile_pipeline
from moorage.placement.framework.pipeline import Pipeline
from moorage.placement.plugins.default_pipeline import DEFAULT
from tests.support.acme import KEY, acme_cloud, write_package
from tests.support.builders import node, pod
from tests.support.releases import ROOT, page


@pytest.fixture(params=["today", "released"])
def guide(request, release):
    if request.param == "today":
        return page(ROOT, "plugins.md")
    return (release / "CONTRIBUTING.md").read_text() + page(release, "pipelines.md")


@pytest.fixture
def acme(tmp_path, monkeypatch, guide):
    """The example package, with its entry points written where pip would write them."""
    write_package(tmp_path, guide)
    for name in [name for name in sys.modules if name.partition(".")[0] == "acme"]:
        monkeypatch.delitem(sys.modules, name)
    groups = tomllib.loads((tmp_path / "pyproject.toml").read_text())["project"]["entry-points"]
    (info := tmp_path / "acme-1.0.dist-info").mkdir()
    (info / "entry_points.txt").write_text(
        "".join(
            f"[{group}]\n{name} = {to}\n" for group, points in groups.items() for name, to in points.items()
        )
    )
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_the_example_weigher_wins_a_pod_for_the_labelled_node(acme, guide, fleet):
    spec = msgspec.convert(yaml.safe_load((acme / "pipeline.yaml").read_text())["spec"], PipelineSpec)
    fleet.add(node("plain", 2), node("sunny", 2, labels={"acme.example/solar": "yes"}))
    assert fleet.where(pod("before", mib=1000)) == "plain"

    fleet.engine.pipeline = pipeline = compile_pipeline("pods", spec)

    assert fleet.where(pod("after", mib=1000)) == "sunny"
    kept = {step.name: step.multiplier for step in pipeline.weighers[:-1]}
    added_since = () if guide == page(ROOT, "plugins.md") else ("no-recent-failure", "whole-racks")
    assert kept == {step.name: step.multiplier for step in DEFAULT.weighers if step.name not in added_since}


async def test_the_example_provider_rents_finds_and_deletes_its_own_instances(acme, monkeypatch):
    monkeypatch.setenv("ACME_KEY", KEY)
    installation, boxes = Installation("test"), {"theirs": {"id": "theirs", "name": "web", "state": "up"}}
    (price,) = load_catalog("acme", acme)
    offer = Scope("acme", Tier.ON_DEMAND, "", "l4:1", price.accelerator_id)
    async with acme_cloud(boxes) as url:
        provider = load_provider("acme", installation, BurstSettings(providers={"acme": {"url": url}}))
        name = installation.instance_name("uid", 1)

        made = await provider.create(Order(name, offer, price.hourly_usd, Workload("image", gpus=1), 30))

        assert (made.name, made.state, boxes[made.id]["gpu"]) == (name, State.RUNNING, "acme-l4")
        assert (await provider.instances([""])).instances == [made]
        assert [await provider.delete(made.id, "") for _ in range(2)] == [True, False]
        assert (await provider.get(made.id, ""), list(boxes)) == (None, ["theirs"])


def test_the_example_filter_keeps_a_pod_in_its_rack(guide, fleet):
    (code,) = (
        block for block in re.findall(r"```python\n(.*?)```", guide, re.DOTALL) if "def in_rack" in block
    )
    names = {}
    exec(code, names)
    fleet.engine.pipeline = Pipeline("pods", (names["in_rack"]({"rack": "two"}),), DEFAULT.weighers)
    fleet.add(node("a", labels={"rack": "one"}), node("b", labels={"rack": "two"}))

    assert fleet.where(pod("first", cards=1)) == "b"
    assert fleet.place(pod("second", cards=1)).reasons[plugins.Reason.FILTERED] == 1


def test_a_released_weigher_reads_a_row_s_host_by_the_old_attribute(fleet):
    from moorage.placement.scene import Weigher

    def weigh(scene, allowed):
        return np.array([float(scene.book.at(row).host.name == "b") for row in range(len(allowed))])

    fleet.engine.pipeline = Pipeline("pods", (), (Weigher("b-first", weigh),))
    fleet.add(node("a"), node("b"))

    assert fleet.where(pod("p", cards=1)) == "b"


def test_the_guide_names_everything_that_is_public():
    assert [name for name in plugins.__all__ if f"`{name}`" not in page(ROOT, "plugins.md")] == []
