"""The simulation tier: the real controllers in one process, on a virtual clock, with faults that a seed
deals.

Read `run.py` first. `world.py` builds the cluster from `store.py`, `api_server.py`, `cloud.py` and
`kube_controllers.py`. `network.py` and `mishaps.py` deal the faults, and the soak's checker judges each
write.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import sys
from collections import Counter
from functools import partial

from moorage.cli import garbage
from moorage.placement.engine.engine import warm_up
from tests.simulation.api_server import resources
from tests.simulation.run import simulate
from tests.simulation.unfixed import BUGS


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulation")
    parser.add_argument("--seed", type=int, nargs="+", help="Run just these. Default: from --first on.")
    parser.add_argument("--first", type=int, default=1)
    parser.add_argument("--faults", type=int, default=100_000, help="Stop once so many have been dealt.")
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    parser.add_argument("--with-bug", choices=BUGS, help="Put a bug back, to see it found.")
    parser.add_argument("--verbose", action="store_true", help="Print every write and log line.")
    options = parser.parse_args()

    garbage.collect_rarely()
    warm_up()
    # Each worker is forked, and finds the imports and the schemas ready.
    resources()
    run = partial(simulate, bug=options.with_bug, verbose=options.verbose)
    seeds = options.seed or itertools.islice(itertools.count(options.first), options.faults)
    faults = Counter()
    happened = Counter()
    runs = 0
    # A process for each seed, so that no run sees what another has left in a cache.
    with multiprocessing.get_context("fork").Pool(options.workers, maxtasksperchild=1) as pool:
        for report in pool.imap(run, seeds):
            print(
                f"seed {report.seed}: {report.faults.total()} faults, {report.writes} writes, {report.digest}"
            )
            if report.breaches:
                bug = f" --with-bug {options.with_bug}" if options.with_bug else ""
                print(
                    *report.breaches,
                    f"Replay: scripts/simulation --seed {report.seed}{bug} --verbose",
                    sep="\n",
                )
                return 1
            faults += report.faults
            happened += report.happened
            runs += 1
            if not options.seed and faults.total() >= options.faults:
                break
    summary = {"runs": runs, "faults": faults.total(), "byKind": faults, "happened": happened}
    print(json.dumps(summary, indent=2, sort_keys=True))
    return 0


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":
        # The order of a set of names is part of what a seed must replay.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
