import pytest

from moorage.scheduling.routes.extender import Extender
from moorage.scheduling.settings import SchedulingSettings
from tests.support.builders import node, pod
from tests.support.fleet import typed_pod
from tests.support.gangs import team
from tests.support.offline import Offline


@pytest.mark.parametrize(
    ("teams", "reason"), [(["one"], "TeamLimitReached"), (["one", "two"], "NamespaceInTwoTeams")]
)
def test_the_extender_refuses_what_the_scheduler_would(teams, reason):
    fleet = Offline()
    fleet.add(node("a", 4), *(team(name, "default", limit={"gpus": 1}) for name in teams))
    extender = Extender(fleet.runtime, SchedulingSettings(), None)

    verdict = extender.filter(typed_pod(pod("p", cards=2, schedulerName="default-scheduler")), ["a"])

    assert verdict.fitting == []
    assert verdict.failed["a"].startswith(reason)


def test_what_kube_scheduler_will_write_on_the_pod_names_no_other_team_s_work():
    fleet = Offline()
    namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "zanzibar"}}
    fleet.add(
        namespace, node("a", 1), pod("hidden", namespace="zanzibar", cards=1, on="a", holding="garbage")
    )
    extender = Extender(fleet.runtime, SchedulingSettings(), None)

    verdict = extender.filter(typed_pod(pod("p", cards=1, schedulerName="default-scheduler")), ["a"])

    assert verdict.failed["a"].startswith("NodeClosed: another team's work: ")
