"""What each team is owed, and whose work must give way to whose.

A team's *quota* is owed to it on demand. What the quotas leave is divided into *shares*: `division` is the
arithmetic, `fair_shares` runs it down the tree, and `past_use` is its memory. `holdings` is what counts
against both, and `charges` what a request would add. `rights` says who may take room from whom, and
`borrowers` which of a team's pods lie outside its quota.

Read `rights` first. The victims themselves are chosen in `preemption.reclaim`.
"""
