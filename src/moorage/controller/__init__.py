"""Wires the jobs into one process, and into one install."""
