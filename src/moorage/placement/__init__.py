"""Where work goes: functions from a ledger and a request to a placement. No I/O, and no clock.

Each package imports only those below it in this list.

    cycle          the loop: take the first waiting work, decide, settle it. Start here
    gangs          pods that start together, and their assignment to hosts
    reservations   a team's slots on hosts
    preemption     whose going would make room, and the nominations that wait for it
    queue          the order of waiting work, and which change wakes which
    engine         one request against all hosts: filter, weigh, check
    plugins        the built-in filters and weighers
    framework      what a filter or a weigher is, and the one way to run them
    devices        dynamic resource allocation: claims, and the choice of their devices
    teams          quotas and shares: what each team is owed, and who may take room from whom
    sources        from a Node or a Pod to a host, a request or a claim
    listers        volumes, device classes, quotas and disruption budgets, which are not in the ledger
    packing        the kernel that scores hosts by the GPU that a pod would strand
    model          requests, placements and reasons
"""
