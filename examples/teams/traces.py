"""Writes small synthetic traces for `moorage simulate --timed`.

python examples/teams/traces.py FOLDER [SEED]
"""

import csv
import random
import sys
from pathlib import Path

HOUR = 3600
COLUMNS = ("name", "cpu_milli", "memory_mib", "num_gpu", "gpu_milli", "creation_time")
COLUMNS += ("duration", "deadline", "team", "gang")


def pod(name, cards, arrives, duration, deadline="", team="", gang=""):
    return (name, 4000 * cards, 16384 * cards, cards, 1000, arrives, duration, deadline, team, gang)


def stream(dice, hours, *, deadlines):
    """More 1-GPU pods than 96 cards can serve. Most are short, and none runs for more than an hour."""
    for index, arrives in enumerate(range(0, hours * HOUR, 8)):
        duration = dice.randint(1800, HOUR) if dice.random() < 0.25 else dice.randint(60, 600)
        yield pod(f"small-{index}", 1, arrives, duration, duration * deadlines or "", "stream")


def gangs(hours):
    """64 GPUs for 20 minutes, every second hour."""
    for hour in range(1, hours - 1, 2):
        yield from (
            pod(f"train-{hour}-{n}", 8, hour * HOUR, 1200, "", "train", f"at-{hour}") for n in range(8)
        )


def rivals(dice, hours):
    """Three teams, each of which could fill the fleet alone, from the first second on."""
    for index, arrives in enumerate([*[0] * 48, *range(0, hours * HOUR, 20)]):
        for team in ("one", "two", "three"):
            yield pod(
                f"{team}-{index}", dice.choice((1, 1, 2, 4)), arrives, dice.randint(600, 2400), team=team
            )


def main(folder, seed=0):
    dice, nodes = random.Random(seed), [(f"node-{n}", 96000, 786432, 8, "H100") for n in range(12)]
    tables = {
        "nodes": (("sn", "cpu_milli", "memory_mib", "gpu", "model"), nodes),
        "weights": (("team", "weight"), [("one", 1), ("two", 2), ("three", 3)]),
        "stream": (COLUMNS, [*stream(dice, 8, deadlines=False), *gangs(8)]),
        "deadlines": (COLUMNS, [*stream(dice, 8, deadlines=True), *gangs(8)]),
        "rivals": (COLUMNS, list(rivals(dice, 8))),
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name, (header, rows) in tables.items():
        with Path(folder, f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([header, *rows])


if __name__ == "__main__":
    main(*sys.argv[1:3])
