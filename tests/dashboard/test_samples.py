import pytest

from moorage.api.meta import moment
from moorage.dashboard import samples
from moorage.placement.model.pausable import finish
from tests.support.builders import node, pod
from tests.support.lively import custom
from tests.support.offline import Offline, holding


@pytest.fixture
def offline():
    fleet = Offline()
    fleet.add(node("a", 4), custom("Team", "vision", namespaces=["cv"], quota={"gpus": 3}))
    fleet.runtime.ledger.advance(int(fleet.runtime.ledger.now) + 1)
    return fleet


def a_minute_passes(offline):
    finish(offline.viewer.samples.take())
    offline.runtime.ledger.advance(offline.runtime.ledger.now + 60)


def created_now(offline, name, namespace, **options):
    manifest = pod(name, namespace=namespace, cards=1, **options)
    manifest["metadata"]["creationTimestamp"] = moment(offline.runtime.ledger.now)
    return manifest


def test_the_charts_follow_allocation_and_waits_and_a_team_has_its_own(offline):
    started = created_now(offline, "train", "cv", on="a", holding=holding("a", 0, 16000))
    offline.add(created_now(offline, "train", "cv"), created_now(offline, "other", "default"))
    a_minute_passes(offline)
    a_minute_passes(offline)
    offline.add(started)
    a_minute_passes(offline)

    def charted(team):
        points = offline.viewer.samples.points(team, "all")
        return [(one.cards[0], one.quota, one.waiting, one.longest_wait, one.mean_wait) for one in points]

    assert charted("") == [
        (0, 0, 2, 0, None),
        (0, 0, 2, 60, None),
        (100, 0, 1, 120, 120),
        (100, 0, 1, 180, None),
    ]
    assert charted("vision") == [
        (0, 300, 1, 0, None),
        (0, 300, 1, 60, None),
        (100, 300, 0, 0, 120),
        (100, 300, 0, 0, None),
    ]


def test_only_a_team_that_has_changed_is_sampled(offline):
    offline.add(*(custom("Team", f"team-{i}", namespaces=[f"ns-{i}"]) for i in range(50)))
    a_minute_passes(offline)

    assert len(list(offline.viewer.samples.take())) == 1
    offline.add(pod("late", namespace="ns-7", cards=1))
    assert len(list(offline.viewer.samples.take())) == 2


def test_the_samples_and_the_points_are_bounded_and_a_namespace_that_has_gone_is_forgotten(
    offline, monkeypatch
):
    monkeypatch.setattr(samples, "MOST_SAMPLES", 200)
    offline.add(pod("brief", namespace="gone", cards=1))
    a_minute_passes(offline)
    offline.remove("Pod", "gone/brief")
    for _ in range(399):
        a_minute_passes(offline)

    kept = offline.viewer.samples
    assert {team: len(ring) for team, ring in kept.rings.items()} == {"": 200, "vision": 1}
    assert (len(kept.points("vision", "all")), len(kept.points("", "hour"))) == (101, 61)


def test_the_samples_begin_afresh_when_the_clock_is_set_back(offline):
    for _ in range(5):
        a_minute_passes(offline)
    offline.runtime.ledger.rewind(offline.runtime.ledger.now - 200)
    a_minute_passes(offline)

    assert len(offline.viewer.samples.points("vision", "all")) == 2
