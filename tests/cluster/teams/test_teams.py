import pytest

from moorage.api.meta import find_condition
from moorage.api.teams import TEAMS
from moorage.kube.errors import RefusedError
from tests.support.cluster import eventually


def team(name, *namespaces, **spec):
    head = {"apiVersion": TEAMS.api_version, "kind": "Team", "metadata": {"name": name}}
    return head | {"spec": {"namespaces": namespaces, **spec}}


async def test_a_namespace_in_two_teams_is_reported_on_both_until_one_lets_go(cluster):
    async def reasons():
        teams = await cluster.client.list(TEAMS)
        return [(c := find_condition(t.status.conditions, "Ready")) and c.reason for t in teams]

    async def settles_on(*wanted):
        async def check():
            return await reasons() == list(wanted)

        await eventually(check)

    with pytest.raises(RefusedError, match=r"spec.namespaces\[0\]"):
        await cluster.create(team("bad", "Not_A_Namespace"))
    await cluster.create(team("speech", "lab"), team("vision", "vision", "lab", weight=2, limit={"gpus": 64}))
    await cluster.start_controller()
    await settles_on("NamespaceShared", "NamespaceShared")

    await cluster.patch(team("speech"), {"spec": {"namespaces": ["speech"]}})
    await settles_on("Accepted", "Accepted")
