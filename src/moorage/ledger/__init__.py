"""Who holds what, on which host, and when. The ledger does no I/O and reads no clock.

`hosts`, `claims`, `amounts` and `devices` are the records. A `host_state` is one host with the claims on
it, and does the sums. `ledger` keeps them all, tells listeners of each change, and has the transactions that
plans are made on. `tally`, `bookings`, `pod_index` and `term_index` answer questions about all claims without
a walk over them. `teams` says whose a namespace is, `allowances` what a team is owed, and `team_tree` who is
above. Read `claims` first, and then `host_state`.
"""
