"""Where kube-scheduler 1.34.3 departs from the rules that its API documents.

Each entry says in which worlds a departure can show, and how. There the exhaustive search is the judge.
Moorage is never excused.
"""

from tests.support.dra_inventory import IMPLICIT_PREFIX, claim_names, extended_requests

# It leaves a pod waiting that fits, or passes over an alternative that fits.
REFUSES = "refuses"
# It places a pod that should wait, in a way that leaves the checker nothing to find.
ADMITS = "admits"


def excuses(world):
    """What kube-scheduler may get wrong here: `REFUSES`, `ADMITS`, and kinds of the checker's faults."""
    features = world.features
    constrained = bool(features & {"match", "distinct"})
    admin = any(wanted.get("adminAccess") for wanted in world.wants())
    every = any(wanted.get("allocationMode") == "All" for wanted in world.wants())
    implicit = any(name.startswith(IMPLICIT_PREFIX) for _, _, name, _ in extended_requests(world.pod))
    bugs = [
        # Results have no copy of the request's tolerations.
        (True, {"copied-tolerations"}),
        # It allocates from an incomplete pool, unless the request is for all devices.
        ("incomplete pool" in features, {"unusable-pool"}),
        # It adds a pod to an allocated claim whose device has a NoExecute taint.
        (world.shares_an_evicting_claim(), {ADMITS}),
        # One invalid pool fails the pod on every node.
        ("repeated device" in features, {REFUSES}),
        # So does one node on which all devices would break a constraint.
        (every and constrained, {REFUSES}),
        # When it backtracks out of a request for all devices, it keeps those that it had taken.
        (
            every and len(world.wants()) > 1,
            {REFUSES, "all", "allocated-twice", "alternatives", "config", "count"},
        ),
        # It checks the capacity of the slice's Nth device in place of the request's Nth, and it can meet a
        # count with one shared device, several times.
        ("consumable" in features, {REFUSES, "repeated-device"}),
        # A device that a constraint or a taint rules out keeps its counters for the rest of the search.
        ("counters" in features and (constrained or features & {"taints", "taint rule"}), {REFUSES}),
        # Admin access needs counters, though it holds none afterwards.
        ("counters" in features and admin, {REFUSES}),
        # distinctAttribute remembers one device of each request.
        ("distinct" in features, {REFUSES, "constraint"}),
        # A pod that asks by a class's implicit name is bound with no claim at all, or is refused.
        (world.gates and implicit, {REFUSES, "extended-resource"}),
        # A node that advertises 0 of a resource is taken to have a device plugin for it.
        (world.gates and "0" in world.advertised(), {REFUSES}),
        # A pod that has other claims gets one for an extended resource even where a plugin serves it.
        (world.gates and world.advertised() and claim_names(world.pod), {REFUSES, "extended-resource"}),
    ]
    return {kind for applies, kinds in bugs if applies for kind in kinds}
