from pathlib import Path

import pytest

from moorage.api.conversion import convert_all
from moorage.documents import read_documents
from moorage.errors import InputError
from moorage.teams.commands.convert import CONVERTERS

SAMPLE = Path(__file__).parents[1] / "support" / "queues.yaml"
H100 = "NVIDIA-H100-80GB-HBM3"


def converted(tmp_path, old="", new=""):
    """The Teams' specs by name, the notes, and the kinds that passed through."""
    text = SAMPLE.read_text()
    assert old in text
    (file := tmp_path / "in.yaml").write_text(text.replace(old, new))
    parts = list(convert_all(read_documents(file), CONVERTERS))
    manifests = [part for part in parts if not isinstance(part, str)]
    teams = {one["metadata"]["name"]: one["spec"] for one in manifests if one["kind"] == "Team"}
    notes = "\n".join(part for part in parts if isinstance(part, str))
    return teams, notes, [one["kind"] for one in manifests if one["kind"] != "Team"]


def test_queues_become_teams_and_other_kinds_of_their_groups_pass_through(tmp_path):
    teams, _, others = converted(tmp_path)

    assert others == ["ResourceFlavor", "ResourceFlavor", "PodGroup"]
    assert teams == {
        "company": {},
        "research": {"parent": "company", "quota": {"models": {H100: 20, "A100": 8}}, "weight": 1.5},
        "vision": {
            "parent": "research",
            "namespaces": ["vision-dev"],
            "quota": {"models": {H100: 16, "A100": 8}},
            "limit": {"models": {H100: 24}},
            "preemptWithinTeam": True,
        },
        "alone": {"quota": {"gpus": 2}, "limit": {"gpus": 2}, "preemptWithinTeam": False},
        "product": {"weight": 1},
        "search": {
            "parent": "product",
            "namespaces": ["search"],
            "quota": {"gpus": 2.5},
            "limit": {"gpus": 8},
            "weight": 3,
            "minRuntime": "10m",
        },
        "ads": {"namespaces": ["ads"], "quota": {"gpus": 6}, "limit": {"gpus": 12}, "weight": 2},
    }


@pytest.mark.parametrize(
    "lost",
    [
        "'vision': the quotas of cpu are left out",
        "'vision': lendingLimit is left out",
        "'vision': StrictFIFO is left out",
        "'alone': the GPUs of flavor default count as of any model",
        "'alone': no LocalQueue here gives it a namespace",
        "'small': it is left out: a namespace has one team, and vision-dev is in vision",
        "'product': an unlimited quota is left out",
        "'search': spec.priority is left out",
        "'search': spec.resources.memory is left out",
        "'ads': spec.reclaimable: false is left out",
        "'ads': spec.guarantee becomes quota",
    ],
)
def test_what_is_lost_is_named(tmp_path, lost):
    assert lost in converted(tmp_path)[1].replace('"', "'")


@pytest.mark.parametrize(
    ("old", "new", "team", "limit", "note"),
    [
        ("limit: 8, ", "", "search", 0, "admits nothing"),
        ("overQuotaWeight: 3", "overQuotaWeight: 0", "search", 2.5, "never borrows"),
        ("queueingStrategy: StrictFIFO", "stopPolicy: Hold", "vision", 0, "becomes a limit of 0"),
    ],
)
def test_a_queue_that_admits_less_gets_a_limit(tmp_path, old, new, team, limit, note):
    teams, notes, _ = converted(tmp_path, old, new)

    assert (teams[team]["limit"], note in notes) == ({"gpus": limit}, True)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("parentName: company", "parentName: research", "go round in a circle"),
        ("cohortName: research", "cohortName: alone", "a ClusterQueue and a cohort are both named"),
        ("nominalQuota: 2}", "nominalQuota: lots}", "flavor default, nvidia.com/gpu"),
        ("nominalQuota: 2}", "nominalQuota: 1e30}", "spec.quota.gpus"),
        ("nominalQuota: 2}", "nominalQuota: -2}", "below 0"),
        ("quota: 2.5", "quota: many", "spec.resources.gpu.quota"),
        ("reclaimMinRuntime: 10m", "reclaimMinRuntime: soon", "spec.minRuntime"),
    ],
)
def test_what_no_team_could_have_is_refused_by_name(tmp_path, old, new, message):
    with pytest.raises(InputError, match=message):
        converted(tmp_path, old, new)
