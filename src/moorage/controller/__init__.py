"""The controller process, and the commands that look at the whole fleet.

`process` finds the `components`, loads the caches, wins the lease and lets them lead. `server` is its HTTP
port. `status`, `defrag` and `shadow` build the same ledger without leading, and span several
components.
"""
