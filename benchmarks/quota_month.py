"""The training month with quotas, beside one private partition for each team, and beside weights alone.

    python -m benchmarks.quota_month [--nodes 160] [--days 0:31]

The fleet is divided by each team's GPU-hours, in whole nodes, and no team gets less than its largest job.
That part is the team's partition in one run, its weight in the next, and its quota and weight in the last.
Work is saved every 30 minutes. Exits 1 if a target is missed.
"""

import argparse
import math
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from benchmarks.training_month import COLUMNS, write_inputs
from moorage.cli.output import print_table
from moorage.ledger.allowances import Allowance, GpuQuota
from moorage.placement.model.requests import NodePolicy
from moorage.simulator.jobs import PodSize, read_jobs
from moorage.simulator.replay import Replay, packer_for
from moorage.simulator.trace import read_nodes
from moorage.simulator.waits import report_waits
from moorage.tables import read_table

CARDS = 8
SAVE_SECONDS = 1800
MOST_WAIT_RATIO, MOST_SECONDS_WORSE, MOST_LOST_PERCENT = 1 / 8, 60, 1


def divide_nodes(jobs, nodes):
    """One node at a time goes to the team that has fewest for its GPU-hours."""
    gpu_seconds, parts = Counter(), Counter()
    for row in read_table(jobs, COLUMNS):
        team, gpus = row.text("cluster"), row.integer("num_gpu")
        gpu_seconds[team] += gpus * row.integer("duration")
        parts[team] = max(parts[team], math.ceil(gpus / CARDS))
    if parts.total() > nodes:
        sys.exit(f"the teams' largest jobs alone take {parts.total()} nodes")
    while parts.total() < nodes:
        parts[min(parts, key=lambda team: (parts[team] + 0.5) / gpu_seconds[team])] += 1
    return dict(sorted(parts.items())), gpu_seconds.total()


def replay(hosts, pods, teams=None):
    packer = packer_for(NodePolicy.DEFAULT, pods)
    run = Replay(hosts, pods, packer, teams=teams, save_seconds=SAVE_SECONDS).timed()
    waits = report_waits(run)
    assert waits.all.started == waits.all.jobs, run.first_refused
    return run, waits.by_team


def mean_wait(by_team):
    return sum(own.mean_seconds * own.jobs for own in by_team.values()) / sum(
        own.jobs for own in by_team.values()
    )


def print_waits(parts, runs):
    rows = [
        (team, nodes, *(f"{waits[team].mean_seconds / 60:.1f}" for waits in runs.values()))
        for team, nodes in parts.items()
    ]
    rows.append(("all", sum(parts.values()), *(f"{mean_wait(waits) / 60:.1f}" for waits in runs.values())))
    print_table(("MEAN WAIT, MINUTES", "NODES", *map(str.upper, runs)), rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=160)
    parser.add_argument("--days", default="0:31", help="only the jobs that come in these days")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_inputs(folder, options.nodes, options.days)
        hosts = read_nodes(folder / "nodes.csv")
        pods = read_jobs(folder / "jobs.csv", PodSize(CARDS, 8000, 64 * 1024))
        parts, gpu_seconds = divide_nodes(folder / "jobs.csv", options.nodes)

    partitions = {}
    for team, nodes in parts.items():
        partitions |= replay(hosts[:nodes], [pod for pod in pods if pod.team == team])[1]
    _, weights = replay(hosts, pods, {team: Allowance(nodes) for team, nodes in parts.items()})
    began = time.process_time()
    teams = {
        team: Allowance(nodes, quota=GpuQuota.written(nodes * CARDS, {})) for team, nodes in parts.items()
    }
    run, quotas = replay(hosts, pods, teams)
    print_waits(parts, {"partitions": partitions, "weights": weights, "quotas": quotas})

    ratio = mean_wait(quotas) / mean_wait(partitions)
    worse = max(quotas[team].mean_seconds - partitions[team].mean_seconds for team in parts)
    lost = 100 * run.lost_gpu_seconds / gpu_seconds
    print(f"mean wait to the partitions': {ratio:.3f} (target {MOST_WAIT_RATIO})")
    print(f"the team that fares worst beside its partition: {worse:+.0f} s (target {MOST_SECONDS_WORSE})")
    print(f"GPU-hours lost: {lost:.2f}%, by {run.preempted} evicted pods (target {MOST_LOST_PERCENT}%)")
    print(f"CPU of the run with quotas: {time.process_time() - began:.0f} s")
    return int(ratio > MOST_WAIT_RATIO or worse > MOST_SECONDS_WORSE or lost > MOST_LOST_PERCENT)


if __name__ == "__main__":
    sys.exit(main())
