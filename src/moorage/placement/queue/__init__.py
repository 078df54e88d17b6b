"""The order of waiting work, and which change wakes which.

`waiting` has the records, and `queue` their order, by `shares` and in classes by `equivalence`. `fronts`
finds the first namespace. Refused work goes into the `unschedulable` table, which `standing_arrays` puts in
the same order. `wakeups` brings it back, with `freed_room` for room, `affinity_wakeups` for affinity and
`reclaim_wakeups` for quotas. `backfill` keeps room for large work, and for small work that `starvation`
threatens. Read `queue` first.
"""
