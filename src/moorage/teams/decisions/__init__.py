"""Pure: the `meter` adds up `usage` by day, and `status` turns it into a Team's status and allowance.

`figures` reads a team's quota, share and holdings off the scheduling cycle.
"""
