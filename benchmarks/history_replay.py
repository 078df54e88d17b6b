"""Runs Jobs in a real sandbox, exports its history, and replays that unchanged.

    python -m benchmarks.history_replay [--jobs 40] [--seed 0]

Two teams with quotas send more work than two nodes hold: whole cards, shares and gangs. It prints the
recorded waits beside the replayed ones, and history's GPU-hours beside those of `usage`.
"""

import argparse
import asyncio
import json
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from moorage.api.operators.owners import GANG
from moorage.kube.client import connect
from moorage.kube.credentials import Target
from moorage.sandbox.kubelet import RUN_SECONDS
from tests.support.builders import node, pod
from tests.support.cluster import Cluster, eventually
from tests.support.gangs import owed

TEAMS = ("vision", "speech")
SIZES = [{"cards": 1}] * 4 + [{"cards": 2}] * 3 + [{"cards": 4}, {"mib": 8000}, {"cards": 2, "pods": 2}]


def job(name, team, seconds, pods=1, **size):
    notes = {RUN_SECONDS: str(seconds)} | ({GANG: "true"} if pods > 1 else {})
    template = {"metadata": {"annotations": notes}, "spec": pod(name, restartPolicy="Never", **size)["spec"]}
    spec = {"parallelism": pods, "completions": pods, "template": template}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "namespace": team},
        "spec": spec,
    }


async def run_jobs(kubeconfig, options):
    dice = random.Random(options.seed)
    async with connect(Target(kubeconfig)) as client:
        cluster = Cluster(None, client, None)
        for team in TEAMS:
            await cluster.namespace(team)
            await cluster.create(owed(team, 4))
        await cluster.create(node("a", cards=4), node("b", cards=4))
        await asyncio.sleep(5)
        for number in range(options.jobs):
            await cluster.create(
                job(f"job-{number}", dice.choice(TEAMS), dice.randrange(8, 25), **dice.choice(SIZES))
            )
            await asyncio.sleep(dice.uniform(0.5, 3))

        async def all_are_done():
            await asyncio.sleep(2)
            return all("completionTime" in one["status"] for one in await cluster.list("batch/v1", "Job"))

        await eventually(all_are_done, 3600)
    # Until `usage` has stored its last reading.
    await asyncio.sleep(3)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=40)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--keep", type=Path, help="a new folder for the export and the database")
    options = parser.parse_args()

    def moorage(*arguments):
        command = [sys.executable, "-m", "moorage", *map(str, arguments)]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

    with tempfile.TemporaryDirectory() as folder:
        sandbox, trace = Path(folder, "sandbox"), Path(folder, "trace")
        at = f"--kubeconfig={sandbox}/kubeconfig"
        moorage("up", "--empty", "--detach", "--dir", sandbox, "--set=teams.saveUsageSeconds=1")
        try:
            asyncio.run(run_jobs(sandbox / "kubeconfig", options))
            moorage("history", "export", trace, at)
            evictions = sum(
                one["evictions"] for one in json.loads(moorage("history", "-A", "-o", "json", at))
            )
            metered, recorded = (
                sum(row["gpuHours"] for row in json.loads(moorage("usage", "-o", "json", at, *by)))
                for by in ((), ("--by=user",))
            )
        finally:
            moorage("down", "--dir", sandbox)
        print(moorage("simulate", "--history", trace))
        if options.keep:
            shutil.copytree(trace, options.keep)
            for path in sandbox.glob("history.db*"):
                shutil.copy(path, options.keep)
    print(f"{evictions} pods were evicted.")
    print(f"GPU-hours: {recorded:.4f} in history, {metered:.4f} in usage ({recorded / metered - 1:+.2%}).")


if __name__ == "__main__":
    main()
