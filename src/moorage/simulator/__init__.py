"""Replays a `trace` of pods or a table of `jobs` through the scheduling cycle.

Read `replay` first. `summary`, `waits` and `chart` describe its result, and `what_if` compares two.
"""
