"""What topology gains on a month of real jobs, and what it costs a very large gang.

    python -m benchmarks.topology month [--nodes 160] [--days 0:31] [--wait-hours 0 24 inf]
    python -m benchmarks.topology packing [--seeds 2]
    python -m benchmarks.topology large [--nodes 5000] [--members 1024] [--rounds 3]

`month` puts the training month on whole racks of Lingjun's tree, in equal numbers from each block. It runs
with racks preferred, with gangs that also wait for one, and blind to racks. `packing` fills the openb fleet
with and without racks. `large` times the cycle alone, on a fleet that is a third full.
Exits 1 if a target is missed.
"""

import argparse
import gc
import itertools
import math
import random
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean, median

from msgspec.structs import replace

from benchmarks.packing import OPENB, inputs
from benchmarks.training_month import write_inputs
from moorage.api.operators import closeness, owners
from moorage.cli.output import print_table
from moorage.placement.engine.engine import warm_up
from moorage.placement.model.requests import NodePolicy
from moorage.simulator.jobs import PodSize, read_jobs
from moorage.simulator.racks import percent_in_fewest
from moorage.simulator.replay import Network, Replay, packer_for, sample
from moorage.simulator.trace import read_nodes
from moorage.simulator.waits import report_waits
from moorage.tables import read_table
from tests.support.builders import node, pod
from tests.support.data import DATA
from tests.support.gangs import Floor, members

TREE = DATA / "lingjun" / "topo.csv"
LEVELS = ("block", "rack")
LEAST_PERCENT, MOST_WAIT_RATIO = 90, 1.15
PACKING_NOISE = 0.05
THREE_LEVELS = ("spine", *LEVELS)
MOST_COST_RATIO, LONGEST_STEP_MS = 3, 100


def lingjun_labels(count):
    """Those of the first `count` nodes, with a rack from each block in turn."""
    blocks = {}
    for row in read_table(TREE, ("PSW", "ASW")):
        labels = {"block": row.text("PSW"), "rack": row.text("ASW")}
        blocks.setdefault(labels["block"], {}).setdefault(labels["rack"], []).append(labels)
    rounds = itertools.zip_longest(*(racks.values() for racks in blocks.values()), fillvalue=())
    return [labels for racks in rounds for rack in racks for labels in rack][:count]


def month(options):
    nodes = options.nodes or 160
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name), nodes, options.days)
        plain = read_nodes(Path(name) / "nodes.csv")
        pods = read_jobs(Path(name) / "jobs.csv", PodSize(8, 8000, 64 * 1024))
    labels = lingjun_labels(nodes)
    # A real fleet's nodes do not join rack by rack, and ties go by that order.
    random.Random(0).shuffle(labels)
    hosts = [replace(host, labels=own) for host, own in zip(plain, labels, strict=True)]

    figures = {}
    sides = {"blind": Network()}
    for hours in options.wait_hours:
        sides[f"racks preferred, waiting {hours:g} h"] = Network(LEVELS, patience_seconds=3600 * hours)
    for side, network in sides.items():
        began = time.process_time()
        run = Replay(hosts, pods, packer_for(NodePolicy.DEFAULT, pods), network=network).timed()
        waits = report_waits(run).all
        assert waits.started == waits.jobs, run.first_refused
        of_gangs = {pods[at].gang: seat.waited for at, seat in run.seats.items() if pods[at].gang}
        minutes = (waits.mean_seconds / 60, fmean(of_gangs.values()) / 60)
        figures[side] = (percent_in_fewest(run, hosts, LEVELS), *minutes, time.process_time() - began)
        print(side, figures[side], file=sys.stderr)
    rows = ((side, *(f"{figure:.1f}" for figure in own)) for side, own in figures.items())
    print_table(("", "GANGS IN FEWEST RACKS %", "MEAN WAIT min", "OF GANGS", "CPU s"), rows)
    _, blind_wait, *_ = figures.pop("blind")
    met = []
    for side, (percent, wait, *_) in figures.items():
        ratio = wait / blind_wait
        print(f"{side}: {percent:.1f}% in fewest racks (target {LEAST_PERCENT})", end="; ")
        print(f"{ratio:.2f} times the blind run's wait (target {MOST_WAIT_RATIO})")
        met.append(percent >= LEAST_PERCENT and ratio <= MOST_WAIT_RATIO)
    return int(not all(met))


