import json

from tests.support.burst import pool
from tests.support.runpod import KEY


async def test_the_check_shows_its_cost_rents_only_when_told_to_and_deletes_it(cluster, burst, monkeypatch):
    monkeypatch.setenv("RUNPOD_API_KEY", KEY)
    await cluster.create(pool())
    command = ["burst", "check", "cloud", "--job-seconds=1", "--set=burst.pollSeconds=0.3"]
    command.append(f"--set=burst.providers.runpod.url={burst.cloud.url}/v2")

    code, _, err = await cluster.moorage(*command)
    assert (code, burst.cloud.creates) == (2, [])
    assert "cpu (cpu5c) at $0.080/h" in err and "at most $0.03" in err and "Add --yes" in err

    code, out, err = await cluster.moorage(*command, "--yes", "-o", "json")
    verdicts = {result["question"]: result["ok"] for result in json.loads(out)["results"]}
    assert verdicts["The exit code arrives"] and verdicts["It is deleted"] and burst.cloud.live == []
    # The simulated cloud runs nothing, and the check sees that.
    assert (code, verdicts["A file arrives byte for byte"]) == (1, False)
    assert KEY not in out + err
