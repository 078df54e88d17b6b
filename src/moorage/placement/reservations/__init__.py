"""A team's slots on hosts.

`offers` says what one host can promise, `holds` places slots across the fleet, and `moves` takes them off a
host that fails. `owners` places a team's pods inside its slots, and `settling` charges running pods to them.
`from_quota` lets a team book cards that others have borrowed.
"""
