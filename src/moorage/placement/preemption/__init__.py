"""Whose going would make room.

`victim_search` finds the cheapest host, and `host_victims` the cheapest victims on one. What is cheap is a
VictimRule: `priority` for preemption and `reclaim` for quotas, which have `evictions` in common, and
`endings` for backfill. `candidates` serves callers that know the host already, such as a slot's owner, and
`limit_victims` work that a team's limit holds back. Every search ends in a `reprieve`. `nominations` hold the
room until the victims have gone, and `defrag` plans the moves that leave whole cards idle.
"""
