"""How close together the gangs of a run were."""

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Sequence

from moorage.ledger.hosts import Host
from moorage.placement.model.topology import Levels, domain_of
from moorage.simulator.replay import Run
from moorage.simulator.trace import MILLI


def percent_in_fewest(run: Run, hosts: Sequence[Host], levels: Levels) -> float | None:
    """Of the gangs that started: those in no more domains than their GPUs would need on an empty fleet."""
    domains = {host.name: domain_of(host.labels, levels) or host.name for host in hosts}
    cards = Counter[object]()
    for host in hosts:
        cards[domains[host.name]] += len(host.cards)
    in_largest = list(itertools.accumulate(count for _, count in cards.most_common()))

    spanned = defaultdict(set)
    gpus = Counter[str]()
    for position, seat in run.seats.items():
        pod = run.arrivals[position]
        if pod.gang:
            spanned[pod.gang].add(domains[seat.node])
            gpus[pod.gang] += pod.gpu_milli
    in_fewest = [
        len(own) <= bisect.bisect_left(in_largest, gpus[gang] / MILLI) + 1 for gang, own in spanned.items()
    ]
    return 100 * sum(in_fewest) / len(in_fewest) if in_fewest else None
