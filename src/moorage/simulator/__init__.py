"""Replays a `trace` of pods or a table of `jobs` through the scheduling cycle.

Read `replay` first. `summary`, `waits` and `chart` describe its result, and `what_if` compares two.
`racks` judges how gangs were spread, and `outages` is a replay in which cards and nodes fail.
"""
