"""Replays a trace through the scheduling cycle."""
