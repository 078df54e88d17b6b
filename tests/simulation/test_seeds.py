import json
import re
import subprocess
import sys

import pytest

pytestmark = pytest.mark.slow


def simulation(*arguments):
    done = subprocess.run(
        [sys.executable, "-m", "tests.simulation", "--workers=1", *map(str, arguments)],
        capture_output=True,
        text=True,
    )
    return done.returncode, done.stdout + done.stderr


@pytest.mark.lengthy
def test_a_slice_of_seeds_ends_with_no_breach_and_every_part_at_work():
    code, out = simulation("--seed", *range(1, 9))

    assert code == 0, out
    summary = json.loads(out[out.index("{") :])
    assert {"crash", "freeze", "shutdown", "lost reply", "delayed request", "lost cloud reply"} <= summary[
        "byKind"
    ].keys()
    signs = {
        "pods bound in slots",
        "pods bound to the cloud",
        "node turns done",
        "function instances started",
        "pods bound with claims",
        "pods whose limits a driver served",
        "pods that joined a claim",
    }
    assert signs | {"pods preempted", "gangs started", "changes of leader"} <= summary["happened"].keys()


def test_a_seed_replays_every_write_exactly():
    first = simulation("--seed", 1, 2)

    assert first == simulation("--seed", 1, 2)
    assert len(set(re.findall(r"writes, (\w+)", first[1]))) == 2


@pytest.mark.parametrize(
    ("bug", "breach", "first_seed"),
    [
        ("gang-memory", "no member of its gang waited", 2),
        ("stale-gang-news", "KeyError", 24),
        ("lost-nominations", "took the room that had been cleared for it", 4),
    ],
)
def test_it_finds_a_bug_that_is_put_back_and_names_the_seed(bug, breach, first_seed):
    """It starts at a seed that has shown the bug, and goes on since any change can shift which do."""
    code, out = simulation("--with-bug", bug, "--seed", *range(first_seed, first_seed + 78, 2))

    assert (code, breach in out) == (1, True), out
    assert re.search(rf"Replay: scripts/simulation --seed \d+ --with-bug {bug}", out)
