"""Teams: which namespaces belong together, what they are owed and may hold, and what they have used.

`component` feeds Teams to the ledger, where placement enforces their quotas and limits: see
`placement.teams`. The rest meters, reports and converts other systems' queues.
"""
