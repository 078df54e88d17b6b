"""The training month with StepFun's faults, in each repair mode and with whole nodes cordoned.

    python -m benchmarks.faults [--nodes 160] [--days 0:31] [--faults-from 0] [--mode auto]

The jobs are those of `training_month`. The faults are StepFun's (InfiniteHBD-Trace), and the combination is
this benchmark's own. It replays what each mode would close and evict, and does not run the controller.
docs/reference/performance.md lists the assumptions.
"""

import argparse
import json
import random
import tempfile
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from benchmarks.training_month import DAY, write_inputs
from moorage.cli.output import print_table
from moorage.placement.model.requests import NodePolicy
from moorage.simulator.jobs import PodSize, read_jobs
from moorage.simulator.outages import Outage, OutageReplay
from moorage.simulator.replay import packer_for
from moorage.simulator.trace import read_nodes
from tests.support.data import DATA

MODES = ("report", "evict", "auto", "cordon")
CHECKPOINT_SECONDS = 3600
NOTICE_SECONDS = 1800
EVICTION_SECONDS = 35
KEEP_ROOM_SECONDS = 120
RESET_SECONDS, REBOOT_SECONDS, VALIDATION_SECONDS = 120, 1200, 480
FIRST_REMEDY = {
    "GPU DBE(Double Bit ECC) > Threshold": "reset",
    "GPU xid Error": "reset",
    "GPU Lost": "reboot",
    "GPU device not found": "reboot",
    "GPU device unknow error": "reboot",
    "nvidia-smi Timeout": "reboot",
}


class TraceFault(NamedTuple):
    node: str
    card: str
    start: float
    end: float
    level: str
    description: str


def read_faults(hosts, first_day, last_day, shift_days):
    """Those that begin in these days. The nodes are the first servers that the trace names."""
    events = json.loads((DATA / "faults" / "fault_trace.json").read_text())
    host_of = dict(zip(dict.fromkeys(event["node_id"] for event in events), hosts, strict=False))
    dice = random.Random(0)
    for index, event in enumerate(events):
        day = event["event_time"] - shift_days
        host, kind = host_of.get(event["node_id"]), event["fault_type"]
        if event["event_type"] != "fault_start" or host is None or not first_day <= day < last_day:
            continue
        ends = (
            later["event_time"] - shift_days
            for later in events[index:]
            if (later["event_type"], later["node_id"], later["fault_type"])
            == ("fault_end", event["node_id"], kind)
        )
        end = min(next(ends, last_day), last_day)
        card = dice.choice(host.cards).id if kind["Class"] == "GPU" else ""
        yield TraceFault(host.name, card, round(day * DAY), round(end * DAY), kind["Level"], kind["Desc"])


def outages_of(fault, mode):
    node, card, start, end, level, description = fault
    if mode == "report":
        return [Outage(node, card, start, end, NOTICE_SECONDS)]
    if mode == "cordon":
        return [Outage(node, "", start, end, EVICTION_SECONDS)]
    reboot_seconds = EVICTION_SECONDS + REBOOT_SECONDS + VALIDATION_SECONDS
    if mode == "auto" and level == "Software Failure":
        end = min(end, start + reboot_seconds)
    outages = [Outage(node, card, start, end, EVICTION_SECONDS, KEEP_ROOM_SECONDS)]
    if mode == "auto" and description in FIRST_REMEDY:
        # The hardware is broken, so each remedy is tried in vain, and the reboot costs the whole node.
        reset_seconds = EVICTION_SECONDS + RESET_SECONDS + VALIDATION_SECONDS
        begins = start + (reset_seconds if FIRST_REMEDY[description] == "reset" else 0)
        if begins < end:
            outages.append(
                Outage(node, "", begins, begins + reboot_seconds, EVICTION_SECONDS, KEEP_ROOM_SECONDS)
            )
    return outages


def row(mode, losses):
    parts = [seconds / 3600 for seconds in (losses.closed, losses.hung, losses.redone)]
    restarts = [seconds / 60 for seconds in losses.restarts]
    times = [f"{measure(restarts):.1f}" if restarts else "-" for measure in (median, fmean, max)]
    return mode, *(f"{hours:.0f}" for hours in (sum(parts), *parts)), losses.jobs_hit, len(restarts), *times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=160)
    parser.add_argument("--days", default="0:31", help="only the jobs and faults that come in these days")
    parser.add_argument("--faults-from", type=int, default=0, help="the day of StepFun's trace that is day 0")
    parser.add_argument("--mode", choices=MODES, action="append")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        write_inputs(Path(name), options.nodes, options.days)
        hosts = read_nodes(Path(name) / "nodes.csv")
        pods = read_jobs(Path(name) / "jobs.csv", PodSize(8, 8000, 64 * 1024))
    faults = list(read_faults(hosts, *map(int, options.days.split(":")), options.faults_from))
    software = sum(fault.level == "Software Failure" for fault in faults)
    print(f"{len(faults)} faults: {sum(bool(f.card) for f in faults)} of one card, {software} of software")
    rows = []
    for mode in options.mode or MODES:
        outages = [outage for fault in faults for outage in outages_of(fault, mode)]
        replay = OutageReplay(hosts, pods, packer_for(NodePolicy.DEFAULT, pods), outages, CHECKPOINT_SECONDS)
        replay.timed()
        rows.append(row(mode, replay.losses))
    lost = ("GPU-h LOST", "CLOSED", "HUNG", "REDONE")
    print_table(("MODE", *lost, "JOBS HIT", "GANGS", "RESTART p50 min", "MEAN", "MAX"), rows)


if __name__ == "__main__":
    main()
