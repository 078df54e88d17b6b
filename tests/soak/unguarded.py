"""`python unguarded.py CHECK[,CHECK] controller ...`: Moorage, less the guard behind each of those checks.

Each guard is replaced from outside, and `patch` fails if it has been renamed.
"""

import sys
from unittest.mock import patch


def cards():
    """A pod that is being deleted no longer keeps its cards."""
    from moorage.runtime.ledger_feed import LedgerFeed

    guarded = LedgerFeed.on_pod

    def on_pod(self, old, new):
        guarded(self, *((new, None) if new and new.terminating else (old, new)))

    patch.object(LedgerFeed, "on_pod", on_pod).start()


def devices():
    """A stored allocation does not keep a device that several nodes reach."""
    from msgspec.structs import replace

    from moorage.runtime import device_charges

    guarded = device_charges.stored_devices

    def stored_devices(*arguments):
        node, held = guarded(*arguments)
        return node, replace(held, fleet_wide={})

    patch.object(device_charges, "stored_devices", stored_devices).start()


def promises():
    """A slot keeps nobody out until it begins."""
    from moorage.ledger.host_state import HostState

    guarded = HostState.firm

    def firm(self, claim, now):
        return None if claim.slot_group and claim.window.start > now else guarded(self, claim, now)

    patch.object(HostState, "firm", firm).start()


def budget():
    """An offer is taken whatever is left of the budget."""
    patch("moorage.burst.decisions.offers.why_not_rent", lambda *_: "").start()


def leaks():
    """A create that got no answer is taken for one that was never sent."""
    from moorage.burst.decisions import transitions
    from moorage.burst.provider import CloudError, Fault

    guarded = transitions.refused

    def refused(status, error, *rest):
        unsent = CloudError(Fault.UNAVAILABLE, str(error))
        return guarded(status, unsent if error.fault is Fault.UNKNOWN else error, *rest)

    patch.object(transitions, "refused", refused).start()


if __name__ == "__main__":
    from moorage.cli.main import main

    for check in sys.argv.pop(1).split(","):
        {guard.__name__: guard for guard in (cards, devices, promises, budget, leaks)}[check]()
    main()