def packing(options):
    """In racks of 8 nodes, and blocks of 32 racks."""
    rows = []
    for path in sorted(OPENB.glob("openb_pod_list_*.csv")):
        trace = path.stem.rpartition("_")[2]
        plain, pods = inputs(trace)
        hosts = [
            replace(host, labels={"block": str(at // 256), "rack": str(at // 8)})
            for at, host in enumerate(plain)
        ]

        def allocated(network, hosts=hosts, pods=pods):
            samples = (sample(hosts, pods, 1.3, seed) for seed in range(options.seeds))
            replays = (Replay(*one, packer_for(NodePolicy.DEFAULT, pods), network=network) for one in samples)
            return fmean(replay.fill().by_load()[130] for replay in replays)

        rows.append((trace, allocated(Network()), allocated(Network(LEVELS))))
    rows.append(("mean", *(fmean(row[side] for row in rows) for side in (1, 2))))
    print_table(
        ("ALLOCATED % AT 130%", "BLIND", "RACKS"), ((name, f"{a:.2f}", f"{b:.2f}") for name, a, b in rows)
    )
    return int(rows[-1][2] < rows[-1][1] - PACKING_NOISE)


def busy_fleet(nodes):
    """Spines of 10 blocks of 25 racks of 10 nodes. Every third node, by chance, is in use."""
    chance = random.Random(0)
    for index in range(nodes):
        name = f"node-{index}"
        values = (index // 2500, index // 250 % 10, index // 10 % 25)
        yield node(name, 8, 24576, labels=dict(zip(THREE_LEVELS, map(str, values), strict=True)))
        if chance.random() < 1 / 3:
            yield pod(f"on-{name}", cards=1, on=name, holding=f"GPU-{name}-0,NVIDIA,24576,100:;")


def step_times_ms(floor, size, annotations):
    floor.gang("job", size, annotations=annotations)
    indexed = [members("job", 1, at, {owners.COMPLETION_INDEX: str(at)}, cards=8)[0] for at in range(size)]
    floor.queue(*indexed)
    gc.collect()
    gc.freeze()
    before = len(floor.started)
    steps = []
    outcome = True
    while outcome:
        began = time.process_time()
        outcome = floor.step()
        steps.append(1000 * (time.process_time() - began))
    assert len(floor.started) - before == size, floor.refusals["job-0"]
    floor.end(*floor.started[before:])
    return steps


def large(options):
    warm_up()
    floor = Floor()
    floor.add(*busy_fleet(options.nodes or 5000))
    slices = '[{"topology": "block", "size": 64}, {"topology": "rack", "size": 4}]'
    cases = {
        "no levels": None,
        "three levels, racks preferred": {closeness.PREFERRED: "rack"},
        "one spine, 64 to a block, 4 to a rack": {
            closeness.REQUIRED: "spine",
            closeness.KUEUE_NESTED_SLICES: slices,
        },
    }
    rounds = {case: [] for case in cases}
    for _ in range(options.rounds):
        for case, annotations in cases.items():
            floor.topology(*(THREE_LEVELS if annotations else ()))
            # Reading the fleet for the first time is not the gang's cost.
            floor.end(*floor.run(pod("first", cards=8)))
            rounds[case].append(step_times_ms(floor, options.members, annotations))

    cpu = {case: median(map(sum, own)) for case, own in rounds.items()}
    longest = {case: max(map(max, own)) for case, own in rounds.items()}
    ratios = {case: cpu[case] / cpu["no levels"] for case in cases}
    rows = ((case, f"{cpu[case]:.0f}", f"{ratios[case]:.2f}", f"{longest[case]:.0f}") for case in cases)
    print_table(("", "CPU ms", "RATIO", "LONGEST STEP ms"), rows)
    return int(max(ratios.values()) > MOST_COST_RATIO or max(longest.values()) > LONGEST_STEP_MS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("month", "packing", "large"))
    parser.add_argument("--nodes", type=int)
    parser.add_argument("--days", default="0:31", help="only the jobs that come in these days")
    parser.add_argument("--wait-hours", type=float, nargs="+", default=[0, 24, math.inf])
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--members", type=int, default=1024)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    return {"month": month, "packing": packing, "large": large}[options.part](options)


if __name__ == "__main__":
    sys.exit(main())
