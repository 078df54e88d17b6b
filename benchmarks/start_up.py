"""The CPU time of `moorage --help`, beside that of earlier commits, in alternating rounds.

    python -m benchmarks.start_up [COMMIT ...] [--rounds 30]

Exits 1 if it takes over a third of any of theirs. All run from compiled files, with the same libraries.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import median

from tests.support.releases import RELEASES, ROOT, extract

NOW = "this version"
COMMANDS = ("--help", "team --help", "function deploy --help")


def cpu_seconds(root, command, cache):
    env = os.environ | {"PYTHONPATH": str(root / "src"), "PYTHONPYCACHEPREFIX": str(cache)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run(
        [sys.executable, "-m", "moorage", *command.split()], env=env, check=True, capture_output=True
    )
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def medians(roots, command, rounds, cache):
    """The first round compiles, and is left out."""
    times = {name: [] for name in roots}
    for _ in range(rounds + 1):
        for name, root in roots.items():
            times[name].append(cpu_seconds(root, command, cache))
    return {name: median(seconds[1:]) for name, seconds in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commits", nargs="*", default=RELEASES)
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        roots = {NOW: ROOT} | {commit: extract(commit, Path(scratch, commit)) for commit in options.commits}
        for command in COMMANDS:
            seconds = results[command] = medians(roots, command, options.rounds, Path(scratch, "cache"))
            print(f"moorage {command}: {seconds[NOW] * 1000:.0f} ms")
            for commit in options.commits:
                print(f"  {seconds[NOW] / seconds[commit]:.2f} of {commit}'s {seconds[commit] * 1000:.0f} ms")
    seconds = results["--help"]
    return int(any(seconds[NOW] * 3 > seconds[commit] for commit in options.commits))


if __name__ == "__main__":
    sys.exit(main())
