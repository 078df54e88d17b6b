"""Promises capacity to teams and projects, and keeps the promises."""
