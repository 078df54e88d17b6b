"""Judges the simulated cloud's record of rentals. It shares no code with the product."""

import itertools
import math
from collections import defaultdict


def misrented(rentals, local):
    """`local` gives, by claim name, when the pod was seen bound to a node of the fleet."""
    found, by_claim = [], defaultdict(list)
    for rental in rentals:
        by_claim[rental["name"].split("-")[2]].append((rental["createdAt"], rental["deletedAt"] or math.inf))
    for claim, lives in by_claim.items():
        found += [f"{claim} leaked" for _, end in lives if end == math.inf]
        found += [f"{claim} ran twice" for a, b in itertools.pairwise(sorted(lives)) if b[0] < a[1]]
        found += [f"{claim} was local and remote" for _, end in lives if end > local.get(claim, math.inf)]
    return found


def peak_hourly_usd(rentals):
    changes = [
        (r[key] or math.inf, sign * r["hourlyUSD"])
        for r in rentals
        for key, sign in (("createdAt", 1), ("deletedAt", -1))
    ]
    return round(max(itertools.accumulate(change for _, change in sorted(changes)), default=0), 6)


def breaches(rentals, local, budget):
    peak = peak_hourly_usd(rentals)
    return misrented(rentals, local) + [f"${peak:.2f}/h"] * (peak > budget), peak
