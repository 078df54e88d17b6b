"""Rolls packages, config and reboots across nodes, in batches, asking the ledger before each drain."""
