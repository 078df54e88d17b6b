"""Queries, which change nothing: metrics, and the dashboard's rows."""
