"""Resident memory over time. Kills would hide a leak, so it is judged on the longest life in each role."""

import contextlib
import statistics
import time
from collections import defaultdict

import psutil

JUDGED_FROM_SECONDS = 600
MOST_GROWTH = 0.03


class Memory:
    def __init__(self):
        self._lives = defaultdict(list)

    def sample(self, role, process):
        if process and process.running:
            with contextlib.suppress(psutil.Error):
                self.note(
                    role, process.pid, time.time(), psutil.Process(process.pid).memory_info().rss / 2**20
                )

    def note(self, role, pid, when, mib):
        self._lives[role, pid].append((when, mib))

    def longest_lives(self):
        """For each role, how long it lasted, and the median MiB in each sixth of that."""
        found = {}
        for (role, _), samples in sorted(self._lives.items(), key=lambda life: len(life[1])):
            if (count := len(samples)) >= 6:
                sixths = (samples[count * i // 6 : count * (i + 1) // 6] for i in range(6))
                mib = [round(statistics.median(mib for _, mib in part), 1) for part in sixths]
                seconds = round(samples[-1][0] - samples[0][0])
                found[role] = {"seconds": seconds, "mib": mib, "judged": seconds >= JUDGED_FROM_SECONDS}
        return found

    def growing(self):
        """The first third of a life is left for caches to fill."""
        for role, life in self.longest_lives().items():
            warm, last = life["mib"][2], life["mib"][-1]
            if life["judged"] and last > warm * (1 + MOST_GROWTH):
                yield f"the {role} grew from {warm} to {last} MiB"
